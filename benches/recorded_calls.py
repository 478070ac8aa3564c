"""Keyed calls beside an Envoy pair, and async tasks beside Celery, with and without a server that syncs."""

from __future__ import annotations

import json
import statistics
import subprocess

import peers
from celery_peer import Celery
from lab import BUILT, Lab, Target, free_port, installed, median_ms, payload, print_table
from mesh import ASYNC, KEYED, Mesh

SERVER = installed("nats-server")


def meshes(lab: Lab, agent: int) -> dict[str, Mesh]:
    port = free_port()
    lab.start(SERVER, "--jetstream", "--store_dir", "own", "--addr", "127.0.0.1", "--port", port, port=port)
    return {
        "Default, syncing every write": Mesh(lab, agent),
        "Own server, not syncing": Mesh(lab, agent, "--nats", f"127.0.0.1:{port}"),
    }


def floor(lab: Lab, setting: str) -> float:
    """Pairs of bare writes each second, on a server of their own."""
    port = free_port()
    config = f'listen: "127.0.0.1:{port}"\njetstream {{\nstore_dir: floor-{port}\n{setting}\n}}'
    server = lab.start(SERVER, "--config", lab.write("floor.conf", config), port=port)
    command = [str(BUILT / "bare-writes"), str(port), str(lab.options.seconds)]
    rate = statistics.median(float(subprocess.check_output(command)) for _ in range(lab.options.rounds))
    lab.stop(server)
    return rate


def measure(lab: Lab) -> None:
    agent, body = lab.echo_agent(), payload(1 << 10)
    ours = meshes(lab, agent)

    targets = {"Envoy pair, plain": Target(peers.pair(lab, peers.envoy, agent)[0].port, "/", body)}
    targets |= {name: mesh.route(body, KEYED) for name, mesh in ours.items()}
    single, busy = lab.compare(targets, 1), lab.compare(targets, 64)
    envoy = busy["Envoy pair, plain"].rate
    floors = {name: floor(lab, setting) for name, setting in zip(ours, ["sync_interval: always", ""])}
    rows = [
        [
            name,
            f"{busy[name].rate:,.0f}",
            f"{busy[name].rate / envoy:.2f}x",
            f"{busy[name].rate / floors[name]:.0%} of {floors[name]:,.0f}" if name in floors else "",
            f"{single[name].p50_us:,.0f} µs",
        ]
        for name in targets
    ]
    print_table(
        "Keyed sync calls, 1 KB", ["Server", "Calls/s, 64 conn.", "vs Envoy", "vs bare writes", "p50, 1 conn."], rows
    )

    celery = Celery(lab, json.loads(body))
    rates: dict[str, list[float]] = {name: [] for name in ["Celery on Redis", *ours]}
    for _ in range(lab.options.rounds):
        rates["Celery on Redis"].append(celery.rate())
        for name, mesh in ours.items():
            rates[name].append(mesh.task_rate(mesh.route(body, ASYNC)))
    p50 = {"Celery on Redis": celery.p50_ms()} | {name: one_at_a_time(mesh, body) for name, mesh in ours.items()}
    celery.stop()
    rate = {name: statistics.median(each) for name, each in rates.items()}
    rows = [
        [name, f"{rate[name]:,.0f}", f"{rate[name] / rate['Celery on Redis']:.1f}x", f"{p50[name]:.2f} ms"]
        for name in rate
    ]
    print_table(
        "Async tasks, 1 KB, submission to stored result", ["Server", "Tasks/s", "vs Celery", "p50, one at a time"], rows
    )


def one_at_a_time(mesh: Mesh, body: str) -> float:
    call = json.loads(mesh.route(body, ASYNC).body)

    def one_task() -> None:
        task = mesh.caller_side.json("POST", "/v1/route", call)
        if mesh.caller_side.json("GET", f"/v1/tasks/{task['task_id']}?wait=30")["status"] != "succeeded":
            raise RuntimeError("a task failed")

    return median_ms(one_task, 300)
