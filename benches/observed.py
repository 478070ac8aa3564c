"""What watching costs: plain calls while Prometheus scrapes, and with tracing."""

from __future__ import annotations

import json

import peers
from lab import Http, Lab, Target, free_port, installed, payload, print_table, resident_mb, until
from mesh import Mesh


def traced(lab: Lab, agent: int, share: float) -> Mesh:
    """Its spans go to a second echo agent, which takes them as a collector would."""
    plain = lab.environment
    lab.environment = plain | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{lab.echo_agent()}",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": str(share),
    }
    try:
        return Mesh(lab, agent)
    finally:
        lab.environment = plain


def scraped(lab: Lab, agent: int) -> Mesh:
    mesh, port = Mesh(lab, agent), free_port()
    targets = [{"targets": [f"127.0.0.1:{sidecar.port}" for sidecar in (mesh.near, mesh.far)]}]
    config = {"scrape_configs": [{"job_name": "reach", "scrape_interval": "1s", "static_configs": targets}]}
    flags = ["--config.file", lab.write("prometheus.yml", json.dumps(config)), "--web.listen-address"]
    lab.start(installed("prometheus"), *flags, f"127.0.0.1:{port}", "--storage.tsdb.path", "tsdb", port=port)
    until("Prometheus scrapes", lambda: b'"2"' in Http(port).send("GET", "/api/v1/query?query=sum(up)")[1], pause=0.2)
    return mesh


def measure(lab: Lab) -> None:
    agent, body = lab.echo_agent(), payload(1 << 10)
    meshes = {
        "Unobserved": Mesh(lab, agent),
        "Scraped every second": scraped(lab, agent),
        "Traced, 10% sampled": traced(lab, agent, 0.1),
        "Traced, all sampled": traced(lab, agent, 1),
    }
    targets = {"Envoy": Target(peers.pair(lab, peers.envoy, agent)[0].port, "/", body)}
    busy = lab.compare(targets | {name: mesh.call(body) for name, mesh in meshes.items()}, 64)
    rows = [
        [
            name,
            f"{busy[name].rate:,.0f}",
            *(f"{busy[name].rate / busy[other].rate:.2f}x" for other in ("Envoy", "Unobserved")),
            f"{max(resident_mb(side.process) for side in (mesh.near, mesh.far)):.1f} MB",
        ]
        for name, mesh in meshes.items()
    ]
    print_table("Observed calls, 1 KB", ["Sidecars", "Calls/s, 64 conn.", "vs Envoy", "vs unobserved", "Memory"], rows)
