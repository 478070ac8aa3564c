"""The overview, and the agents one by one and by the thousand."""

import time

from playwright.sync_api import expect


def test_empty_views_name_the_command_that_fills_them(operator):
    viewer = operator("")
    commands = {
        "Agents": "reach run",
        "Calls": "reach call AGENT",
        "Tasks": "reach call --async",
        "Jobs": "reach job submit",
        "Try": "reach run",
        "GPUs": "reach worker",
        "Overview": "reach run",
    }
    for view, command in commands.items():
        viewer.click(view, viewer.page.get_by_role("navigation"))
        expect(viewer.main.locator(".empty > code")).to_contain_text(command)
    viewer.go("nowhere/%zz")
    viewer.sees("There is no such page")


def test_the_graph_is_layered_marks_failures_and_holds_still(mesh, operator):
    def relay(*targets):
        def behaviour(_payload, headers):
            for target in targets:
                mesh.call(target, context=headers["Reach-Context"], sender=headers["Reach-Chain"].split(",")[-1])
            return 200, b"{}"

        return behaviour

    mesh.agent("front", "plan", relay("middle", "broken"))
    mesh.agent("middle", "work", relay("front"))
    mesh.agent("broken", "fail", lambda *_: (500, b"{}"))
    mesh.call("front")
    viewer = operator("")
    edge = viewer.main.locator(".edge")
    expect(edge).to_have_count(4)
    expect(edge.filter(has_text="front → broken: 1 call · 1 failed")).to_have_attribute("data-tone", "bad")
    expect(edge.filter(has_text="middle → front")).to_have_attribute("data-tone", "bad")
    busy = edge.filter(has_text="operator → front")
    assert busy.get_attribute("data-tone") is None

    def places():
        return [viewer.main.locator(".node", has_text=name).bounding_box() for name in ["operator", "front", "middle"]]

    def thickness():
        return float(busy.evaluate("edge => edge.style.getPropertyValue('--thickness')"))

    before, thin = places(), thickness()
    assert before[0]["x"] < before[1]["x"] < before[2]["x"]
    for _ in range(9):
        mesh.call("front")
    viewer.refresh()
    expect(busy).to_contain_text("10 calls")
    assert places() == before
    assert thickness() > thin
    viewer.main.locator(".node", has_text="broken").press("Enter")
    expect(viewer.page.get_by_role("heading", level=1)).to_contain_text("broken")


def test_agents_are_ranked_filtered_and_shown_in_detail(mesh, operator):
    mesh.agent("good", "count", tags=["maths"], description="Counts things.")
    mesh.agent("bad", "count", lambda *_: (500, b"{}"))
    mesh.agent("idle", "wait")
    for target in ["good", "bad"] * 3:
        mesh.call(target)
    viewer = operator("agents")
    expect(viewer.row("good").locator("td").first).to_have_text("1")
    expect(viewer.row("good")).to_contain_text("100%")
    expect(viewer.row("good")).to_contain_text(" ms")
    viewer.click("Rank")
    expect(viewer.main.locator("td.name")).to_have_text(["good", "bad", "idle"])

    viewer.page.keyboard.press("/")
    viewer.page.keyboard.type("MATHS count")
    expect(viewer.main.locator("td.name")).to_have_text(["good"])
    viewer.click("good")
    viewer.sees("Counts things.", "1 of 2", "This one", "Latest calls")
    viewer.click("Try", viewer.main)
    expect(viewer.page.get_by_label("Agent", exact=True)).to_have_value("good")


def test_a_thousand_agents(mesh, operator):
    for number in range(1000):
        mesh.agent(f"agent-{number:04}", f"skill-{number % 50}", description="One of many. " * 10)
    for number in [*range(100), 99, 99]:
        mesh.call(f"agent-{number:04}")
    viewer = operator("")
    viewer.sees("Live agents1,000", "the busiest 36")
    expect(viewer.main.locator(".node")).to_have_count(36)
    expect(viewer.main.locator(".node", has_text="agent-0099")).to_be_visible()

    def shows(rows, act):
        started = time.monotonic()
        act()
        viewer.page.wait_for_function(f"() => document.querySelectorAll('td.name').length === {rows}")
        viewer.page.evaluate("() => document.body.offsetHeight")
        took = time.monotonic() - started
        print(f"{rows} rows took {took * 1000:.0f} ms")
        assert took < 5

    shows(100, lambda: viewer.go("agents"))
    shows(1000, lambda: viewer.main.locator("footer button").click())
    shows(1, lambda: viewer.main.locator("input").fill("agent-0777"))
