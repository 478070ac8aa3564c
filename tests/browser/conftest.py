"""Each test has a mesh of its own, and fails on a console error or a request that leaves the sidecar."""

import contextlib
import os
import shutil

import pytest
from mesh import PATIENCE, Mesh
from playwright.sync_api import expect, sync_playwright
from viewer import Viewer

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install Chromium, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def mesh(tmp_path):
    with contextlib.closing(Mesh(tmp_path)) as mesh:
        mesh.start()
        yield mesh


@pytest.fixture
def visit(browser, mesh):
    """Opens an address in a new browser profile."""
    with contextlib.ExitStack() as viewers:

        def open_at(url, **options):
            viewer = viewers.enter_context(contextlib.closing(Viewer(browser, mesh.url, **options)))
            viewer.page.goto(url)
            expect(viewer.page.locator("h1, h2").first).to_be_visible()
            return viewer

        yield open_at


@pytest.fixture
def operator(visit, mesh):
    """Signs the operator in, and goes to a view."""

    def open_at(place, **options):
        viewer = visit(mesh.link(), **options)
        viewer.go(place)
        return viewer

    return open_at
