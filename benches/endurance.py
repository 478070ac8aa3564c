"""Ten minutes of every kind of work, to show that nothing piles up. Linux only."""

from __future__ import annotations

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import Http, Lab, Process, free_port, installed, payload, print_table, resident_mb, until
from mesh import ASYNC, KEYED, Mesh

MINUTES = 10

# Longer than a sidecar keeps an idle consumer or connection.
REST = 40


def open_files(process: Process) -> int:
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def children(process: Process) -> int:
    return sum(len(each.read_text().split()) for each in Path(f"/proc/{process.pid}/task").glob("*/children"))


def odd_jobs(mesh: Mesh, turn: int) -> None:
    """Everything but the calls that wrk makes, including the ways in which a call can end badly."""
    http, body = Http(mesh.near.port), payload(1 << 10)
    http.headers = {**mesh.agent_side.headers, "Content-Type": "application/json"}
    http.headers["Accept"] = "application/json, text/event-stream"
    job = http.json("POST", "/v1/jobs", {"command": "echo hello; mkdir out; date >out/date"})["job_id"]
    http.send("GET", f"/v1/jobs/{job}/logs?follow=true")
    http.send("POST", f"/v1/call?target=echo&request_id=large-{turn}", bytes(2 << 20))
    http.send("POST", "/v1/call?target=shell", "echo hello")
    http.send("POST", "/v1/call?target=shell&timeout=0.05", "sleep 9")
    http.send("POST", "/v1/call?target=nobody", body)
    task = http.json("POST", "/v1/route", {"target": "shell", "mode": "async", "payload": "sleep 9"})
    http.json("POST", f"/v1/tasks/{task['task_id']}/cancel")
    http.send("GET", f"/v1/tasks/{task['task_id']}/events")
    tool = {"name": "call", "arguments": {"target": "echo"}}
    http.json("POST", "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": tool})
    message = {"message": {"messageId": f"m-{turn}", "role": "ROLE_USER", "parts": [{"text": "hello"}]}}
    streaming = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": message}
    http.send("POST", "/a2a/echo", json.dumps(streaming))
    http.json("POST", "/v1/register", {**mesh.manifest, "name": "visitor", "capabilities": ["visit"]})
    http.send("DELETE", "/v1/agents/visitor")
    for path in ["/v1/calls", "/v1/tasks", "/v1/jobs", f"/v1/traces/{task['trace_id']}", "/metrics"]:
        http.send("GET", path)
    http.connection.close()


def measure(lab: Lab) -> None:
    port, monitor = free_port(), free_port()
    flags = ["--jetstream", "--store_dir", "own", "--addr", "127.0.0.1", "--port", port, "--http_port", monitor]
    lab.start(installed("nats-server"), *flags, port=port)
    nats = ("--nats", f"127.0.0.1:{port}")
    mesh, body = Mesh(lab, lab.echo_agent(), *nats), payload(1 << 8)
    shell = lab.start(*mesh.reach("run", lab.write("shell.yaml", "name: shell"), *nats, "--exec", "--", "sh"))
    ours = [mesh.near.process, mesh.far.process, shell, lab.start(*mesh.reach("worker", *nats))]
    until("the command is registered", lambda: mesh.caller_side.send("GET", "/v1/agents/shell")[0] == 200)
    calls = turns = 0

    def row(when: str) -> list[str]:
        counts = [
            calls,
            turns,
            Http(monitor).json("GET", "/varz")["subscriptions"],
            Http(monitor).json("GET", "/jsz")["consumers"],
            sum(map(open_files, ours)),
            sum(map(children, ours)),
        ]
        return [when, " / ".join(f"{resident_mb(each):.0f}" for each in ours), *(f"{count:,}" for count in counts)]

    def load() -> float:
        targets = [(mesh.call(body), 8), (mesh.route(body, KEYED), 1), (mesh.route(body, ASYNC), 1)]
        return sum(lab.load(target, 16, seconds).requests for target, seconds in targets)

    rows, started = [], time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        for minute in range(1, MINUTES + 1):
            while time.monotonic() < started + 60 * minute:
                loading = pool.submit(load)
                while not loading.done():
                    odd_jobs(mesh, turns := turns + 1)
                calls += int(loading.result())
            if minute in (1, MINUTES // 2, MINUTES):
                time.sleep(REST)
                started += REST
                rows.append(row(str(minute)))
    header = ["Minute", "MB: caller / agent / command / worker", "Calls", "Rounds", "Subscriptions", "Consumers"]
    print_table("Endurance", [*header, "Open files", "Child processes"], rows)
