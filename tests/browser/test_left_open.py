"""How the page behaves while it stays open."""

from playwright.sync_api import expect


def test_refreshing_keeps_focus_selection_and_scroll_position(mesh, operator):
    for number in range(40):
        mesh.agent(f"agent-{number:02}", "work")
    viewer = operator("agents")
    search = viewer.page.get_by_label("Filter agents")
    search.fill("agent")
    search.press("Shift+ArrowLeft")
    viewer.page.evaluate("scrollTo(0, 300)")
    mesh.agent("agent-new", "work")
    viewer.refresh()
    viewer.sees("41 agents")
    expect(search).to_be_focused()
    assert search.evaluate("input => [input.value, input.selectionStart, input.selectionEnd]") == ["agent", 4, 5]
    assert viewer.page.evaluate("scrollY") == 300

    viewer.row("agent-12").locator(".chip").select_text()
    mesh.agent("agent-newer", "work")
    viewer.refresh()
    expect(viewer.page.locator(".connection")).to_have_text("Paused while you read")
    assert viewer.page.evaluate("getSelection().toString()") == "work"
    viewer.page.evaluate("getSelection().empty()")
    viewer.refresh()
    viewer.sees("42 agents")


def test_a_hidden_tab_asks_for_nothing(mesh, operator):
    viewer = operator("agents")
    viewer.sees("0 agents")
    viewer.set_hidden(True)
    mesh.agent("parrot", "repeat")
    viewer.page.evaluate("() => { window.asked = 0; const real = fetch; fetch = (...all) => (asked++, real(...all)); }")
    viewer.page.clock.run_for(20_000)
    assert viewer.page.evaluate("asked") == 0
    viewer.set_hidden(False)
    viewer.sees("parrot")


def test_a_lost_sidecar_is_said_and_recovered_from(mesh, operator):
    mesh.agent("parrot", "repeat")
    viewer = operator("agents")
    viewer.expect_failed_requests("net::ERR_", 401, 503)
    viewer.sees("parrot")
    mesh.stop(mesh.sidecar)
    viewer.refresh()
    expect(viewer.page.get_by_role("status")).to_contain_text("The sidecar does not answer")
    viewer.sees("parrot")

    mesh.start()
    mesh.agent("newcomer", "greet")
    viewer.refresh()
    viewer.sees("newcomer")
    expect(viewer.page.locator(".connection")).to_have_text("Live")


def test_the_theme_follows_the_system_until_one_is_chosen(operator):
    viewer = operator("", color_scheme="dark")
    body, dark, light = viewer.page.locator("body"), "rgb(13, 17, 22)", "rgb(245, 246, 248)"
    expect(body).to_have_css("background-color", dark)
    viewer.page.get_by_label("Theme: light").press("Enter")
    viewer.page.reload()
    expect(body).to_have_css("background-color", light)
    viewer.click("Theme: system")
    expect(body).to_have_css("background-color", dark)


def test_no_view_is_wider_than_a_phone(mesh, operator):
    name = "long-" * 24 + "name"
    mesh.agent(name, name, description=name * 3)
    call, job = mesh.call(name, request_id=name), mesh.submit(f"echo {name}")
    viewer = operator("", viewport={"width": 360, "height": 700})
    titles = {
        "": "Overview",
        "agents": "Agents",
        f"agents/{name}": name,
        "calls": "Calls",
        f"traces/{call['trace_id']}": "Call tree",
        "tasks": "Tasks",
        f"tasks/{call['task_id']}": "succeeded",
        "jobs": "Jobs",
        f"jobs/{job}": "echo",
        "gpus": "GPUs",
        "try": "Try",
    }
    for place, title in titles.items():
        viewer.go(place)
        expect(viewer.page.get_by_role("heading", level=1)).to_contain_text(title)
        assert viewer.page.evaluate("document.documentElement.scrollWidth") <= 360, place
