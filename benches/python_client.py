"""What the Python client adds to a keyed call, and what its agent costs."""

from __future__ import annotations

import asyncio
import json
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from lab import HERE, Http, Lab, payload, print_table, until
from mesh import Mesh

SOURCE = HERE.parent / "clients/python/src"
SIZES = {"1 KB": 1000, "5 MB": 5_000_000}
FEWEST_TURNS = 15
BARE = "Bare `http.client`"

AGENT = f"""
import sys
sys.path.insert(0, {str(SOURCE)!r})
from reach_client import Agent

agent = Agent("python-echo", url=sys.argv[1], token=sys.argv[2], allow_scope={{"callers": ["bench-*"]}})

@agent.capability
def blocking(messages: list):
    return {{"messages": messages}}

@agent.capability
async def awaiting(messages: list):
    return {{"messages": messages}}

agent.run()
"""

Way = Callable[[Any], Any]


async def medians_ms(ways: Mapping[str, Way], sent: object, seconds: float) -> dict[str, float]:
    """The ways take turns call by call, each going first as often, so that drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    order, end = list(ways), time.monotonic() + seconds
    while time.monotonic() < end or len(times[BARE]) < FEWEST_TURNS:
        for name in order:
            started = time.perf_counter()
            reply = ways[name](sent)
            if isinstance(reply, Awaitable):
                reply = await reply
            times[name].append(time.perf_counter() - started)
            if reply != sent:
                raise RuntimeError(f"{name} got a wrong reply")
            # Freeing a large reply is not the next call's work.
            del reply
        order.append(order.pop(0))
    return {name: statistics.median(each) * 1000 for name, each in times.items()}


def measure(lab: Lab) -> None:
    sys.path.insert(0, str(SOURCE))
    from reach_client import AsyncClient, Client

    mesh = Mesh(lab, lab.echo_agent())
    url = f"http://127.0.0.1:{mesh.near.port}"
    http, client, async_client = Http(mesh.near.port, mesh.token), Client(url, mesh.token), AsyncClient(url, mesh.token)
    lab.start(sys.executable, "-c", AGENT, f"http://127.0.0.1:{mesh.far.port}", mesh.token_for("python-echo"))
    until("the Python agent is live", lambda: client.discover("blocking"))

    def bare(capability: str) -> Way:
        def call(sent: object) -> Any:
            fields = {"capability": capability, "request_id": os.urandom(16).hex(), "payload": sent}
            return json.loads(http.send("POST", "/v1/route", json.dumps(fields, separators=(",", ":")))[1])["reply"]

        return call

    comparisons: dict[str, dict[str, Way]] = {
        "A keyed call from Python, across two sidecars": {
            BARE: bare("echo"),
            "`Client`": lambda sent: client.call("echo", sent),
            "`AsyncClient`": lambda sent: async_client.call("echo", sent),
        },
        "The bare call, served by `Agent` instead of an echo server that parses nothing": {
            BARE: bare("echo"),
            "`Agent`, `def`": bare("blocking"),
            "`Agent`, `async def`": bare("awaiting"),
        },
    }
    for title, ways in comparisons.items():
        rows = []
        for label, size in SIZES.items():
            medians = asyncio.run(medians_ms(ways, json.loads(payload(size)), lab.options.seconds))
            base = medians.pop(BARE)
            rows.append([label, f"{base:.2f} ms", *(f"{ms:.2f} ms ({ms / base - 1:+.0%})" for ms in medians.values())])
        print_table(title, ["Payload", *ways], rows)
