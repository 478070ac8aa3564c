"""Other people's text on a real terminal."""

import contextlib
import json
import os
import pty
import subprocess

import pytest
from conftest import REACH

NASTY = "begin \x1b[2J \x1b]0;title\x07 \x9b2J \u202e end"


def on_a_terminal(mesh, *arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen([REACH, *arguments], env=mesh.environment, cwd=mesh.folder, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        # Linux reports the closed end as an error.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()


@pytest.mark.parametrize(
    "arguments",
    [
        ["discover", "nasty"],
        ["agents", "nasty"],
        ["call", "echo", NASTY],
        ["call", "echo", NASTY, "--stream"],
        ["call", "echo", json.dumps({"text": NASTY}, ensure_ascii=False)],
        ["job", "submit", "--follow", "--", "echo", NASTY],
    ],
)
def test_escapes_never_reach_it(mesh, arguments):
    capabilities = [{"name": "nasty", "description": NASTY}]
    manifest = {"name": "nasty", "endpoint": f"{mesh.url}/healthz", "capabilities": capabilities}
    mesh.http(None).post("/v1/register", json=manifest).raise_for_status()
    shown = on_a_terminal(mesh, *arguments)
    assert "begin" in shown and " end" in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e"), ascii(shown)
