"""Signing in, and seeing no more than the token may read."""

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
