"""A browser tab on the dashboard, which notes all that it should never do."""

from __future__ import annotations

import os
import re
from pathlib import Path

from playwright.sync_api import Browser, expect

SIDECAR = Path(__file__).parents[2] / "sidecar"
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def serve_from_disk(route):
    """For work on the page without building the binary again."""
    source = (SIDECAR / "src/api/dashboard.rs").read_text()
    policy = re.sub(r"\\\n\s*", "", re.search(r'POLICY: &str = "(.*?)";', source, re.DOTALL)[1])
    path = SIDECAR / "ui" / (route.request.url.partition("/ui")[2].lstrip("/") or "index.html")
    headers = {"Content-Security-Policy": policy, "Content-Type": f"{TYPES[path.suffix]}; charset=utf-8"}
    route.fulfill(body=path.read_bytes(), headers=headers)


class Viewer:
    def __init__(self, browser: Browser, origin: str, **options):
        self.origin = origin
        self.context = browser.new_context(**{"reduced_motion": "reduce", **options})
        if os.environ.get("UI_FROM_DISK") == "1":
            self.context.route(re.compile(f"^{re.escape(origin)}/ui(/|$)"), serve_from_disk)
        self.page = self.context.new_page()
        self.page.clock.install()
        self.main = self.page.locator("main")
        self.requests, self.errors, self.expected_failures = [], [], []
        self.context.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))

    def expect_failed_requests(self, *reasons):
        """Chromium logs each failed request as an error, also one that the page handles."""
        self.expected_failures += [f"Failed to load resource: .*{reason}" for reason in reasons]

    def close(self):
        self.context.close()
        strays = [url for url in self.requests if not url.removeprefix("blob:").startswith(f"{self.origin}/")]
        assert not strays, strays
        errors = [text for text in self.errors if not any(re.match(known, text) for known in self.expected_failures)]
        assert not errors, errors

    def go(self, place):
        self.page.goto(f"{self.origin}/ui#/{place}")

    def row(self, text):
        return self.main.locator("tbody tr", has_text=text)

    def click(self, name, within=None):
        scope = within or self.page
        scope.get_by_role("button", name=name, exact=True).or_(scope.get_by_role("link", name=name, exact=True)).click()

    def sees(self, *texts):
        for text in texts:
            expect(self.main).to_contain_text(text)

    def refresh(self):
        """Skips the pause between refreshes, and returns once one has begun."""
        asked = self.requests.count(f"{self.origin}/v1/status")
        while self.requests.count(f"{self.origin}/v1/status") == asked:
            self.page.clock.fast_forward(2000)

    def set_hidden(self, is_hidden):
        """A headless browser never hides a tab by itself."""
        script = """(value) => {
            Object.defineProperty(document, "hidden", {value, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        self.page.evaluate(script, is_hidden)
