"""Jobs, their logs and artifacts, and the GPUs that they run on."""

from playwright.sync_api import expect


def test_a_log_is_followed_and_an_artifact_downloaded(mesh, operator):
    mesh.worker()
    (first, open_first), (second, open_second) = mesh.gate("first"), mesh.gate("second")
    job = mesh.submit(
        rf"printf 'start\r\n10%% done\r'; {first}; printf '55%%\r99%%'; {second}; printf '\rend\n';"
        "mkdir 'a b'; echo 42 > 'a b/#1?.txt'"
    )
    viewer = operator("jobs")
    viewer.click(job[:8])
    log = viewer.page.get_by_label("Log")
    expect(log).to_have_text("start\n10% done")

    # The log goes on where it stopped, with nothing twice.
    viewer.set_hidden(True)
    open_first()
    viewer.set_hidden(False)
    viewer.refresh()
    expect(log).to_have_text("start\n99%")
    open_second()
    expect(log).to_have_text("start\nend\n")

    with viewer.page.expect_download() as saving:
        viewer.click("Download", viewer.row("a b/#1?.txt"))
    assert saving.value.path().read_text() == "42\n"


def test_only_the_end_of_a_huge_log_is_kept(mesh, operator):
    mesh.worker()
    gate, open_gate = mesh.gate("gate")
    job = mesh.submit(f"echo start; {gate}; head -c 3000000 /dev/zero | tr '\\0' x; seq 1000000")
    viewer = operator(f"jobs/{job}")
    log = viewer.page.get_by_label("Log")
    expect(log).to_have_text("start")

    # Once as it is written, and once when it is there already.
    for begin in [open_gate, viewer.page.reload]:
        begin()
        viewer.page.wait_for_function("() => document.querySelector('.log')?.textContent.endsWith('\\n1000000\\n')")
        assert len(log.text_content()) <= 300_000
        assert log.evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 8
        viewer.refresh()
        expect(viewer.main.locator("header", has_text="Only the end is shown.")).to_be_visible()


def test_a_sweep_shows_on_its_gpus_and_is_cancelled(mesh, operator):
    mesh.worker("lab", ["NVIDIA H100 80GB HBM3,81559,81022"] * 2 + ["NVIDIA A10,23028,1000"])
    mesh.submit("echo width $WIDTH; sleep 600", name="widths", gpus=1, sweep={"WIDTH": [1, 8]})
    viewer = operator("gpus")
    expect(viewer.main.locator(".gpu .badge")).to_have_text(["in use", "in use", "occupied"])
    viewer.sees("lab", "NVIDIA A10", "1,000 MiB free of 22.5 GiB")

    viewer.main.locator(".gpu a").first.click()
    viewer.main.locator(".facts div", has_text="Sweep").get_by_role("link").click()
    expect(viewer.main.locator("tbody .chip")).to_have_text(["WIDTH=1", "WIDTH=8"])
    expect(viewer.page.get_by_label("Log")).to_contain_text("width 1")
    viewer.click("Cancel", viewer.main.locator(".heading"))
    expect(viewer.main.locator(".badge")).to_have_text(["cancelled"] * 3)
