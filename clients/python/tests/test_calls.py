import asyncio
import pickle
import threading

import pytest
import reach_client
from reach_client import CapabilityError, current_call
from support import PATIENCE, unique


def echo(value=None):
    return value


def test_values_survive_both_ways(client, offer):
    name = offer(echo)
    values = [1223372036854775811, 10**30 + 7, 1.0, "处理 \n", None, {"a": [True]}, "x" * 5_000_000]

    replies = client.call(name, {"value": values}), client.result(client.submit(name, {"value": values})["task_id"])

    assert [repr(reply) == repr(values) for reply in replies] == [True, True]


def test_every_call_has_a_new_key_unless_it_is_given_or_declined(client, offer):
    runs = []
    name, key = offer(lambda: runs.append(1) or len(runs)), unique("key")

    first, second = client.route(name), client.route(target=name)
    assert first["task_id"] != second["task_id"]
    assert [client.call(name, request_id=key) for _ in range(2)] == [3, 3]
    plain = client.route(name, request_id=None)
    assert (plain["reply"], plain.get("task_id")) == (4, None)


def test_discovery_finds_a_function_by_its_docstring(client, offer):
    def sharpen():
        """Sharpens blurry photographs."""

    name = offer(sharpen, tags=["image", "fast"])

    assert [each["agent_id"] for each in client.discover(q="blurry photograph", tag=["image", "fast"])] == [name]
    assert client.discover(name)[0]["description"] == "Sharpens blurry photographs."


def test_bytes_go_both_ways(client, offer):
    def reverse(body: bytes) -> bytes:
        assert current_call().content_type in ("audio/wav", "application/json")
        return b"\xff" + body[::-1]

    name, data = offer(reverse, "image/png"), bytes(range(256)) * 8000

    reply = client.call_raw(name, data, content_type="audio/wav")
    assert (reply.body == b"\xff" + data[::-1], reply.content_type, reply.agent) == (True, "image/png", name)
    assert client.call(name, 12) == client.result(client.submit(name, 12)["task_id"]) == b"\xff21"
    with pytest.raises(TypeError, match="call_raw"):
        client.call(name, data)


@pytest.mark.parametrize("key", [{}, {"request_id": None}], ids=["keyed", "plain"])
@pytest.mark.parametrize("is_async", [False, True], ids=["generator", "async generator"])
def test_an_item_arrives_before_the_next_is_made(client, offer, key, is_async):
    taken = threading.Event()

    def count():
        yield {"n": 1}
        yield taken.wait(PATIENCE)
        yield "two\nlines" * 100_000

    async def count_async():
        yield {"n": 1}
        yield await asyncio.to_thread(taken.wait, PATIENCE)
        yield "two\nlines" * 100_000

    items = client.stream(offer(count_async if is_async else count), **key)

    assert next(items) == {"n": 1}
    taken.set()
    assert list(items) == [True, "two\nlines" * 100_000]


def test_streams_of_bytes_of_nothing_and_of_one_value(client, offer):
    assert b"".join(client.stream(offer(lambda: iter([b"a", b"", b"\xff"])))) == b"a\xff"
    assert list(client.stream(offer(lambda: iter([])))) == []
    assert list(client.stream(offer(lambda: [1, 2]))) == [[1, 2]]
    assert client.call_raw(offer(lambda: iter([1, "a"]))).value() == [1, "a"]


def test_leaving_a_plain_stream_stops_its_generator_and_spoils_no_later_call(client, offer):
    closed = threading.Event()

    def endless():
        try:
            while True:
                yield "x" * 1000
        finally:
            closed.set()

    items = client.stream(offer(endless), request_id=None)
    next(items)
    items.close()

    assert closed.wait(PATIENCE)
    assert client.call(offer(echo), {"value": 1}) == 1


def test_a_generator_that_fails_halfway_breaks_the_stream_and_runs_once(client, offer):
    runs, taken = [], threading.Event()

    def broken():
        runs.append(1)
        yield 1
        taken.wait(PATIENCE)
        raise CapabilityError("out of paper")

    items = client.stream(offer(broken))
    assert next(items) == 1
    taken.set()
    with pytest.raises(reach_client.InternalError) as lost:
        next(items)
    with pytest.raises(reach_client.InternalError) as stored:
        client.result(lost.value.task_id)

    assert (lost.value.code, stored.value.agent_reply, runs) == ("connection_lost", {"error": "out of paper"}, [1])


def test_a_timeout_names_the_task_and_its_late_reply_goes_to_no_other_call(client, offer):
    release = threading.Event()
    slow = offer(lambda: release.wait(PATIENCE) and "late")

    with pytest.raises(reach_client.DeadlineError) as caught:
        client.call(slow, timeout=0.3)
    release.set()

    assert client.call(offer(echo), {"value": "own"}) == "own"
    assert client.result(caught.value.task_id) == "late"


def test_a_stream_that_runs_out_of_time_says_so(client, offer):
    async def stalls():
        yield 1
        await asyncio.Event().wait()

    with pytest.raises(reach_client.DeadlineError):
        list(client.stream(offer(stalls), timeout=0.5, request_id=None))


def test_each_type_of_error_has_its_class(mesh, connect, client, offer):
    def typed(a: int):
        return a

    name = offer(typed, allow_scope={"callers": ["friend"], "rate_limit": "1/h"})

    with pytest.raises(reach_client.UnreachableError, match="agent_not_found"):
        client.call(target="nobody")
    with pytest.raises(reach_client.ForbiddenError):
        connect(mesh.url).call(name, {"a": 1})
    with pytest.raises(reach_client.InvalidError, match="payload_invalid"):
        client.call_raw(offer(typed), {"a": "one"})
    assert client.call(name, {"a": 1}) == 1
    with pytest.raises(reach_client.BusyError) as busy:
        client.call(name, {"a": 1}, trace_id="a/b c")

    error = pickle.loads(pickle.dumps(busy.value))
    assert (error.code, error.retryable, error.delivered, error.trace_id) == ("rate_limited", True, "no", "a/b c")
    assert error.retry_after > 1000
    assert client.trace("a/b c")["calls"][0]["outcome"] == "rate_limited"


@pytest.mark.parametrize("method", ["call", "call_raw"])
def test_an_agents_own_error_looks_the_same_on_both_routes(client, offer, method):
    def refuse():
        raise CapabilityError("no such city", 404)

    name = offer(refuse)
    with pytest.raises(reach_client.InternalError, match="no such city") as caught:
        getattr(client, method)(name)

    error = caught.value
    assert (error.code, error.agent, error.agent_status, error.delivered) == ("agent_error", name, 404, "yes")
    assert client.task(error.task_id)["error"]["agent_reply"] == error.agent_reply == {"error": "no such city"}
