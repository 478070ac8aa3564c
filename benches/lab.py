"""Processes, ports and measuring tools for one benchmark, all on loopback."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent / "target")) / "release"
TOOLS = Path(sys.executable).parent

Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Options:
    seconds: int
    rounds: int


def installed(name: str) -> str:
    """A program of this system. Debian keeps servers in /usr/sbin."""
    return shutil.which(name) or f"/usr/sbin/{name}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def until(fact: str, holds: Callable[[], object], patience: float = 60, pause: float = 0.002) -> None:
    deadline = time.monotonic() + patience
    while True:
        with contextlib.suppress(OSError):
            if holds():
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain until {fact}")
        time.sleep(pause)


def median_ms(action: Callable[[], object], times: int) -> float:
    return statistics.median(timeit.repeat(action, number=1, repeat=times)) * 1000


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def resident_mb(process: Process) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) * 1024 / 1e6


def payload(size: int) -> str:
    """About `size` bytes of JSON shaped like a conversation."""
    turn = {"role": "user", "tokens": 48, "content": 'Summarize the "results" table, then list what is missing. ' * 3}
    return json.dumps({"messages": [turn] * round(size / (len(json.dumps(turn)) + 2))})


class Http:
    """A keep-alive connection to one port."""

    def __init__(self, port: int, token: str | None = None) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    def send(self, method: str, path: str, body: str | bytes | None = None) -> tuple[int, bytes]:
        try:
            self.connection.request(method, path, body.encode() if isinstance(body, str) else body, self.headers)
            response = self.connection.getresponse()
            return response.status, response.read()
        except OSError:
            self.connection.close()
            raise

    def json(self, method: str, path: str, body: object = None) -> Any:
        status, answer = self.send(method, path, None if body is None else json.dumps(body))
        if status >= 300:
            raise RuntimeError(f"{method} {path}: {status} {answer!r}")
        return json.loads(answer)


@dataclass(frozen=True)
class Sidecar:
    port: int
    process: Process


@dataclass(frozen=True)
class Target:
    """What wrk sends. post.lua says what may vary in the body."""

    port: int
    path: str
    body: str
    token: str = "none"


@dataclass(frozen=True)
class Load:
    requests: float
    rate: float
    connections: float
    p50_us: float
    p99_us: float
    failed: float


class Lab:
    """Ends every process that it started."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder = folder
        self.options = options
        self.processes: list[Process] = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}

    def write(self, name: str, text: str) -> str:
        (self.folder / name).write_text(text)
        return str(self.folder / name)

    def start(self, *command: object, port: int | None = None) -> Process:
        with (self.folder / "processes.log").open("ab") as log:
            words = [str(word) for word in command]
            process = subprocess.Popen(words, stdout=log, stderr=log, cwd=self.folder, env=self.environment)
        self.processes.append(process)
        if port is not None:
            until(f"{command[0]} listens", lambda: is_listening(port))
        return process

    def stop(self, process: Process) -> None:
        process.terminate()
        try:
            process.wait(40)
        except subprocess.TimeoutExpired:
            process.kill()

    def echo_agent(self, *behaviour: object) -> int:
        port = free_port()
        self.start(BUILT / "echo-agent", port, *behaviour, port=port)
        return port

    def load(self, target: Target, connections: int, seconds: int | None = None, may_fail: bool = False) -> Load:
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds or self.options.seconds}s", "--timeout", "30s"]
        command += ["-s", str(HERE / "post.lua"), f"http://127.0.0.1:{target.port}{target.path}", "--"]
        command += [self.write(f"body-{target.port}.json", target.body), target.token, os.urandom(6).hex()]
        load = Load(connections=connections, **json.loads(subprocess.check_output(command).splitlines()[-1]))
        if load.failed and not may_fail:
            raise RuntimeError(f"{load.failed} of {load.requests} requests to {target.path} failed")
        return load

    def compare(self, targets: Mapping[str, Target], connections: int) -> dict[str, Load]:
        """Medians of rounds in which the targets take turns, so that the machine's drift hits all alike."""
        for target in targets.values():
            self.load(target, connections, seconds=1)
        rounds = [
            {name: self.load(target, connections) for name, target in targets.items()}
            for _ in range(self.options.rounds)
        ]
        return {name: median([each[name] for each in rounds]) for name in targets}


def median(loads: Sequence[Load]) -> Load:
    return Load(**{field: statistics.median(vars(load)[field] for load in loads) for field in vars(loads[0])})


@contextlib.contextmanager
def open_lab(options: Options) -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="reach-bench-") as folder:
        lab = Lab(Path(folder), options)
        try:
            yield lab
        finally:
            for process in reversed(lab.processes):
                lab.stop(process)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """As Markdown, ready for the docs."""
    widths = [max(len(row[column]) for row in [header, *rows]) for column in range(len(header))]
    lines = [header, ["-" * width for width in widths], *rows]
    print(f"\n### {title}\n")
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |", flush=True)
