"""Real sidecars, workers and agents, on free loopback ports and in a folder of their own."""

import asyncio
import contextlib
import inspect
import itertools
import os
import socket
import ssl
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

from reach_client import AsyncClient, Client, ReachError

ROOT = Path(__file__).resolve().parents[3]
PATIENCE = 30
_names = itertools.count()


def unique(prefix):
    return f"{prefix}{next(_names)}"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answering(reply):
    return lambda: reply


def fill(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def until(fact):
    deadline = time.monotonic() + PATIENCE
    while True:
        with contextlib.suppress(OSError, ReachError):
            if found := fact():
                return found
        assert time.monotonic() < deadline, f"waited in vain for {inspect.getsource(fact).strip()}"
        time.sleep(0.02)


def plain_http(url, body=None, headers=(), method=None, ca_file=None):
    """The status and body, without the client."""
    tls = [urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca_file))] if ca_file else []
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), *tls)
    try:
        response = opener.open(urllib.request.Request(url, body, dict(headers), method=method), timeout=PATIENCE)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read()


class Mesh:
    def __init__(self, folder, certificate=None, key=None):
        self.folder, self.processes = folder, []
        self.certificate, self.key = certificate, key
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        self.data = folder / "data"

    def start(self, *command, **variables):
        environment = {**os.environ, "REACH_DATA_DIR": str(self.data), **variables}
        log = self.folder / f"{unique('process')}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(command, env=environment, cwd=self.folder, stdout=output, stderr=output)
        process.log = log
        self.processes.append(process)
        return process

    def reach(self, *arguments, **variables):
        return self.start(os.environ["REACH"], *arguments, **variables)

    def up(self, *flags):
        tls = ["--tls-cert", self.certificate, "--tls-key", self.key] if self.certificate else []
        self.sidecar = self.reach("up", "--listen", self.address, "--busy-poll", "0", *tls, *flags)
        until(lambda: plain_http(f"{self.url}/readyz", ca_file=self.certificate)[0] == 200)
        return self

    def crash(self):
        self.sidecar.kill()
        self.sidecar.wait()

    def token(self, holder):
        command = [os.environ["REACH"], "--data-dir", self.data, "token", holder]
        return subprocess.check_output(command, text=True).strip()

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))
        return self.folder / name

    def script(self, source, **variables):
        """Runs it with nothing installed but the client."""
        return self.start(
            sys.executable, "-S", self.write(f"{unique('s')}.py", source), REACH_URL=self.url, **variables
        )

    def until_live(self, agent_id):
        with Client(self.url, ca_file=self.certificate) as client:
            until(lambda: client.agent(agent_id)["state"] == "live")

    def close(self):
        for process in reversed(self.processes):
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextlib.contextmanager
def serving(mesh, agent):
    """Runs an agent in a thread of this process."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(agent.serve())

    def run():
        with contextlib.closing(loop), contextlib.suppress(asyncio.CancelledError):
            try:
                loop.run_until_complete(task)
            finally:
                loop.run_until_complete(loop.shutdown_asyncgens())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        mesh.until_live(agent.id)
        yield agent
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join(PATIENCE)


class Awaited:
    """An `AsyncClient` behind blocking methods, so that one test covers both clients."""

    def __init__(self, *arguments, **settings):
        self.client, self.loop = AsyncClient(*arguments, **settings), asyncio.new_event_loop()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()

    def __getattr__(self, name):
        def run(*arguments, **options):
            work = getattr(self.client, name)(*arguments, **options)
            return self._iterate(work) if inspect.isasyncgen(work) else self.loop.run_until_complete(work)

        return run

    def _iterate(self, items):
        try:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield self.loop.run_until_complete(items.__anext__())
        finally:
            self.loop.run_until_complete(items.aclose())
