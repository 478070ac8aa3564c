"""Plain calls beside an Envoy pair and an nginx pair."""

from __future__ import annotations

import statistics
import time

import peers
from lab import Lab, Target, payload, print_table, resident_mb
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
    print(f"\nA sidecar is ready {start_up_ms(mesh):.0f} ms after its start (median of 9).")


def start_up_ms(mesh: Mesh) -> float:
    def once() -> float:
        started = time.perf_counter()
        sidecar = mesh.sidecar()
        took = time.perf_counter() - started
        mesh.lab.stop(sidecar.process)
        return took * 1000

    return statistics.median(once() for _ in range(9))
