"""Discovery, start-up, call speed, memory and broker traffic as the registry grows."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Mapping
from urllib.parse import urlencode

from lab import Http, Lab, free_port, installed, payload, print_table, resident_mb
from mesh import Mesh

COUNTS = [2, 1_000, 10_000]
SEARCHES = {
    "exact": {"capability": "render_topic_4"},
    "shared": {"capability": "shared_42"},
    "partial": {"capability": "summarize"},
    "near": {"capability": "sumarize_topic_8"},
    "text": {"q": "translate documents"},
    "Chinese": {"q": "处理文档"},
    "everything": {},
}


def measure(lab: Lab) -> None:
    agent, body = lab.echo_agent(), payload(1 << 10)
    meshes = {count: Mesh(lab, agent) for count in COUNTS}
    for count, mesh in meshes.items():
        mesh.register_many(count - 1)
    loads = lab.compare({str(count): mesh.route(body) for count, mesh in meshes.items()}, 64)

    rows, searches = [], []
    for count, mesh in meshes.items():
        searches.append([f"{count:,}", *(f"{discover_p99_ms(mesh, query):.2f}" for query in SEARCHES.values())])
        started = time.perf_counter()
        mesh.sidecar()
        ready_ms, rate = (time.perf_counter() - started) * 1000, loads[str(count)].rate
        memory = [f"{resident_mb(sidecar.process):.0f} MB" for sidecar in (mesh.near, mesh.far)]
        rows.append([f"{count:,}", f"{rate:,.0f}", f"{rate / loads['2'].rate:.2f}x", f"{ready_ms:.0f} ms", *memory])
    header = ["Agents", "Calls/s", "vs 2", "New sidecar ready", "Calling sidecar", "Sidecar that hosts all"]
    print_table("Many agents", header, rows)
    print_table("Discover, p99 in ms", ["Agents", *SEARCHES], searches)
    print_table("Bytes from the broker", ["Agents", "To a new sidecar", "To each, per heartbeat"], traffic(lab, agent))


def discover_p99_ms(mesh: Mesh, query: Mapping[str, str]) -> float:
    path = f"/v1/discover?{urlencode(query)}"
    times = timeit.repeat(lambda: mesh.caller_side.send("GET", path), number=1, repeat=400)
    return statistics.quantiles(times, n=100)[-1] * 1000


def traffic(lab: Lab, agent: int) -> list[list[str]]:
    port, monitor = free_port(), free_port()
    flags = ["--jetstream", "--store_dir", "watched", "--addr", "127.0.0.1", "--port", port, "--http_port", monitor]
    lab.start(installed("nats-server"), *flags, port=port)
    mesh, rows = Mesh(lab, agent, "--nats", f"127.0.0.1:{port}"), []

    def sent_to_newest() -> int:
        time.sleep(0.2)
        return int(Http(monitor).json("GET", "/connz")["connections"][-1]["out_bytes"])

    for before, count in zip([1, *COUNTS], COUNTS):
        mesh.register_many(count - before, first=before - 1)
        mesh.sidecar()
        at_start = sent_to_newest()
        mesh.agent_side.json("POST", "/v1/agents/agent-00000/heartbeat")
        rows.append([f"{count:,}", f"{at_start:,}", f"{sent_to_newest() - at_start:,}"])
    return rows
