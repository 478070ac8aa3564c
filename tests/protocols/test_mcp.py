"""MCP, through the official SDK and as raw requests."""

import json
import subprocess

import pytest
from conftest import REACH, until
from mcp_caller import connect, use

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_an_assistant_discovers_calls_and_runs_a_job(mesh, transport, mode):
    async with connect(mesh, transport, mesh.ann, mode) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        assert names == ["discover", "call", "task", "submit_job", "job_status", "job_logs"]
        assert (await use(client, "discover", q="says back"))["agents"][0]["capability"] == "echo"
        for payload in [{"n": 10**29 + 1}, "x" * 5_000_000]:
            assert (await use(client, "call", capability="echo", payload=payload))["reply"] == payload
        assert "it broke" in (await use(client, "call", True, capability="fail"))["agent_reply"]
        assert "payload" in (await use(client, "call", True, capability="echo", paylod=1))["message"]

        task = (await use(client, "call", True, capability="hang", timeout=0.3))["task_id"]
        assert (await use(client, "task", id=task))["status"] == "running"
        assert (await use(client, "task", id=task, cancel=True))["status"] == "cancelled"

        job = (await use(client, "submit_job", command="sh run.sh", files={"run.sh": "echo trained"}))["job_id"]
        assert (await use(client, "job_status", id=job, wait=30))["exit_code"] == 0
        assert await use(client, "job_logs", id=job) == "trained\n"


async def test_the_tools_have_the_callers_rights_and_no_more(mesh):
    async with connect(mesh, "http", mesh.bob) as bob, connect(mesh, "http", None) as nobody:
        assert (await use(bob, "call", True, capability="echo"))["code"] == "caller_not_allowed"
        assert (await use(bob, "discover", capability="echo")) == {"agents": [], "hidden": 1}
        assert (await use(nobody, "submit_job", True, command="true"))["code"] == "token_required"


async def test_a_call_goes_only_to_the_providers_that_it_names(mesh):
    names = ["team-red", "team-blue", "outsider"]
    for name in names:
        mesh.command_agent(name, "sign", "echo", name)
    async with connect(mesh, "stdio", mesh.ann) as client:
        (call,) = [tool for tool in (await client.list_tools()).tools if tool.name == "call"]
        assert "providers" in call.input_schema["properties"]

        async def signers(*providers):
            return {(await use(client, "call", capability="sign", providers=providers))["agent"] for _ in range(10)}

        async def refusal(**arguments):
            return (await use(client, "call", True, capability="sign", **arguments))["code"]

        for name in names:
            assert await signers("absent", name) == {name}
        assert await signers("team-*") <= {"team-red", "team-blue"}
        assert await signers("out*") == {"outsider"}
        task = await use(client, "call", capability="sign", providers=["team-b*"], mode="async")
        assert (await use(client, "task", id=task["task_id"], wait=30))["agent"] == "team-blue"

        assert await refusal(providers=["team"]) == "no_provider"
        assert await refusal(providers=["team-*"], target="outsider") == "bad_request"
        assert await refusal(providers=[]) == "bad_request"
        assert await refusal(providers=["not an id"]) == "bad_request"


def test_a_malformed_request_gets_mcps_own_error_and_a_web_page_nothing(mesh):
    def post(body, **headers):
        accepted = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        return mesh.http(mesh.ann).post("/mcp", content=body, headers={**accepted, **headers})

    def request(method, **params):
        return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})

    cases = [("{", -32700), ("{}", -32600), ("[]", -32600), (request("no/such"), -32601)]
    for body, code in [*cases, (request("tools/call", name="none"), -32602)]:
        assert post(body).json()["error"]["code"] == code, body
    assert post(request("tools/list"), Origin="http://elsewhere.example").status_code == 403


def test_a_cancelled_call_is_stopped(mesh):
    def running():
        return mesh.http(mesh.ann).get("/v1/tasks?status=running").json()["tasks"]

    def say(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    before = len(running())
    environment = {**mesh.environment, "REACH_TOKEN": mesh.ann}
    with subprocess.Popen([REACH, "mcp"], env=environment, stdin=subprocess.PIPE, text=True) as server:
        say(id=1, method="tools/call", params={"name": "call", "arguments": {"capability": "hang"}})
        until("it runs", lambda: len(running()) > before)
        say(method="notifications/cancelled", params={"requestId": 1})
        until("it is stopped", lambda: len(running()) <= before)
