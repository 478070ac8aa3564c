"""Our side of a comparison: two sidecars and an agent, with tokens and an allow-list in use."""

from __future__ import annotations

from lab import Http, Lab, Target


class Mesh:
    def __init__(self, lab: Lab, agent: int, *flags: str) -> None:
        self.far = lab.sidecar(*flags)
        self.near = lab.sidecar(*flags)
        self.token = lab.token("bench-caller")
        self.manifest = {
            "name": "echo",
            "endpoint": f"http://127.0.0.1:{agent}/",
            "capabilities": ["echo"],
            "allow_scope": {"callers": ["bench-*"]},
            "ttl": 3600,
        }
        self.agent_side = Http(self.far.port, lab.token("echo"))
        self.agent_side.json("POST", "/v1/register", self.manifest)

    def route(self, payload: str, fields: str = "") -> Target:
        return Target(self.near.port, "/v1/route", f'{{"target": "echo", {fields}"payload": {payload}}}', self.token)

    def call(self, payload: str) -> Target:
        return Target(self.near.port, "/v1/call?target=echo", payload, self.token)
