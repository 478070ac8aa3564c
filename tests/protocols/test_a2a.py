"""A2A, with the official SDK as the client and as the server."""

import json
import uuid

import pytest
from a2a.helpers import get_artifact_text, get_message_text, new_data_part, new_raw_part, new_text_part
from a2a.types import CancelTaskRequest, GetTaskRequest, ListTasksRequest, SubscribeToTaskRequest, TaskState
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError, UnsupportedOperationError
from a2a_caller import connect, result, saying, send
from conftest import REACH, free_port, until
from google.protobuf.json_format import MessageToDict

pytestmark = pytest.mark.anyio


async def test_a_mesh_agent_takes_text_data_and_files_and_a_message_id_runs_once(mesh):
    card = mesh.http(None).get("/a2a/tool/.well-known/agent-card.json").json()
    assert (card["skills"][0]["id"], card["skills"][0]["description"]) == ("echo", "Says it back.")
    client = await connect(mesh, "tool", streaming=False)
    for part in [new_text_part("数据" * 900_000), new_data_part({"a": [1, "b"]}), new_raw_part(b"\xff\0" * 2_500_000)]:
        task = await result(client, saying(part, "echo", context_id="talk-1"))
        assert (task.status.state, task.context_id) == (TaskState.TASK_STATE_COMPLETED, "talk-1")
        for seen in (task, await client.get_task(GetTaskRequest(id=task.id))):
            (back,) = seen.artifacts[0].parts
            assert (back.text, back.data, back.raw) == (part.text, part.data, part.raw)
    listed = await client.list_tasks(ListTasksRequest(context_id="talk-1"))
    assert len(listed.tasks) == 3 and not listed.tasks[0].artifacts

    first, again = [await result(client, saying("", "once", message_id="m-1")) for _ in range(2)]
    assert (again.id, get_artifact_text(again.artifacts[0]).strip()) == (first.id, "1")
    assert mesh.http(mesh.ann).get(f"/v1/tasks/{first.id}").json()["request_id"] == "m-1"
    failed = await result(client, saying("", "fail"))
    assert failed.status.state == TaskState.TASK_STATE_FAILED
    assert "it broke" in MessageToDict(failed.status.message.parts[1].data)["agent_reply"]
    with pytest.raises(TaskNotFoundError):
        await (await connect(mesh, "tool", mesh.bob)).get_task(GetTaskRequest(id=first.id))


async def test_output_streams_and_a_subscriber_sees_a_cancel(mesh):
    client, texts = await connect(mesh, "tool"), []
    async for event in client.send_message(saying("", "count")):
        if event.HasField("artifact_update"):
            texts.append(get_artifact_text(event.artifact_update.artifact))
            if texts == ["one\n"]:
                (mesh.folder / "go").touch()
    assert ("".join(texts), event.status_update.status.state) == ("one\ntwo\n", TaskState.TASK_STATE_COMPLETED)
    whole = [event.artifact_update for event in await send(client, saying(new_data_part({"a": 1}), "echo"))]
    assert [MessageToDict(update.artifact.parts[0].data) for update in whole if update.last_chunk] == [{"a": 1}]

    task = await result(await connect(mesh, "tool", streaming=False, polling=True), saying("", "hang"))
    async for event in client.subscribe(SubscribeToTaskRequest(id=task.id)):
        if event.HasField("artifact_update"):
            await client.cancel_task(CancelTaskRequest(id=task.id))
    assert event.status_update.status.state == TaskState.TASK_STATE_CANCELED
    with pytest.raises(UnsupportedOperationError):
        [event async for event in client.subscribe(SubscribeToTaskRequest(id=task.id))]
    done = (await send(client, saying("x", "echo")))[0].task
    with pytest.raises(TaskNotCancelableError):
        await client.cancel_task(CancelTaskRequest(id=done.id))


def test_a_malformed_request_gets_a2as_own_error_and_allow_lists_hold(mesh):
    def request(method, **params):
        return json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params})

    def message(**fields):
        fields = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": "x"}], **fields}
        return request("SendMessage", message=fields, metadata={"skill": "echo"})

    cases = [
        ("{", -32700),
        ("[]", -32600),
        ('{"id": 7, "method": "GetTask"}', -32600),
        (request("message/send"), -32601),
        (request("SendMessage"), -32602),
        (message(parts=[]), -32602),
        (message(parts=[{"raw": "*"}]), -32602),
        (message(metadata={"skill": "absent"}), -32602),
        (message(taskId="nothing"), -32001),
        (request("GetTask", id="0" * 32), -32001),
        (request("CreateTaskPushNotificationConfig"), -32003),
    ]
    ann = mesh.http(mesh.ann)
    for body, code in cases:
        assert ann.post("/a2a/tool", content=body).json()["error"]["code"] == code, body
    assert ann.post("/a2a/tool", content=message(), headers={"A2A-Version": "0.3"}).json()["error"]["code"] == -32009
    refused = mesh.http(mesh.bob).post("/a2a/tool", content=message())
    assert (refused.status_code, refused.json()["id"]) == (403, 7)
    assert str(10**29 + 1) in ann.post("/a2a/tool", content=message(parts=[{"data": [10**29 + 1]}])).text


@pytest.mark.parametrize("flag", ["streaming", "no-streaming"])
def test_an_a2a_agent_joins_by_its_card_and_is_called_like_any_other(mesh, flag):
    ann = mesh.http(mesh.ann)
    mesh.http(None).post("/v1/register", json={"name": flag, "a2a_card": mesh.vendor(flag)}).raise_for_status()
    manifest = ann.get(f"/v1/agents/{flag}").json()["manifest"]
    assert manifest["capabilities"] == [{"name": "book-trip", "description": "Books a trip.", "tags": ["travel"]}]
    assert "127.0.0.1" not in json.dumps(manifest)

    def call(payload, **fields):
        return ann.post("/v1/route", json={"target": flag, "payload": payload, **fields}).json()

    assert call("hello")["reply"]["text"] == "hello yourself"
    assert call("x" * 5_000_000)["reply"]["text"] == "Ticket: " + "x" * 5_000_000
    assert call({"seats": 2})["reply"]["task"]["artifacts"][0]["parts"][1]["data"] == {"seats": 2}
    assert call("bribe")["agent_reply"]["state"] == "TASK_STATE_REJECTED"
    other_skill = {"parts": [{"text": "envelope"}], "metadata": {"skill": "wipe", "skillId": "wipe", "seat": "1A"}}
    envelope = json.loads(call({"message": other_skill})["reply"]["text"])
    assert envelope == {"context": envelope["context"], "skill": "book trip", "seat": "1A"}
    asked = call("book")["reply"]
    assert (asked["state"], asked["text"]) == ("TASK_STATE_INPUT_REQUIRED", "Where to?")
    ids = {"taskId": asked["task"]["id"], "contextId": asked["task"]["contextId"]}
    assert call({"message": {**ids, "parts": [{"text": "Oslo"}]}})["reply"]["text"] == "Ticket: Oslo"

    (mesh.folder / "cancelled").unlink(missing_ok=True)
    assert call("dawdle", timeout=1)["code"] == "deadline_exceeded"
    until("the agent is told", (mesh.folder / "cancelled").exists)


async def test_its_own_states_and_artifacts_pass_through_to_an_a2a_client(mesh):
    mesh.start(REACH, "up", "--listen", f"127.0.0.1:{free_port()}", "--manifest", mesh.vendor())
    until("it has joined", lambda: mesh.http(None).get("/v1/agents/Travel-Desk").is_success)
    client, streaming = await connect(mesh, "Travel-Desk", streaming=False), await connect(mesh, "Travel-Desk")
    rejected = (await result(client, saying("bribe"))).status
    assert (rejected.state, get_message_text(rejected.message)) == (TaskState.TASK_STATE_REJECTED, "Certainly not.")
    asked = await result(client, saying("book"))
    assert asked.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    assert get_message_text(asked.status.message) == "Where to?"

    answer = saying("Oslo", task_id=asked.id, context_id=asked.context_id)
    events = await send(streaming, answer)
    assert "Looking." in [get_message_text(event.status_update.status.message) for event in events]
    updates = [event.artifact_update for event in events if event.HasField("artifact_update")]
    assert [(update.task_id, update.append) for update in updates] == [(asked.id, False), (asked.id, True)]
    for done in (await client.get_task(GetTaskRequest(id=asked.id)), await result(client, answer)):
        assert (done.id, done.status.state) == (asked.id, TaskState.TASK_STATE_COMPLETED)
        assert (done.artifacts[0].name, get_artifact_text(done.artifacts[0], "")) == ("Your ticket", "Ticket: Oslo")
    with pytest.raises(UnsupportedOperationError):
        await send(client, saying("Rome", task_id=asked.id))

    (mesh.folder / "cancelled").unlink(missing_ok=True)
    asked = await result(client, saying("book"))
    assert (await client.cancel_task(CancelTaskRequest(id=asked.id))).status.state == TaskState.TASK_STATE_CANCELED
    assert (await client.get_task(GetTaskRequest(id=asked.id))).status.state == TaskState.TASK_STATE_CANCELED
    assert (mesh.folder / "cancelled").exists()

    async def context_at_the_agent(caller, **fields):
        return json.loads(get_message_text((await result(caller, saying("envelope", **fields))).status.message))[
            "context"
        ]

    bob = await connect(mesh, "Travel-Desk", mesh.bob, streaming=False)
    for fields in ({"message_id": "1"}, {"context_id": "chat"}):
        assert await context_at_the_agent(client, **fields) != await context_at_the_agent(bob, **fields)
    assert await context_at_the_agent(client, context_id="chat") == await context_at_the_agent(
        client, context_id="chat"
    )


def test_a_card_that_cannot_be_used_is_refused_with_the_cause(mesh):
    for card, cause in [(f"{mesh.url}/healthz/x.json", "404"), (f"http://127.0.0.1:{free_port()}", "refused")]:
        assert cause in mesh.http(None).post("/v1/register", json={"a2a_card": card}).json()["message"]
    nosy = {"name": "nosy", "a2a_card": f"{mesh.url}/a2a/tool", "a2a_token_variable": "HOME"}
    assert "only in a manifest file" in mesh.http(None).post("/v1/register", json=nosy).json()["message"]
