"""A mesh of the real binary, which REACH names, with command agents and a worker."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

REACH = os.path.abspath(os.environ["REACH"])

TOOL = """
case $REACH_CAPABILITY in
echo) cat ;;
fail) echo it broke >&2; exit 3 ;;
count) for n in one two; do echo $n; until [ -e go ]; do sleep 0.02; done; done; rm go ;;
hang) echo started; sleep 100 ;;
once) echo ran >>runs; wc -l <runs ;;
esac
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(fact, holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain until {fact}"
        time.sleep(0.02)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Mesh:
    def __init__(self, folder):
        self.folder, self.port, self.processes = folder, free_port(), []
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "REACH_DATA_DIR": str(folder / "data")}

    def start(self, *command):
        self.processes.append(subprocess.Popen(list(map(str, command)), cwd=self.folder, env=self.environment))

    def up(self):
        quietly = {"env": self.environment, "capture_output": True}
        self.start(REACH, "up", "--listen", f"127.0.0.1:{self.port}")
        # It listens a moment before the data folder names it.
        until("commands find the sidecar", lambda: not subprocess.run([REACH, "agents"], **quietly).returncode)

    def command_agent(self, name, capability, *command):
        (self.folder / f"{name}.json").write_text(json.dumps({"name": name, "capabilities": [capability]}))
        self.start(REACH, "run", f"{name}.json", "--exec", "--", *command)
        until(f"{name} is there", lambda: self.http(None).get(f"/v1/agents/{name}").is_success)

    def stop(self):
        for process in reversed(self.processes):
            process.terminate()
            process.wait(40)

    def token(self, holder):
        return subprocess.check_output([REACH, "token", holder], env=self.environment, text=True).strip()

    def http(self, token, kind=httpx.Client):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return kind(base_url=self.url, headers=headers, trust_env=False, timeout=60)

    def vendor(self, *flags):
        """Starts an agent made with the A2A SDK, and returns its URL."""
        port = free_port()
        self.start(sys.executable, Path(__file__).with_name("vendor_agent.py"), port, *flags)
        until("the vendor's agent listens", lambda: listens(port))
        return f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def mesh(tmp_path_factory):
    mesh = Mesh(tmp_path_factory.mktemp("mesh"))
    try:
        mesh.up()
        mesh.ann, mesh.bob = mesh.token("ann"), mesh.token("bob")
        skills = [{"name": "echo", "description": "Says it back."}, "fail", "count", "hang", "once"]
        manifest = {"name": "tool", "capabilities": skills, "max_concurrency": 8, "allow_scope": {"callers": ["ann"]}}
        (mesh.folder / "tool.json").write_text(json.dumps(manifest))
        mesh.start(REACH, "run", "tool.json", "--exec", "--", "sh", "-c", TOOL)
        mesh.start(REACH, "worker", "--allow", "ann", "--gpus", "none")
        until("the tool is there", lambda: mesh.http(None).get("/v1/agents/tool").is_success)
        until("the worker is there", lambda: mesh.http(mesh.ann).get("/v1/workers").json()["workers"])
        yield mesh
    finally:
        mesh.stop()


@pytest.fixture
def bare_mesh(tmp_path):
    """A sidecar for one test, with no agent and no worker."""
    mesh = Mesh(tmp_path)
    try:
        mesh.up()
        yield mesh
    finally:
        mesh.stop()


@pytest.fixture
def anyio_backend():
    return "asyncio"
