import asyncio
import json
import os
import queue
import threading

import pytest
from reach_client import Agent, CallCancelledError, CapabilityError, DeadlineError, current_call
from support import PATIENCE, unique, until


def test_a_task_is_followed_awaited_and_rated(client, offer):
    release = threading.Event()

    def work():
        yield b"first "
        release.wait(PATIENCE)
        yield b"\xff"

    name = offer(work)
    task_id = client.submit(name)["task_id"]
    events = client.events(task_id)
    assert next(event for event in events if event["type"] == "output")["data"] == b"first "
    assert client.wait(task_id, timeout=0.05)["status"] == "running"
    with pytest.raises(DeadlineError):
        client.result(task_id, timeout=0)

    release.set()
    output, settled = events
    assert (output, settled["status"]) == ({"type": "output", "attempt": 1, "data": b"\xff"}, "succeeded")
    assert client.result(task_id) == b"first \xff"
    assert task_id in [task["task_id"] for task in client.tasks("succeeded", limit=5000)]
    client.rate(task_id, 4)
    until(lambda: client.discover(name)[0]["stats"]["rating"] == 4)


def test_a_cancel_reaches_the_function_and_a_retry_runs_it_again(client, offer):
    started, cancelled = threading.Event(), threading.Event()

    async def work():
        if current_call().attempt > 1:
            return "again"
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    task_id = client.submit(offer(work))["task_id"]
    assert started.wait(PATIENCE)

    assert client.cancel(task_id)["status"] == "cancelled"
    assert cancelled.wait(PATIENCE)
    with pytest.raises(CallCancelledError):
        client.result(task_id)
    client.retry(task_id)
    assert client.result(task_id) == "again"


def test_a_function_can_ask_to_be_run_again_later(operator, offer):
    def busy_at_first():
        if current_call().attempt == 1:
            raise CapabilityError("warming up", 503, retry_after=0)
        return current_call().attempt

    assert operator.call(offer(busy_at_first)) == 2


def test_a_callback_reaches_the_agent_that_asked(mesh, operator, offer, start):
    results, planner = queue.Queue(), Agent(unique("planner"), url=mesh.url)
    planner.on_result(results.put)

    task = operator.submit(offer(lambda: 10**30), sender=start(planner), callback=True)

    settled = results.get(timeout=PATIENCE)
    assert (settled["task_id"], settled["reply"]) == (task["task_id"], 10**30)


def test_events_keep_every_character_and_only_a_newline_ends_a_line(client, offer):
    text = "é \u2028 \u2029 \x85 \r \U0001f600"

    def speak():
        yield json.dumps(text, ensure_ascii=False) + "\n"

    name = offer(speak, "application/x-ndjson")
    events = list(client.events(client.submit(name)["task_id"]))

    assert json.loads(b"".join(event["data"] for event in events if event["type"] == "output")) == text
    assert events[-1]["reply"] == text
    assert list(client.stream(name)) == client.call_raw(name).value() == [text]


def test_a_key_that_looks_like_the_sidecars_own_is_a_key(client, offer):
    runs = []
    name = offer(lambda: runs.append(current_call().idempotency_key))
    key = f"reach:{os.urandom(16).hex()}"

    task_ids = {
        client.route(name, request_id=key)["task_id"],
        client.call_raw(name, request_id=key).task_id,
        client.submit(name, request_id=key)["task_id"],
    }

    assert (len(task_ids), len(runs)) == (1, 1)
