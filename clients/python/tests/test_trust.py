"""Whom a call goes to, and as whom it is made."""

import pytest
from reach_client import Agent, ForbiddenError, ReachError
from support import answering, unique


@pytest.fixture
def provide(mesh, start):
    def provide(agent_id, capability, token=None):
        agent = Agent(agent_id, url=mesh.url, token=token)
        agent.capability(answering(agent_id), name=capability)
        return start(agent)

    return provide


def test_providers_limit_a_call_in_an_envelope_and_in_a_query(client, provide):
    name = unique("work")
    team, one, _ = (provide(f"{name}-{suffix}", name) for suffix in ("team-a", "one", "other"))
    providers = [f"{name}-team-*", one]

    assert {client.call(name, providers=providers) for _ in range(20)} <= {team, one}
    assert {client.call_raw(name, providers=providers).agent for _ in range(20)} <= {team, one}
    assert client.result(client.submit(name, providers=[one])["task_id"]) == one
    for send in (client.call, client.call_raw):
        for nobody in (["nobody"], []):
            with pytest.raises(ReachError):
                send(name, providers=nobody)


def test_an_agent_without_a_token_gets_no_call_for_a_protected_capability_even_if_that_is_its_id(mesh, client, provide):
    name, owner = unique("sign"), unique("owner")
    provide(name, name)
    provide(owner, name, mesh.token(owner))

    assert {client.call(name) for _ in range(20)} == {owner}
    assert (client.agent(owner)["protected"], client.agent(name)["shadowed"]) == (True, True)


def test_an_operator_picks_a_trace_by_its_sender(mesh, client, connect, provide):
    name, trace_id = provide(unique("agent"), "traced"), unique("trace")
    ann, bob = unique("ann"), unique("bob")
    for sender in (ann, bob):
        connect(mesh.url, mesh.token(sender)).call(target=name, trace_id=trace_id)

    for ask in (client.trace, client.cancel_trace):
        with pytest.raises(ReachError, match="sender"):
            ask(trace_id)
    assert {call["sender"] for call in client.trace(trace_id, sender=ann)["calls"]} == {ann}
    assert client.cancel_trace(trace_id, sender=bob)


def test_a_client_without_a_token_takes_none_from_the_data_folder(mesh, connect, monkeypatch):
    monkeypatch.setenv("REACH_DATA_DIR", str(mesh.data))

    with pytest.raises(ForbiddenError, match="token_required"):
        connect(mesh.url).submit_job("true")
