"""Our side of a comparison: two sidecars and an agent, with tokens and an allow-list in use."""

from __future__ import annotations

import subprocess
import time

from lab import BUILT, Http, Lab, Sidecar, Target, free_port, until

KEYED = '"request_id": "{key}", '
ASYNC = '"mode": "async", '


class Mesh:
    def __init__(self, lab: Lab, agent: int, *flags: str) -> None:
        self.lab, self.flags = lab, flags
        self.data_dir = str(lab.folder / f"mesh-{agent}-{time.monotonic_ns()}")
        self.far, self.near = self.sidecar(), self.sidecar()
        self.token = self.token_for("bench-caller")
        self.manifest = {
            "name": "echo",
            "endpoint": f"http://127.0.0.1:{agent}/",
            "capabilities": ["echo"],
            "allow_scope": {"callers": ["bench-*"]},
            "ttl": 3600,
        }
        self.caller_side = Http(self.near.port, self.token)
        self.agent_side = Http(self.far.port, self.token_for("--operator"))
        self.agent_side.json("POST", "/v1/register", self.manifest)

    def sidecar(self, *flags: str) -> Sidecar:
        port = free_port()
        process = self.lab.start(*self.reach("up", "--listen", f"127.0.0.1:{port}", *self.flags, *flags))
        until("the sidecar is ready", lambda: Http(port).send("GET", "/readyz")[0] == 200)
        return Sidecar(port, process)

    def reach(self, *arguments: str) -> list[str]:
        return [str(BUILT / "reach"), "--data-dir", self.data_dir, *arguments]

    def token_for(self, holder: str) -> str:
        return subprocess.check_output(self.reach("token", holder), env=self.lab.environment, text=True).strip()

    def route(self, payload: str, fields: str = "") -> Target:
        return Target(self.near.port, "/v1/route", f'{{"target": "echo", {fields}"payload": {payload}}}', self.token)

    def call(self, payload: str) -> Target:
        return Target(self.near.port, "/v1/call?target=echo", payload, self.token)

    def register_many(self, count: int, first: int = 0) -> None:
        """`agent-00000` and so on. Each has a capability of its own, and one that it shares with a hundredth."""
        verbs = ["summarize", "translate", "classify", "extract", "render", "review", "search", "forecast"]
        for number in range(first, first + count):
            verb = verbs[number % len(verbs)]
            own = {
                "name": f"{verb}_topic_{number}",
                "description": f"Will {verb} documents on topic {number}. 处理文档",
            }
            manifest = {
                "name": f"agent-{number:05}",
                "endpoint": self.manifest["endpoint"],
                "capabilities": [own, f"shared_{number % 100}"],
                "ttl": 3600,
            }
            self.agent_side.json("POST", "/v1/register", manifest)

    def settled(self) -> int:
        lines = self.agent_side.send("GET", "/metrics")[1].splitlines()
        return sum(
            int(line.split()[-1]) for line in lines if line.startswith(b'reach_tasks_settled_total{status="succ')
        )

    def task_rate(self, target: Target) -> float:
        """From the first submission to the last stored result."""
        before, started = self.settled(), time.perf_counter()
        submitted = self.lab.load(target, 64).requests
        until("the tasks are done", lambda: self.settled() >= before + submitted, patience=90, pause=0.05)
        return submitted / (time.perf_counter() - started)
