"""Runs the README's snippets against the binary that REACH names, and follows the links of all pages."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
FENCED = re.compile(r"^ *(?P<fence>`{3,}|~{3,})[^\n]*\n(?P<text>.*?)^ *(?P=fence) *$", re.MULTILINE | re.DOTALL)
PATIENCE = 30


class Reader:
    """Someone in a checkout, with a home and a port of their own, who types what the README shows."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.started = folder, cleanup, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        self.address = f"127.0.0.1:{port}"
        self.unread = [block["text"].replace("9501", port) for block in FENCED.finditer(README.read_text())]
        (folder / "bin").mkdir()
        (folder / "bin/reach").symlink_to(Path(os.environ["REACH"]).resolve(strict=True))
        self.env = {
            "HOME": str(folder),
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))),
            "PYTHONDONTWRITEBYTECODE": "1",
            "REACH_URL": f"http://{self.address}",
        }

    def take(self, start):
        """The next snippet, which has to begin like this."""
        assert self.unread, f"The README has lost the snippet that starts with {start!r}."
        assert self.unread[0].startswith(start), f"This test does not run:\n{self.unread[0]}"
        return self.unread.pop(0)

    def in_prose(self, command):
        assert f"`{command}`" in README.read_text()
        return command

    def attempt(self, *command):
        return subprocess.run(
            command, cwd=ROOT, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
        )

    def run(self, *command):
        done = self.attempt(*command)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def shell(self, script):
        return self.run("sh", "-ec", script)

    def start(self, *command, until, **variables):
        """Leaves it running, as in another terminal, and returns once the shell command `until` succeeds."""
        log = self.folder / f"{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.env | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.started.append(process)
        self.cleanup.callback(stop, process)
        deadline = time.monotonic() + PATIENCE
        while self.attempt("sh", "-c", until).returncode != 0:
            assert process.poll() is None and time.monotonic() < deadline, f"{command}\n{log.read_text()}"
            time.sleep(0.05)

    def start_line(self, line, **options):
        assert len(line.splitlines()) == 1, f"Only the first of these would run:\n{line}"
        self.start("sh", "-c", f"exec {line}", **options)


def stop(process):
    """Ctrl-C, which has to be enough."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
    try:
        process.wait(PATIENCE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise


@pytest.fixture
def reader(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Reader(tmp_path, cleanup)


def without_pids(output):
    return re.sub(r'"pid": \d+', '"pid": 0', output).strip()


def test_every_snippet_does_what_the_readme_shows(reader):
    # These would start the tests that they run in, so only their targets and their package are checked.
    for line in reader.take("make demo").splitlines():
        words = line.partition("#")[0].split()
        if words[0] == "make":
            reader.run("make", "-n", *words[1:])
        else:
            assert words[:2] == ["cargo", "install"] and (ROOT / words[-1] / "src/main.rs").exists(), line

    # Only `reach up` gets the address: `reach run` reads the same variable, and needs a port of its own.
    reader.start_line(reader.take("reach up"), until="reach ready", REACH_LISTEN=reader.address)
    reader.start_line(reader.take("reach run examples/statistician"), until="reach agents statistician")
    for exchange in re.split(r"^\$ ", reader.take("$ reach call"), flags=re.MULTILINE)[1:]:
        command, _, shown = exchange.partition("\n")
        assert without_pids(reader.shell(command)) == without_pids(shown)

    reader.start_line(reader.in_prose("reach worker"), until="reach workers --json | grep -q slots", REACH_GPUS="none")
    assert "epoch 30: loss" in reader.shell(reader.take("reach job submit"))

    link = reader.shell(reader.in_prose("reach ui")).strip()
    assert link.startswith(f"http://{reader.address}/ui#code=")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link, timeout=PATIENCE) as page:
        assert page.headers.get_content_type() == "text/html"

    reader.start(sys.executable, "-c", reader.take("from reach_client import Agent"), until="reach agents adder")
    call = reader.take("from reach_client import call")
    assert reader.run(sys.executable, "-c", call) == call.rpartition("# ")[2]

    reader.start_line(reader.take("reach run examples/research"), until="reach agents literature")
    assert reader.shell(reader.in_prose("reach call literature 'learning rate'")).startswith("Too high a learning rate")

    assert not reader.unread, f"This test does not run:\n{reader.unread[0]}"


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    found = []
    for heading in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    repeats = {f"{anchor}-{number}" for anchor in found for number in range(1, found.count(anchor))}
    return {*found, *repeats}


@pytest.mark.parametrize("page", [README, *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
