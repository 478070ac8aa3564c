"""What agents and jobs write is never taken as markup or as a terminal's command."""

import json

from playwright.sync_api import expect

MARKUP = '<img src="/planted" onerror="document.title=1"><script>document.title=1</script><marquee>'
TEXT = f"{MARKUP}\x1b[31mred\x1b]0;title\x07\u202e"
SHOWN = rf"{MARKUP}\x1b[31mred\x1b]0;title\x07\u202e"


def test_html_and_escapes_stay_text(mesh, operator):
    answer = json.dumps(TEXT).encode()
    mesh.agent("loud", {"name": "shout", "description": TEXT}, lambda *_: (200, answer), description=TEXT, tags=[TEXT])
    mesh.agent("rude", "snap", lambda *_: (500, answer))
    mesh.worker("lab", [f"{MARKUP},1000,1000"])
    job = mesh.submit(["sh", "-c", 'echo "$0"; touch "<marquee>"', TEXT], name=MARKUP)
    mesh.request(f"/v1/jobs/{job}?wait=20")
    reply = mesh.call("loud", request_id=MARKUP, trace_id="<marquee>/?#%")
    refusal = mesh.call("rude", request_id="refused")
    viewer = operator("calls")
    viewer.click("<marquee")

    def shows(selector, text):
        expect(viewer.main.locator(selector).first).to_contain_text(text)
        expect(viewer.main.locator("img, script, marquee")).to_have_count(0)

    shows(".heading", reply["trace_id"])
    for place, selector, text in [
        ("agents/loud", ".heading p", SHOWN),
        ("agents/loud", ".chip", SHOWN),
        (f"tasks/{reply['task_id']}", ".block", SHOWN),
        (f"tasks/{refusal['task_id']}", ".error", SHOWN),
        ("jobs", "tbody", MARKUP),
        (f"jobs/{job}", ".log", SHOWN),
        (f"jobs/{job}", "td.prose", "<marquee>"),
        ("gpus", ".gpu", MARKUP),
        ("try?capability=shout", "form", SHOWN),
    ]:
        viewer.go(place)
        shows(selector, text)
    viewer.click("Send")
    shows(".block", SHOWN)
    assert not [url for url in viewer.requests if "planted" in url]
