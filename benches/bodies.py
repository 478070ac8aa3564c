"""What the mesh adds to a streamed chunk, and how a 64 MiB body fares beside small calls."""

from __future__ import annotations

import os
import statistics
import subprocess
import time

from lab import Http, Lab, print_table
from mesh import Mesh

LARGE = 64 << 20


def measure(lab: Lab) -> None:
    agent = lab.echo_agent()
    mesh = Mesh(lab, agent)
    mesh.agent_side.json("POST", "/v1/register", {"name": "talker", "endpoint": f"http://127.0.0.1:{agent}/stream"})
    direct = chunk_delay_us(Http(agent), "/stream")
    paths = {"Plain": "/v1/call?target=talker", "Keyed": "/v1/call?target=talker&request_id=stream"}
    rows = [[name, f"{chunk_delay_us(mesh.caller_side, path) - direct:.0f} µs"] for name, path in paths.items()]
    print_table("Added to a streamed chunk, p50", ["Call", "Added"], rows)

    # An agent of its own, so that the small calls wait for the mesh alone.
    large_agent = lab.echo_agent()
    mesh.agent_side.json("POST", "/v1/register", {"name": "bulk", "endpoint": f"http://127.0.0.1:{large_agent}/"})
    (lab.folder / "bytes").write_bytes(os.urandom(LARGE))
    lab.write("envelope", '{"target": "bulk", "payload": "' + "x" * (LARGE - 2) + '"}')
    cases = {
        "/v1/call": ("/v1/call?target=bulk", "bytes"),
        "/v1/route": ("/v1/route", "envelope"),
        "/v1/call, keyed": ("/v1/call?target=bulk&request_id={key}", "bytes"),
    }
    rows = []
    for name, (path, file) in cases.items():
        times, waits = zip(*(there_and_back(mesh, path, file) for _ in range(lab.options.rounds)))
        rows.append([name, f"{statistics.median(times):.2f} s", f"{max(waits) * 1000:.0f} ms"])
    print_table("64 MiB there and back", ["Path", "Time", "Slowest small call beside it"], rows)


def chunk_delay_us(http: Http, path: str) -> float:
    http.connection.request("POST", path, headers=http.headers)
    return statistics.median(time.time_ns() - int(line) for line in http.connection.getresponse()) / 1000


def there_and_back(mesh: Mesh, path: str, file: str) -> tuple[float, float]:
    """The time that the body takes, and that of the slowest small call made meanwhile."""
    url = f"http://127.0.0.1:{mesh.near.port}{path.replace('{key}', os.urandom(8).hex())}"
    command = ["curl", "--silent", "--fail", "--noproxy", "*", "--output", os.devnull, "--write-out", "%{time_total}"]
    command += ["--oauth2-bearer", mesh.token, "--data-binary", f"@{file}", url]
    curl, slowest = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=mesh.lab.folder), 0.0
    while curl.poll() is None:
        started = time.perf_counter()
        mesh.caller_side.json("POST", "/v1/call?target=echo", {})
        slowest = max(slowest, time.perf_counter() - started)
        time.sleep(0.002)
    if curl.returncode:
        raise RuntimeError(f"the large call to {path} failed")
    return float(curl.communicate()[0]), slowest
