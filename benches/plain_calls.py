"""Plain calls beside an Envoy pair and an nginx pair."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import peers
from lab import Lab, Sidecar, Target, payload, print_table, resident_mb
from mesh import Mesh


def measure(lab: Lab) -> None:
    agent = lab.echo_agent()
    mesh = Mesh(lab, agent)
    envoy, nginx = peers.pair(lab, peers.envoy, agent), peers.pair(lab, peers.nginx, agent)
    for label, size in [("1 KB", 1 << 10), ("64 KB", 64 << 10)]:
        body = payload(size)
        paths = {
            "Envoy pair": (Target(envoy[0].port, "/", body), envoy),
            "nginx pair": (Target(nginx[0].port, "/", body), nginx),
            "/v1/call": (mesh.call(body), (mesh.near, mesh.far)),
            "/v1/route": (mesh.route(body), (mesh.near, mesh.far)),
        }
        targets = {name: target for name, (target, _) in paths.items()}
        single, busy = lab.compare(targets, 1), lab.compare(targets, 64)
        rows = [
            [
                name,
                f"{busy[name].rate:,.0f}",
                f"{busy[name].rate / busy['Envoy pair'].rate:.2f}x",
                f"{busy[name].rate / busy['nginx pair'].rate:.2f}x",
                f"{single[name].p50_us:,.0f} µs",
                f"{single[name].p50_us / single['Envoy pair'].p50_us:.2f}x",
                f"{max(resident_mb(side.process) for side in pair):.1f} MB",
            ]
            for name, (_, pair) in paths.items()
        ]
        header = ["Path", "Calls/s, 64 conn.", "vs Envoy", "vs nginx", "p50, 1 conn.", "vs Envoy", "Memory"]
        print_table(f"Plain calls, {label}", header, rows)
        if sys.platform == "linux":
            print_costs(lab, label, paths)
    print(f"\nA sidecar is ready {start_up_ms(mesh):.0f} ms after its start (median of 9).")


def cpu_seconds(pid: int) -> list[float]:
    """In user code and in the kernel."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return [int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields[11:13]]


def print_costs(lab: Lab, label: str, paths: Mapping[str, tuple[Target, Sequence[Sidecar]]]) -> None:
    """Where the machine's time goes. The first process of the lab is the agent, and the second runs NATS."""
    agent, broker = (
        lab.processes[0].pid,
        int(subprocess.check_output(["pgrep", "-P", str(lab.processes[1].pid)]).split()[0]),
    )
    rows = []
    for name, (target, pair) in paths.items():
        pids = [pair[0].process.pid, broker, pair[1].process.pid, agent]

        def spent(pids: list[int] = pids) -> list[list[float]]:
            return [*map(cpu_seconds, pids), list(os.times()[2:4])]

        before, calls, after = spent(), lab.load(target, 64).requests, spent()
        costs = [[(end - start) / calls * 1e6 for start, end in zip(*times)] for times in zip(before, after)]
        rows.append([name, *(f"{user:.1f} + {kernel:.1f}" for user, kernel in costs), f"{sum(map(sum, costs)):.0f}"])
    header = ["Path", "First hop", "NATS", "Second hop", "Agent", "wrk", "All"]
    print_table(f"CPU time of a call, {label}: µs in user code + in the kernel", header, rows)


def start_up_ms(mesh: Mesh) -> float:
    def once() -> float:
        started = time.perf_counter()
        sidecar = mesh.sidecar()
        took = time.perf_counter() - started
        mesh.lab.stop(sidecar.process)
        return took * 1000

    return statistics.median(once() for _ in range(9))
