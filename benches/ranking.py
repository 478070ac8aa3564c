"""Five uneven providers of one capability, called through three sidecars, beside two of Envoy's policies."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import peers
from lab import Http, Lab, Load, Target, print_table
from mesh import Mesh

# Each one's delay in milliseconds, and every how many calls it fails.
PROVIDERS = {"p10": (10, 0), "p20": (20, 0), "p50": (50, 0), "p200": (200, 0), "flaky": (10, 2)}
CONNECTIONS = 4


def measure(lab: Lab) -> None:
    ports = {name: lab.echo_agent(*behaviour) for name, behaviour in PROVIDERS.items()}
    mesh = Mesh(lab, lab.echo_agent())
    for name, port in ports.items():
        offer(mesh, name, port, "work")
    callers = [mesh.near, mesh.sidecar(), mesh.sidecar()]
    ours = [Target(caller.port, "/v1/call?capability=work", "{}", mesh.token) for caller in callers]

    def through_envoy(policy: str) -> list[Target]:
        return [Target(peers.envoy(lab, list(ports.values()), policy).port, "/", "{}") for _ in callers]

    cases = {
        "The best provider, directly": [Target(ports["p10"], "/", "{}")],
        "Agent-Reach, from a cold start": ours,
        "Envoy, round-robin": through_envoy("ROUND_ROBIN"),
        "Envoy, least request": through_envoy("LEAST_REQUEST"),
    }
    results = {name: summary(at_once(lab, targets, 3 * lab.options.seconds)) for name, targets in cases.items()}
    best = results["The best provider, directly"][0]
    rows = [
        [name, f"{mean:.1f} ms", f"{mean / best:.2f}x", f"{failed:.1%}"] for name, (mean, failed) in results.items()
    ]
    print_table("Five uneven providers", ["Path", "Mean latency", "vs best", "Failed"], rows)

    with ThreadPoolExecutor() as pool:
        pool.submit(at_once, lab, ours, 25)
        time.sleep(2)
        away = seconds_until_share(mesh, ports["p10"], delay=100, low=0, high=0.1)
        time.sleep(3)
        back = seconds_until_share(mesh, ports["p10"], delay=10, low=0.7, high=1)
    print(f"\nSlowed tenfold, the best has under 10% of calls after {away:.1f} s; healed, over 70% after {back:.1f} s.")

    for name in ["p10", "p20"]:
        offer(mesh, f"narrow-{name}", ports[name], "narrow", max_concurrency=2)
    narrow = [Target(caller.port, "/v1/call?capability=narrow", "{}", mesh.token) for caller in callers]
    loads = at_once(lab, narrow, lab.options.seconds, connections=1)
    slowest = max(load.p99_us for load in loads) / 1000
    mean = summary(loads)[0]
    print(f"Three callers on the 10 and 20 ms providers with two slots each: {mean:.1f} ms, p99 {slowest:.1f} ms.")


def offer(mesh: Mesh, name: str, port: int, capability: str, **more: object) -> None:
    manifest = {"name": name, "endpoint": f"http://127.0.0.1:{port}/", "capabilities": [capability], **more}
    mesh.agent_side.json("POST", "/v1/register", manifest)


def at_once(lab: Lab, targets: Sequence[Target], seconds: int, connections: int = CONNECTIONS) -> list[Load]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda target: lab.load(target, connections, seconds, may_fail=True), targets))


def summary(loads: Sequence[Load]) -> tuple[float, float]:
    """The mean latency in milliseconds, and the share that failed."""
    requests = sum(load.requests for load in loads)
    # From the rate: wrk's own mean adds calls that it thinks a slow answer held back.
    connections = sum(load.connections for load in loads)
    return 1000 * connections / sum(load.rate for load in loads), sum(load.failed for load in loads) / requests


def seconds_until_share(mesh: Mesh, port: int, delay: int, low: float, high: float) -> float:
    """Changes the best provider's delay, and waits until its share of a quarter second's calls is in the range."""

    def deliveries() -> tuple[int, int]:
        metrics = mesh.agent_side.send("GET", "/metrics")[1].decode()
        counts = re.findall(r'^reach_deliveries_total\{agent="(\w+)".* (\d+)$', metrics, re.MULTILINE)
        return sum(int(count) for name, count in counts if name == "p10"), sum(int(count) for _, count in counts)

    started = time.perf_counter()
    Http(port).send("PUT", f"/{delay}")
    while time.perf_counter() - started < 10:
        best_before, all_before = deliveries()
        time.sleep(0.25)
        best, everyone = deliveries()
        if low <= (best - best_before) / max(everyone - all_before, 1) <= high:
            return time.perf_counter() - started
    return float("inf")
