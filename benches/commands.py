"""Calls to a command agent, and calls through the command line, each beside starting a bare process."""

from __future__ import annotations

import json
import subprocess
from functools import partial

from lab import Lab, median_ms, payload, print_table, until
from mesh import Mesh


def measure(lab: Lab) -> None:
    mesh = Mesh(lab, lab.echo_agent())
    lab.start(*mesh.reach("run", lab.write("cat.json", json.dumps({"name": "cat"})), "--exec", "--", "cat"))
    until("the command is registered", lambda: mesh.caller_side.send("GET", "/v1/agents/cat")[0] == 200)

    def run(body: bytes, *command: str) -> None:
        subprocess.run(command, input=body, capture_output=True, env=lab.environment, check=True)

    def call(target: str, body: bytes) -> None:
        if mesh.caller_side.send("POST", f"/v1/call?target={target}", body) != (200, body):
            raise RuntimeError(f"{target} did not echo")

    rows = []
    for label, size, times in [("1 KB", 1 << 10, 200), ("5 MB", 5_000_000, 15)]:
        body = payload(size).encode()
        ways = [
            partial(run, body, "cat"),
            partial(call, "echo", body),
            partial(call, "cat", body),
            partial(run, body, *mesh.reach("call", "--target", "echo", "-")),
        ]
        rows.append([label, *(f"{median_ms(way, times):.2f} ms" for way in ways)])
    header = ["Body", "Running `cat`", "HTTP to an HTTP agent", "HTTP to `--exec -- cat`", "`reach call`, keyed"]
    print_table("Commands, median time", header, rows)
