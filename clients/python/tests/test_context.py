"""The call context follows the work, and never lands on another call's work."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from reach_client import Client, InternalError, LoopError, acall, call, current_call
from support import PATIENCE

POOL = ThreadPoolExecutor(1)


def chain():
    return current_call().chain


def directly(name: str):
    return call(name)


def in_a_thread_of_a_thread(name: str):
    replies = queue.Queue()
    threading.Thread(target=threading.Timer(0, lambda: replies.put(call(name))).start).start()
    return replies.get(timeout=PATIENCE)


def in_a_shared_pool(name: str):
    return next(POOL.map(call, [name]))


def on_a_loop_of_its_own(name: str):
    return asyncio.run(acall(name))


def in_a_generator(name: str):
    yield call(name)


async def in_a_task(name: str):
    return await asyncio.create_task(acall(name))


async def in_the_loops_executor(name: str):
    return await asyncio.get_running_loop().run_in_executor(None, call, name)


@pytest.mark.parametrize(
    "way",
    [
        directly,
        in_a_thread_of_a_thread,
        in_a_shared_pool,
        on_a_loop_of_its_own,
        in_a_generator,
        in_a_task,
        in_the_loops_executor,
    ],
)
def test_a_nested_call_stays_on_the_chain(operator, offer, way):
    inner, outer = offer(chain), offer(way)

    assert operator.call(outer, {"name": inner}) == [outer, inner]


def test_overlapping_calls_that_share_a_pool_keep_their_own_contexts(operator, offer):
    both, pool = threading.Barrier(2), ThreadPoolExecutor(1)

    def work():
        both.wait(PATIENCE)
        return pool.submit(lambda: current_call().request_id).result()

    name = offer(work)
    with ThreadPoolExecutor() as callers:
        assert list(callers.map(lambda key: operator.call(name, request_id=key), ["k1", "k2"])) == ["k1", "k2"]


def test_threads_that_a_call_starts_do_not_lend_it_to_other_work(operator, offer):
    pool, seen, release = ThreadPoolExecutor(1), queue.Queue(), threading.Event()

    def work():
        pool.submit(seen.put, "started").result()
        release.wait(PATIENCE)
        threading.Thread(target=lambda: over.wait(PATIENCE) and seen.put(current_call())).start()

    over = threading.Event()
    task = operator.submit(offer(work))
    assert seen.get(timeout=PATIENCE) == "started"
    assert pool.submit(current_call).result() is None
    release.set()
    operator.result(task["task_id"])
    # The agent's loop answers a second call only after it has finished with the first.
    operator.call(task["agent"], request_id=None)
    over.set()
    assert [seen.get(timeout=PATIENCE) for _ in range(3)] == ["started", None, None]


def test_a_loop_is_caught_and_reported(mesh, operator, offer):
    name = offer(directly)
    with pytest.raises(InternalError, match="loop_detected"):
        operator.call(name, {"name": name})

    giver = offer(lambda: current_call().context)
    with Client(mesh.url, context=operator.call(giver)) as nested, pytest.raises(LoopError) as caught:
        nested.call(giver)
    assert caught.value.chain == [giver, giver]


def test_a_command_takes_its_context_from_the_environment(mesh, operator, offer, monkeypatch):
    giver, inner = offer(lambda: current_call().context), offer(chain)
    monkeypatch.setenv("REACH_URL", mesh.url)
    monkeypatch.setenv("REACH_CONTEXT", operator.call(giver))

    assert call(inner) == [giver, inner]
