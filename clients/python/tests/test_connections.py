"""What the clients do with their sockets, and when the sidecar goes away."""

import asyncio
import contextlib
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from reach_client import (
    Agent,
    AsyncClient,
    Client,
    DeadlineError,
    InternalError,
    UnreachableError,
    _calls,
    current_call,
)
from support import PATIENCE, Awaited, free_port, serving, until


@pytest.fixture
def stub():
    """Stands in for a sidecar: answers with the bytes in `answer`, and notes who asked."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.requests.append((self.client_address, self.path, self.headers))
            self.wfile.write(server.answer)
            self.close_connection = server.answer.startswith(b"HTTP/1.0")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.answer = b'HTTP/1.1 200 OK\r\nContent-Length: 11\r\n\r\n{"reply":1}'
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_settings_come_from_the_environment_and_one_connection_is_kept(stub, connect, monkeypatch, tmp_path):
    monkeypatch.setenv("REACH_URL", f"{stub.url}/mesh/")
    monkeypatch.setenv("REACH_TOKEN_FILE", str(tmp_path / "token"))
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    client = connect()

    for token in ("old", "new"):
        (tmp_path / "token").write_text(f"{token}\n")
        assert client.call("a") == 1

    peers, paths, headers = zip(*stub.requests)
    assert (len(set(peers)), set(paths)) == (1, {"/mesh/v1/route"})
    assert [each["Authorization"] for each in headers] == ["Bearer old", "Bearer new"]


def test_a_redirect_is_not_followed(stub, connect):
    stub.answer = b"HTTP/1.1 307 Elsewhere\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n"

    with pytest.raises(InternalError, match=r"bad_answer.*307"):
        connect(stub.url, "token").call("a")
    assert len(stub.requests) == 1


def test_a_body_may_end_with_its_connection(stub, connect):
    stub.answer = b'HTTP/1.0 200 OK\r\n\r\n{"reply":2}'
    client = connect(stub.url)

    assert [client.call("a", request_id=None) for _ in range(2)] == [2, 2]


def test_a_header_cannot_be_smuggled_in(stub, connect):
    with pytest.raises(ValueError, match="Reach-Context"):
        connect(stub.url, context="a\r\nAuthorization: b").call("a")


def test_a_frozen_sidecar_does_not_hold_a_call_past_its_timeout(stub, connect, monkeypatch):
    monkeypatch.setattr(_calls, "MARGIN", 0)
    stub.answer = b""

    with pytest.raises(DeadlineError, match="silent"):
        connect(stub.url).call("a", timeout=0.1)


def test_a_sidecar_that_was_never_there_is_reported_at_once(connect):
    with pytest.raises(UnreachableError, match="reach up") as caught:
        connect(f"http://127.0.0.1:{free_port()}", restart_grace=3600).call("a")
    assert caught.value.delivered == "no"


def test_one_async_client_serves_many_tasks_and_loops(mesh, offer):
    name, client = offer(lambda n: n), AsyncClient(mesh.url)

    async def many():
        return await asyncio.gather(*(client.call(name, {"n": n}) for n in range(30)))

    assert asyncio.run(many()) == asyncio.run(many()) == list(range(30))


def test_threads_and_forks_get_their_own_replies(mesh, offer):
    source = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        from reach_client import call

        def echo(n):
            return call(os.environ["NAME"], {"n": [os.getpid(), n]}) == [os.getpid(), n]

        echo(0)
        child = os.fork()
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(echo, range(60)))
        assert not child or os.waitpid(child, 0)[1] == 0
    """
    process = mesh.script(source, NAME=offer(lambda n: n))

    assert (process.wait(PATIENCE), process.log.read_text()) == (0, "")


def test_no_reply_waits_for_nagle(client, offer):
    def pieces():
        yield from "abc"

    name, delayed_ack = offer(pieces), 0.04
    times = timeit.repeat(lambda: list(client.stream(name, request_id=None)), number=1, repeat=40)

    # The first segments of a connection are acknowledged at once.
    assert min(times[20:]) < delayed_ack / 2


@contextlib.contextmanager
def gated_agent(mesh):
    """Its first run of each call lasts until the test ends."""
    agent, runs, over = Agent("gated", url=mesh.url), [], threading.Event()

    @agent.capability
    def work():
        runs.append(current_call().request_id)
        if runs.count(current_call().request_id) == 1:
            over.wait(PATIENCE)
        return "done"

    agent.capability(lambda: "quick", name="quick")
    with serving(mesh, agent), ThreadPoolExecutor() as callers:
        try:
            yield runs, callers
        finally:
            over.set()


def test_across_a_crash_a_keyed_call_is_repeated_and_a_plain_one_is_not(own_mesh):
    with contextlib.ExitStack() as stack:
        runs, callers = stack.enter_context(gated_agent(own_mesh.up()))
        keyed, plain, idle = (
            [stack.enter_context(kind(own_mesh.url, restart_grace=PATIENCE)) for kind in (Client, Awaited)]
            for _ in range(3)
        )
        assert [client.call("quick") for client in idle] == ["quick"] * 2
        repeated = [callers.submit(client.call, "work") for client in keyed]
        lost = [callers.submit(client.call, "work", request_id=None) for client in plain]
        until(lambda: len(runs) == 4)

        own_mesh.crash()
        own_mesh.up()

        assert [client.call("quick", request_id=None) for client in idle] == ["quick"] * 2
        assert [each.result() for each in repeated] == ["done"] * 2
        errors = [each.exception() for each in lost]
        assert {(each.code, each.delivered, each.retryable) for each in errors} == {
            ("connection_lost", "unknown", False)
        }
        assert (len(runs), len(set(runs))) == (6, 4)


def test_calls_events_and_logs_go_on_across_a_restart(own_mesh, connect):
    own_mesh.up("--shutdown-timeout", "0.1")
    own_mesh.reach("worker", "--gpus", "none")
    token, gate = own_mesh.token("--operator"), own_mesh.folder / "gate"
    client = connect(own_mesh.url, token)
    with gated_agent(own_mesh) as (runs, callers):
        job = client.submit_job(f"echo before; until [ -e {gate} ]; do sleep 0.02; done; echo after")
        log, events = client.job_logs(job["job_id"], follow=True), client.events(client.submit("work")["task_id"])
        assert next(log) == b"before\n"
        next(events)
        call = callers.submit(Client(own_mesh.url).call, "work")
        until(lambda: len(runs) == 2)

        own_mesh.sidecar.terminate()
        own_mesh.sidecar.wait()
        own_mesh.up()
        gate.touch()

        assert b"".join(log) == b"after\n"
        *earlier, settled = events
        assert ([each["data"] for each in earlier if "data" in each], settled["reply"]) == ([b'"done"'], "done")
        assert call.result() == "done"
