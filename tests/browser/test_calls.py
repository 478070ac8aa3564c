"""Calls, their trees, tasks, and the form that makes them."""

import json

from mesh import until
from playwright.sync_api import expect


def test_a_tree_with_a_job_is_drawn_and_cancelled(mesh, operator):
    def plan(_payload, headers):
        context = headers["Reach-Context"]
        mesh.call("parrot", context=context)
        mesh.submit("true", context=context)
        mesh.call("stuck", context=context)
        return 200, b"{}"

    mesh.agent("planner", "plan", plan)
    mesh.agent("parrot", "repeat")
    mesh.agent("stuck", "hang", mesh.hang)
    trace = mesh.call("planner", mode="async")["trace_id"]
    until("the tree is whole", lambda: len(mesh.request(f"/v1/traces/{trace}").get("calls", [])) == 4)
    viewer = operator("calls")
    viewer.click(trace[:8], viewer.row("parrot"))
    expect(viewer.main.locator(".branch")).to_contain_text(["operator → planner", "parrot", "job ", "stuck"])
    whole, part = (viewer.row(name).locator(".span").bounding_box() for name in ["planner", "parrot"])
    assert whole["x"] <= part["x"]
    assert whole["width"] > part["width"]

    viewer.click("Cancel tree")
    expect(viewer.main.locator("tbody .badge")).to_have_text(["cancelled", "ok", "cancelled", "cancelled"])


def test_an_operator_picks_among_the_senders_of_one_trace_id_and_cancels_only_that_tree(mesh, operator, visit):
    mesh.agent("stuck", "hang", mesh.hang)
    tokens = {name: mesh.token(name) for name in ["ann", "bob.v2"]}
    tasks = {name: mesh.call("stuck", token, mode="async", trace_id="run-1") for name, token in tokens.items()}
    viewer = operator(f"tasks/{tasks['ann']['task_id']}")
    viewer.expect_failed_requests(400, 404)
    viewer.click("run-1")
    viewer.sees("2 callers chose this id")
    expect(viewer.main.get_by_role("link")).to_have_text(["ann", "bob.v2"])
    expect(viewer.main.get_by_role("button")).to_have_count(0)

    viewer.click("bob.v2")
    expect(viewer.main.locator(".branch")).to_contain_text(["bob.v2 → stuck"])
    assert viewer.page.url.endswith("#/traces/run-1?sender=bob.v2")
    viewer.click("Cancel tree")
    expect(viewer.main.locator("tbody .badge")).to_have_text(["cancelled"])
    assert mesh.request(f"/v1/tasks/{tasks['ann']['task_id']}")["status"] in ["queued", "running"]

    viewer.go("traces/run-1?sender=ann")
    viewer.sees("ann → stuck", "Cancel tree")
    viewer.go("traces/run-1?sender=carol")
    viewer.sees("not found")

    ann = visit(mesh.link(tokens["ann"]))
    ann.go("traces/run-1")
    ann.sees("ann → stuck")
    expect(ann.main).not_to_contain_text("bob")


def test_a_sender_that_the_choice_leaves_out_is_reached_by_the_address(mesh, operator):
    mesh.agent("parrot", "repeat")
    for number in range(21):
        mesh.call("parrot", mesh.token(f"user-{number:02}"), trace_id="1")
    viewer = operator("traces/1")
    viewer.expect_failed_requests(400)
    viewer.sees("21 callers chose this id", "These are the first 20.", "?sender=NAME")
    viewer.go("traces/1?sender=user-20")
    viewer.sees("user-20 → parrot")


def test_the_call_log_is_filtered_and_paged(mesh, operator):
    mesh.agent("parrot", "repeat")
    mesh.call("nobody")
    for _ in range(52):
        mesh.call("parrot")
    viewer = operator("calls")
    expect(viewer.row("operator")).to_have_count(50)
    viewer.click("Older")
    expect(viewer.row("operator")).to_have_count(3)
    viewer.click("Failed")
    expect(viewer.main.locator("tbody .badge")).to_have_text(["agent not found"])


def test_a_task_is_cancelled_and_retried(mesh, operator):
    mesh.agent("moody", "answer", mesh.hang)
    task = mesh.call("moody", mode="async", payload={"id": 2**64 + 1})["task_id"]
    viewer = operator("tasks")
    viewer.click("Cancel", viewer.row("moody"))
    expect(viewer.row("moody")).to_contain_text("cancelled")

    mesh.agents.behaviours["moody"] = lambda payload, _: (200, payload)
    viewer.click(task[:8])
    expect(viewer.page.get_by_role("heading", level=1)).to_have_text("Taskcancelled")
    viewer.click("Retry")
    viewer.sees("succeeded", '"id": 18446744073709551617')


def test_the_form_offers_an_example_keeps_digits_and_explains_errors(mesh, operator):
    schema = {
        "type": "object",
        "required": ["size"],
        "properties": {
            "size": {"type": "integer", "exclusiveMinimum": 4},
            "unit": {"$ref": "#/$defs/unit"},
            "tags": {"type": "array", "minItems": 2, "items": {"type": ["null", "string"], "maxLength": 2}},
        },
        "$defs": {"unit": {"enum": ["m", "ft"]}},
    }
    mesh.agent("parrot", {"name": "repeat", "input_schema": schema})
    viewer = operator("try")
    viewer.expect_failed_requests(422)
    payload, reply = viewer.page.get_by_label("Payload"), viewer.main.locator("[aria-live]")
    assert json.loads(payload.input_value()) == {"size": 5, "unit": "m", "tags": ["te", "te"]}

    for text, expected in [
        ("{", "not JSON"),
        ("{}", "Next: Change the payload"),
        ('{"size": 9007199254740993, "share": 0.10}', '"size": 9007199254740993, "share": 0.10'),
    ]:
        payload.fill(text)
        payload.press("Control+Enter")
        expect(reply).to_contain_text(expected)
    viewer.click("Open trace")
    viewer.sees("operator → parrot")

    viewer.page.go_back()
    expect(payload).to_have_value(text)
    viewer.page.get_by_label("As a task").check()
    viewer.click("Send")
    viewer.click("Open task")
    viewer.sees("9007199254740993")
