"""Signing in, and seeing no more than the token may read."""

import re

from playwright.sync_api import expect


def test_a_link_works_once_and_leaves_the_address(mesh, visit):
    link = mesh.link()
    first = visit(link)
    expect(first.page.locator(".caller")).to_contain_text("operator")
    assert "code" not in first.page.url
    first.page.reload()
    expect(first.page.locator(".caller")).to_contain_text("operator")

    second = visit(link)
    second.expect_failed_requests(401)
    expect(second.page.get_by_role("status")).to_contain_text("reach ui")
    expect(second.page.locator(".caller")).to_have_text("Not signed in")

    second.page.goto(mesh.link())
    expect(second.page.locator(".caller")).to_contain_text("operator")
    second.click("Sign out")
    second.sees("Sign in to see this")
    assert second.page.evaluate("sessionStorage.length") == 0


def test_without_a_link_there_are_agents_and_the_form(mesh, visit):
    mesh.agent("parrot", "repeat")
    viewer = visit(f"{mesh.url}/ui")
    viewer.sees("Live agents1", "reach ui")
    for place in ["calls", "tasks", "jobs", "gpus"]:
        viewer.go("agents/parrot")
        viewer.sees("Instances")
        viewer.go(place)
        viewer.sees("Sign in to see this", "reach ui")
    viewer.go("try")
    viewer.click("Send")
    viewer.click("Open trace")
    viewer.sees("anonymous → parrot")


def test_a_sidecar_that_requires_a_token_shows_nothing_without_one(mesh, visit):
    mesh.stop(mesh.sidecar)
    mesh.start("--require-token")
    mesh.agent("parrot", "repeat")
    viewer = visit(f"{mesh.url}/ui#/agents")
    viewer.expect_failed_requests(401)
    viewer.sees("Sign in to see this")
    viewer.page.goto(mesh.link())
    viewer.sees("Live agents1")


def test_an_agent_sees_only_its_own_work_until_its_token_is_revoked(mesh, visit):
    mesh.agent("parrot", "repeat")
    tokens = {name: mesh.token(name) for name in ["mine", "theirs"]}
    tasks = {name: mesh.call("parrot", token, request_id=name) for name, token in tokens.items()}
    jobs = {name: mesh.submit("true", token, name=f"{name}-job") for name, token in tokens.items()}
    viewer = visit(mesh.link(tokens["mine"]))
    viewer.expect_failed_requests(404, 401)

    for place, own in [("", "mine"), ("tasks", tasks["mine"]["task_id"][:8]), ("jobs", "mine-job"), ("calls", "ok")]:
        viewer.go(place)
        viewer.sees(own)
        expect(viewer.main).not_to_contain_text("theirs")
    for place in [
        f"tasks/{tasks['theirs']['task_id']}",
        f"traces/{tasks['theirs']['trace_id']}",
        f"jobs/{jobs['theirs']}",
    ]:
        viewer.go("agents")
        viewer.sees("parrot")
        viewer.go(place)
        viewer.sees("not found")
        expect(viewer.main).not_to_contain_text("theirs")

    viewer.go("jobs")
    viewer.sees("mine-job")
    mesh.reach("token", "--revoke", "mine")
    expect(viewer.page.get_by_role("status")).to_contain_text("Your session has ended")
    viewer.sees("Sign in to see this")


def test_a_viewer_sees_what_an_operator_sees_and_is_offered_no_change(mesh, visit):
    mesh.agent("stuck", "hang", mesh.hang)
    mesh.agent("broken", "fail", lambda *_: (400, b'"no luck"'))
    mesh.worker("lab", ["NVIDIA A10,23028,23000"])
    ann = mesh.token("ann")
    running = mesh.call("stuck", ann, mode="async", trace_id="run-1")["task_id"]
    failed = mesh.call("broken", ann, request_id="once")["task_id"]
    mesh.call("broken", trace_id="run-1")
    job = mesh.submit("echo training; sleep 600", name="long-job", gpus=1)
    operator, viewer = visit(mesh.link()), visit(mesh.link(mesh.token("--viewer")))
    expect(viewer.page.locator(".caller")).to_contain_text("viewer")

    def changes(tab):
        name = re.compile("^(Cancel|Cancel tree|Retry|Try|Send)$")
        return tab.main.get_by_role("button", name=name).or_(tab.main.get_by_role("link", name=name))

    for tab in [operator, viewer]:
        tab.expect_failed_requests(400)
    for place, texts, offered in [
        ("", ["Live agents2", "ann"], []),
        ("agents/broken", ["Latest calls", "ann", "127.0.0.1"], ["Try"]),
        ("calls", ["Newest first", "ann", "operator"], []),
        ("traces/run-1", ["2 callers chose this id"], []),
        ("traces/run-1?sender=ann", ["ann → stuck"], ["Cancel tree"]),
        ("tasks", [running[:8], failed[:8]], ["Cancel", "Retry"]),
        (f"tasks/{running}", [running], ["Cancel"]),
        (f"tasks/{failed}", ["no luck"], ["Retry"]),
        ("jobs", ["long-job"], ["Cancel"]),
        (f"jobs/{job}", ["Attempts", "training"], ["Cancel"]),
        ("gpus", ["NVIDIA A10", "in use"], []),
    ]:
        for tab in [operator, viewer]:
            tab.go(place)
            tab.sees(*texts)
        expect(changes(operator)).to_have_text(offered)
        expect(changes(viewer)).to_have_count(0)

    viewer.go(f"jobs/{job}")
    with viewer.page.expect_download() as saving:
        viewer.click("Download log")
    assert "training" in saving.value.path().read_text()

    try_link = viewer.page.get_by_role("navigation").get_by_role("link", name="Try")
    viewer.go("try")
    viewer.sees("A viewer cannot make calls")
    expect(viewer.main.locator("form")).to_have_count(0)
    expect(try_link).to_have_count(0)
    viewer.click("Sign out")
    expect(try_link).to_be_visible()
    expect(changes(viewer)).to_have_text(["Send"])
