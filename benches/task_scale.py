"""Async tasks with a long backlog, with many agents, and with a million records stored."""

from __future__ import annotations

import statistics
import time
from dataclasses import replace

from lab import Lab, Target, payload, print_table, resident_mb, until
from mesh import ASYNC, KEYED, Mesh

BACKLOG = 100_000
STORED = 1_000_000
AGENTS = 10_000


def measure(lab: Lab) -> None:
    agent, body = lab.echo_agent(), payload(1 << 10)
    mesh = Mesh(lab, agent)
    tasks = mesh.route(body, ASYNC)
    rows: list[list[str]] = []

    def typical_rate(target: Target) -> float:
        return statistics.median(mesh.task_rate(target) for _ in range(lab.options.rounds))

    def report(case: str, rate: float, memory: float = 0) -> None:
        memory = max(memory, resident_mb(mesh.near.process), resident_mb(mesh.far.process))
        rows.append([case, f"{rate:,.0f}", f"{rate / usual:.2f}x", f"{memory:.0f} MB"])

    usual = typical_rate(tasks)
    report("Empty mesh", usual)
    report(f"Draining a backlog of {BACKLOG:,}", *drain_backlog(lab, mesh, tasks))

    while mesh.settled() < STORED:
        lab.load(mesh.route(body, KEYED), 64, seconds=5)
    report(f"{STORED:,} records stored", typical_rate(tasks))

    mesh = Mesh(lab, agent)
    mesh.register_many(AGENTS)
    spread = replace(mesh.route(body, ASYNC), body=tasks.body.replace('"echo"', '"agent-00{nnn}"'))
    report(f"{AGENTS:,} agents, 1,000 with tasks", typical_rate(spread))
    print_table("Async tasks at scale", ["Case", "Tasks/s", "vs empty", "Sidecar memory"], rows)


def drain_backlog(lab: Lab, mesh: Mesh, tasks: Target) -> tuple[float, float]:
    """The rate, and the most memory that the agent's sidecar had on the way."""
    mesh.agent_side.send("DELETE", "/v1/agents/echo")
    before, submitted, memory = mesh.settled(), 0.0, [0.0]
    while submitted < BACKLOG:
        submitted += lab.load(tasks, 64, seconds=1).requests

    def is_drained() -> bool:
        memory.append(resident_mb(mesh.far.process))
        return mesh.settled() >= before + submitted

    started = time.perf_counter()
    mesh.agent_side.json("POST", "/v1/register", mesh.manifest)
    until("the backlog has drained", is_drained, patience=600, pause=0.1)
    return submitted / (time.perf_counter() - started), max(memory)
