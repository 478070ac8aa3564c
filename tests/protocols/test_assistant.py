"""Who `reach mcp` is when it is given no token."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import REACH
from mcp_caller import on_stdio, use

pytestmark = pytest.mark.anyio


@pytest.fixture
def mesh(bare_mesh):
    """With an agent that tells each caller who that is, and a task of Ann's."""
    mesh = bare_mesh
    mesh.command_agent("mirror", "whoami", "sh", "-c", 'printf "%s %s" "$REACH_SENDER" "$REACH_SENDER_VERIFIED"')
    mesh.ann = mesh.token("ann")
    mesh.anns_task = (
        mesh.http(mesh.ann).post("/v1/route", json={"target": "mirror", "request_id": "1"}).json()["task_id"]
    )
    return mesh


async def test_it_is_the_agent_assistant_and_has_no_right_to_what_is_anothers(mesh):
    job = mesh.http(mesh.ann).post("/v1/jobs", json={"command": "true"}).json()["job_id"]
    async with on_stdio(mesh) as client:
        assert (await use(client, "call", target="mirror", request_id="1"))["reply"] == "assistant true"
        for tool, id in [("task", mesh.anns_task), ("job_status", job)]:
            for cancel in [False, True]:
                assert (await use(client, tool, True, id=id, cancel=cancel))["code"] == "not_found"
        assert "not_found" in await use(client, "job_logs", True, id=job)
    assert mesh.http(mesh.ann).get(f"/v1/jobs/{job}").json()["status"] == "queued"


async def test_it_finds_its_tasks_after_its_own_restart_and_the_sidecars(mesh):
    async def reply_in_a_new_process():
        async with on_stdio(mesh) as client:
            return (await use(client, "task", id=task, wait=30))["reply"]

    async with on_stdio(mesh) as client:
        task = (await use(client, "call", target="mirror", mode="async"))["task_id"]
    assert await reply_in_a_new_process() == "assistant true"
    mesh.stop()
    mesh.up()
    assert await reply_in_a_new_process() == "assistant true"


async def test_it_is_an_operator_only_when_told_so_and_given_no_token(mesh):
    async with on_stdio(mesh, "--operator") as client:
        assert (await use(client, "call", target="mirror"))["reply"] == "operator true"
        assert (await use(client, "task", id=mesh.anns_task))["reply"] == "ann true"
    async with on_stdio(mesh, "--operator", REACH_TOKEN=mesh.token("bob")) as client:
        assert (await use(client, "task", True, id=mesh.anns_task))["code"] == "not_found"


async def test_below_an_agent_that_drops_its_variables_it_is_nobody(mesh):
    async with on_stdio(mesh) as client:
        assistants_task = (await use(client, "call", target="mirror"))["task_id"]
    uses = [["call", {"target": "mirror"}], ["task", {"id": assistants_task}], ["task", {"id": mesh.anns_task}]]
    command = [sys.executable, Path(__file__).with_name("mcp_host.py"), REACH, mesh.folder / "data"]

    outside = subprocess.check_output(command, input=json.dumps(uses), env=mesh.environment, text=True, timeout=60)
    assert [answer.get("reply") for answer in json.loads(outside)] == ["assistant true", "assistant true", None]

    mesh.command_agent("host", "use-tools", *command)
    whoami, *tasks = mesh.http(mesh.ann).post("/v1/call?target=host", json=uses).json()
    assert whoami["code"] == "caller_not_allowed"
    assert whoami["message"].startswith('"anonymous" may not call')
    assert [task["code"] for task in tasks] == ["not_found", "not_found"]
