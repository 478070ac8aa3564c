import json
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from reach_client import Agent, Client, ForbiddenError, InternalError, current_call
from support import PATIENCE, free_port, plain_http, unique, until

FORGED = {
    "Reach-Sender": "operator",
    "Reach-Sender-Verified": "true",
    "Reach-Chain": "a",
    "Reach-Request-Id": "1",
    "Idempotency-Key": "reach:1",
    "Reach-Attempt": "1",
    "Reach-Context": "x",
}

GATED = """
    import multiprocessing, os, pathlib, time
    from reach_client import Agent

    agent = Agent(os.environ["NAME"], ttl=3)

    @agent.capability(name=agent.id)
    def work(gate: str = "", fork: bool = False) -> int:
        if fork:
            child = multiprocessing.get_context("fork").Process(target=work, args=[gate])
            child.start()
            while not os.path.exists(gate + ".reached"):
                time.sleep(0.01)
            child.terminate()
            child.join()
            return child.exitcode
        if gate:
            pathlib.Path(gate + ".reached").touch()
            while not os.path.exists(gate):
                time.sleep(0.01)
        return os.getpid()

    agent.run()
"""


def endpoint_of(client, agent_id):
    return next(each["endpoint"] for each in client.agent(agent_id)["instances"] if each.get("endpoint"))


@pytest.mark.parametrize("failure", [ValueError("hunter2"), SystemExit("hunter2"), StopIteration("hunter2")])
def test_an_exception_stays_in_the_agents_log(operator, offer, caplog, failure):
    def fail():
        raise failure

    with pytest.raises(InternalError) as caught:
        operator.call(offer(fail))

    assert caught.value.agent_status == 500
    assert not [word for word in ("hunter2", "Traceback", "test_agent") if word in json.dumps(caught.value.facts)]
    assert "hunter2" in caplog.text


def test_a_reply_that_is_not_json_is_an_error(operator, offer):
    with pytest.raises(InternalError, match="ValueError"):
        operator.call(offer(lambda: float("nan")))


def test_only_the_sidecar_can_call_an_agent(mesh, offer):
    runs = []
    name = offer(lambda: runs.append(1))
    with Client(mesh.url) as anyone:
        shown = endpoint_of(anyone, name)
        assert "secret" not in str(anyone.agent(name))

    for guess in [{}, {"Reach-Secret": ""}, {"Reach-Secret": "guess"}]:
        assert plain_http(shown, b"{}", {**FORGED, "Reach-Capability": name, **guess})[0] == 403
    assert (runs, urlsplit(shown).hostname) == ([], "127.0.0.1")


def test_rubbish_on_its_port_does_not_harm_an_agent(operator, offer, caplog):
    name = offer(lambda: 1)
    address = urlsplit(endpoint_of(operator, name))

    for rubbish in [b"\xff\r\n\r\n", b"POST / HTTP/1.1\r\nContent-Length: -1\r\n\r\n", b"HTTP/1.1 x\r\n\r\n"]:
        with socket.create_connection((address.hostname, address.port), PATIENCE) as stranger:
            stranger.sendall(rubbish)
            assert stranger.recv(100) == b""

    assert (operator.call(name), caplog.text) == (1, "")


def test_access_rules_hold_and_the_function_learns_its_caller(mesh, offer):
    name = offer(lambda: [current_call().sender, current_call().sender_verified], allow_scope={"callers": ["team-*"]})

    assert Client(mesh.url, mesh.token("team-a")).call(name) == ["team-a", True]
    with pytest.raises(ForbiddenError):
        Client(mesh.url, mesh.token("other")).call(name)


def test_a_refused_registration_raises(mesh):
    with pytest.raises(ForbiddenError, match="token_required"):
        Agent(unique("agent"), url=mesh.url, allow_scope={"callers": []}).run()


def test_blocking_functions_run_side_by_side(operator, offer):
    all_there = threading.Barrier(40)
    name = offer(lambda: all_there.wait(PATIENCE))

    with ThreadPoolExecutor(40) as callers:
        assert sorted(callers.map(operator.call, [name] * 40)) == list(range(40))


def test_heartbeats_keep_the_lease_and_a_lost_one_is_taken_again(mesh, operator, offer):
    name = offer(lambda: 1, ttl=2)
    left = [operator.agent(name)["instances"][0]["expires_in"]]
    until(lambda: left.append(operator.agent(name)["instances"][0]["expires_in"]) or left[-1] > left[-2])
    assert operator.call(name) == 1

    assert plain_http(f"{mesh.url}/v1/agents/{name}?forget=true", method="DELETE")[0] == 204

    until(lambda: operator.call(name) == 1)


def test_on_sigterm_an_agent_leaves_and_finishes_its_call(mesh, operator, tmp_path):
    name, gate = unique("agent"), tmp_path / "gate"
    process = mesh.script(GATED, NAME=name)
    mesh.until_live(name)
    with ThreadPoolExecutor() as caller:
        reply = caller.submit(operator.call, name, {"gate": str(gate)}, request_id=None)
        until(lambda: gate.with_suffix(".reached").exists())

        process.terminate()
        until(lambda: operator.agent(name)["state"] == "restarting")
        gate.touch()

        assert reply.result() == process.pid
    assert (process.wait(PATIENCE), process.log.read_text()) == (0, "")


def test_a_signal_for_a_forked_child_ends_only_the_child(mesh, operator, tmp_path):
    name = unique("agent")
    process = mesh.script(GATED, NAME=name)
    mesh.until_live(name)

    assert operator.call(name, {"gate": str(tmp_path / "gate"), "fork": True}) == -15
    assert operator.call(name) == process.pid


def test_no_call_fails_when_an_agent_is_killed_or_replaced(mesh, operator):
    name, done = unique("agent"), threading.Event()
    killed = mesh.script(GATED, NAME=name)
    mesh.until_live(name)
    killed.kill()
    killed.wait()
    old = mesh.script(GATED, NAME=name)
    assert operator.call(name, request_id=None) == old.pid
    served = set()

    def load():
        while not done.is_set():
            served.add(operator.call(name, request_id=None))

    with ThreadPoolExecutor() as callers:
        loads = [callers.submit(load) for _ in range(2)]
        try:
            new = mesh.script(GATED, NAME=name)
            until(lambda: new.pid in served)
            old.terminate()
            assert old.wait(PATIENCE) == 0
        finally:
            done.set()
    assert [each.exception() for each in loads] == [None, None]
    assert operator.call(name) == new.pid


def test_an_agent_waits_for_its_sidecar_and_its_token_file(own_mesh):
    process = own_mesh.script(GATED, NAME="early", REACH_TOKEN_FILE="token")
    until(lambda: "No token in" in process.log.read_text())
    own_mesh.up()
    own_mesh.write("token", own_mesh.token("early"))
    own_mesh.until_live("early")

    own_mesh.sidecar.terminate()
    own_mesh.sidecar.wait()
    until(lambda: "No sidecar answers" in process.log.read_text())
    own_mesh.up()

    assert Client(own_mesh.url).call("early") == process.pid


def test_under_reach_run_the_manifest_file_counts_and_only_that_sidecar_gets_in(mesh, operator):
    name, sidecar = unique("agent"), f"127.0.0.1:{free_port()}"
    manifest = mesh.write("run.json", json.dumps({"id": name, "capabilities": [name], "allow_scope": {"callers": []}}))
    run = mesh.reach("run", manifest, "--listen", sidecar, "--", sys.executable, mesh.write("run.py", GATED), NAME=name)
    mesh.until_live(name)

    assert operator.call(name) != os.getpid()
    assert len(operator.agent(name)["instances"]) == 1
    with pytest.raises(ForbiddenError):
        Client(mesh.url).call(name)
    with pytest.raises(InternalError, match=r"payload\.gate must be of type string"):
        operator.call(name, {"gate": 1})
    endpoint = endpoint_of(Client(f"http://{sidecar}", mesh.operator), name)
    assert plain_http(endpoint, b"{}", {**FORGED, "Reach-Capability": name})[0] == 403
    run.terminate()
    assert run.wait(PATIENCE) == 0


def test_under_reach_run_access_rules_in_the_code_are_not_silently_dropped(monkeypatch):
    monkeypatch.setenv("PORT", str(free_port()))
    monkeypatch.setenv("REACH_AGENT_ID", "guarded")

    with pytest.raises(ValueError, match="manifest file"):
        Agent(allow_scope={"callers": []}).run()
