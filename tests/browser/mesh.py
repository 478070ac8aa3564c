"""A real sidecar with its own data folder, and the workers and stand-in agents around it."""

from __future__ import annotations

import http.client
import json
import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

PATIENCE = 20

# Prints what a real one does, from the file `cards`: a line of name, total MiB and free MiB for each.
NVIDIA_SMI = r"""#!/bin/sh
case $1 in
-L) awk -F , '{ printf "GPU %d: %s (UUID: GPU-5ca1ab1e-%04d)\n", NR - 1, $1, NR - 1 }' "${0%/*}/cards" ;;
*) awk -F , '{ printf "%d, GPU-5ca1ab1e-%04d, %s, %s, %s\n", NR - 1, NR - 1, $2, $3, $1 }' "${0%/*}/cards" ;;
esac
"""


def until(what, check):
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return result


class AgentServer(ThreadingHTTPServer):
    """Serves every agent of a mesh. A behaviour maps a call's body and headers to a status and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), AgentHandler)
        self.behaviours = {}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()


class AgentHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        payload = self.rfile.read(int(self.headers["Content-Length"]))
        status, body = self.server.behaviours[self.path[1:]](payload, self.headers)
        try:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            pass  # The call was cancelled.

    def log_message(self, *_):
        pass


def echo(payload, _headers):
    return 200, payload


class Mesh:
    def __init__(self, folder: Path):
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.environment.update(REACH_DATA_DIR=str(folder / "data"), HOME=str(folder), XDG_CONFIG_HOME=str(folder))
        self.program = os.path.abspath(os.environ["REACH"])
        self.processes = []
        self.agents = AgentServer()
        self.closing = threading.Event()
        self.url = "http://127.0.0.1:0"

    def start(self, *flags):
        """A second start takes the port of the first."""
        self.sidecar, ready = self.spawn("up", "--listen", urlsplit(self.url).netloc, "--shutdown-timeout", "1", *flags)
        self.url = ready["url"]
        self.operator = self.token("--operator")

    def stop(self, process):
        process.terminate()
        process.wait(PATIENCE)

    def close(self):
        self.closing.set()
        for process in reversed(self.processes):
            # A worker would wait for its jobs. When it is killed, their supervisors end them.
            if "worker" in process.args:
                process.kill()
            self.stop(process)
        self.agents.shutdown()
        self.agents.server_close()

    def spawn(self, *arguments, **variables):
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("w") as output:
            environment = {**self.environment, **variables}
            process = subprocess.Popen([self.program, *arguments], env=environment, stdout=output, stderr=output)
        self.processes.append(process)

        def ready_line():
            assert process.poll() is None, log.read_text()
            return next((line for line in log.read_text().split("\n")[:-1] if '"ready"' in line), None)

        return process, json.loads(until(f"reach {arguments[0]} is ready", ready_line))

    def reach(self, *arguments):
        command = [self.program, *arguments]
        return subprocess.check_output(command, env=self.environment, text=True, timeout=PATIENCE).strip()

    def token(self, holder):
        return self.reach("token", holder)

    def link(self, token=None):
        return self.reach("ui", *(["--token", token] if token else []))

    def worker(self, name="lab", cards=()):
        tools = self.folder / name
        tools.mkdir()
        (tools / "cards").write_text("".join(f"{card}\n" for card in cards))
        (tools / "nvidia-smi").write_text(NVIDIA_SMI)
        (tools / "nvidia-smi").chmod(0o755)
        flags = ["--name", name, "--allow", "*", "--slots", "8", "--kill-after", "1", "--gpu-lock-dir", str(tools)]
        self.spawn("worker", *flags, PATH=f"{tools}:{os.environ['PATH']}")

    def request(self, route, body=None, token=None, context=None):
        """POSTs if there is a body. Errors are returned like any other answer."""
        headers = {"Authorization": f"Bearer {token or self.operator}"}
        if context:
            headers["Reach-Context"] = context
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)
        try:
            connection.request("GET" if body is None else "POST", route, body and json.dumps(body), headers)
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def agent(self, name, capability, behaviour=echo, **fields):
        self.agents.behaviours[name] = behaviour
        endpoint = f"http://127.0.0.1:{self.agents.server_port}/{name}"
        manifest = {"id": name, "endpoint": endpoint, "capabilities": [capability], "ttl": 3600, **fields}
        answer = self.request("/v1/register", manifest)
        assert "lease_id" in answer, answer

    def hang(self, _payload, _headers):
        """The behaviour of an agent that never answers."""
        self.closing.wait()
        return 200, b"{}"

    def call(self, target, token=None, context=None, **fields):
        return self.request("/v1/route", {"target": target, **fields}, token, context)

    def submit(self, command, token=None, context=None, **fields):
        return self.request("/v1/jobs", {"command": command, **fields}, token, context)["job_id"]

    def gate(self, name):
        """A shell command that waits, and the function that lets it go on."""
        path = self.folder / name
        return f"until [ -e '{path}' ]; do sleep 0.05; done", path.touch
