"""Two people at one A2A agent, which takes both for the same client and tells all to whoever has an id."""

import json
import uuid

import pytest
from a2a.helpers import get_artifact_text, get_message_text
from a2a.types import CancelTaskRequest, GetTaskRequest, ListTasksRequest, SubscribeToTaskRequest, TaskState
from a2a.utils.errors import TaskNotFoundError
from a2a_caller import connect, result, saying
from mcp_caller import connect as connect_mcp

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("desk")]

# ProtoJSON has two spellings of each field.
SPELLINGS = {
    "camelCase": ("contextId", "taskId", "referenceTaskIds"),
    "snake_case": ("context_id", "task_id", "reference_task_ids"),
}
# A label for /v1/call, or another way in.
DOORS = ["route", "mcp", "application/json", "application/a2a+json", "application/a2a+json; charset=utf-8"]


@pytest.fixture(scope="module")
def desk(mesh):
    mesh.http(None).post("/v1/register", json={"name": "desk", "a2a_card": mesh.vendor()}).raise_for_status()


class Person:
    def __init__(self, mesh, token, door):
        self.mesh, self.token, self.door = mesh, token, door

    async def says(self, text, ids=None):
        """The agent's reply, or the error."""
        payload = {"message": {"parts": [{"text": text}], **(ids or {})}}
        call = {"target": "desk", "payload": payload}
        if self.door == "mcp":
            async with connect_mcp(self.mesh, "http", self.token) as client:
                answer = json.loads((await client.call_tool("call", call)).content[0].text)
        elif self.door == "route":
            answer = self.mesh.http(self.token).post("/v1/route", json=call).json()
        else:
            label = {"Content-Type": self.door}
            answer = self.mesh.http(self.token).post("/v1/call?target=desk", json=payload, headers=label).json()
        return answer.get("reply", answer)

    async def recalls(self, ids):
        return json.loads((await self.says("recall", ids))["text"])


@pytest.fixture(params=DOORS)
def people(mesh, request):
    return Person(mesh, mesh.ann, request.param), Person(mesh, mesh.bob, request.param)


@pytest.fixture(params=SPELLINGS)
def fields(request):
    return SPELLINGS[request.param]


def said(turns):
    return [turn["said"] for turn in turns]


async def recalled(client, **ids):
    return json.loads(get_message_text((await result(client, saying("recall", **ids))).status.message))


async def test_one_context_id_is_a_conversation_for_each_who_chooses_it(mesh, people, fields):
    (ann, bob), chosen = people, str(uuid.uuid4())
    ids = {fields[0]: chosen}
    asked = (await ann.says("book a surprise", ids))["task"]
    assert asked["contextId"] == chosen
    assert await bob.recalls(ids) == []
    assert await Person(mesh, None, bob.door).recalls(ids) == []

    await bob.says("book a bus", ids)
    assert (await ann.says("Oslo", {**ids, fields[1]: asked["id"]}))["text"] == "Ticket: Oslo"
    assert said(await ann.recalls(ids)) == ["book a surprise", "Oslo"]
    assert said(await bob.recalls(ids)) == ["book a bus"]


async def test_the_ids_of_a_conversation_work_only_for_its_caller(people, fields):
    (ann, bob), (context, task, references) = people, fields
    asked = (await ann.says("book a surprise"))["task"]
    (at_the_agent,) = await ann.recalls({context: asked["contextId"]})
    bobs = (await bob.says("book a bus"))["task"]

    for task_id, context_id in [(asked["id"], asked["contextId"]), (at_the_agent["task"], at_the_agent["context"])]:
        assert await bob.recalls({context: context_id}) == []
        for text, ids in [
            ("Rome", {task: task_id}),
            ("Rome", {task: task_id, context: context_id}),
            ("Rome", {"taskId": bobs["id"], "task_id": bobs["id"], task: task_id}),
            ("recall", {references: [task_id]}),
            ("recall", {references: [bobs["id"], task_id]}),
        ]:
            refusal = await bob.says(text, ids)
            assert (refusal.get("code"), refusal.get("attempts", 1)) == ("not_found", 1), (ids, refusal)

    assert said(await ann.recalls({references: [asked["id"]]})) == ["book a surprise"]
    done = await ann.says("Oslo", {task: asked["id"], context: asked["contextId"]})
    assert (done["state"], done["text"]) == ("TASK_STATE_COMPLETED", "Ticket: Oslo")
    assert (done["task"]["id"], done["task"]["contextId"]) == (asked["id"], asked["contextId"])
    assert said(await ann.recalls({context: asked["contextId"]})) == ["book a surprise", "Oslo"]


async def test_a_payload_cannot_pass_for_the_sidecars_own_order_to_cancel(mesh):
    ann = Person(mesh, mesh.ann, "route")
    asked = (await ann.says("book a surprise"))["task"]
    (at_the_agent,) = await ann.recalls({"contextId": asked["contextId"]})
    order, label = {"cancel": at_the_agent["task"]}, {"Content-Type": "application/a2a+json"}
    assert "surprise" not in mesh.http(mesh.bob).post("/v1/call?target=desk", json=order, headers=label).text
    assert (await ann.says("Oslo", {"taskId": asked["id"]}))["text"] == "Ticket: Oslo"


async def test_a2a_clients_who_choose_the_same_ids_each_have_their_own_task(mesh):
    ann, bob = [await connect(mesh, "desk", token, streaming=False) for token in (mesh.ann, mesh.bob)]
    anns = await result(ann, saying("book a surprise", message_id="first", context_id="trip"))
    bobs = await result(bob, saying("book a bus", message_id="first", context_id="trip"))
    assert anns.id != bobs.id
    assert anns.context_id == bobs.context_id == "trip"

    for client, own, wish, town in [(bob, bobs, "book a bus", "Rome"), (ann, anns, "book a surprise", "Oslo")]:
        assert [task.id for task in (await client.list_tasks(ListTasksRequest(context_id="trip"))).tasks] == [own.id]
        done = await result(client, saying(town, message_id="second", task_id=own.id, context_id="trip"))
        assert (done.id, get_artifact_text(done.artifacts[0], "")) == (own.id, f"Ticket: {town}")
        assert said(await recalled(client, context_id="trip")) == [wish, town]


async def test_an_a2a_clients_ids_work_for_nobody_else_at_either_door(mesh):
    ann, bob = [await connect(mesh, "desk", token, streaming=False) for token in (mesh.ann, mesh.bob)]
    subscriber, over_http = await connect(mesh, "desk", mesh.bob), Person(mesh, mesh.bob, "route")
    asked = await result(ann, saying("book a surprise"))
    (at_the_agent,) = await recalled(ann, context_id=asked.context_id)

    for task, context in [(asked.id, asked.context_id), (at_the_agent["task"], at_the_agent["context"])]:
        assert await recalled(bob, context_id=context) == []
        assert await recalled(bob, reference_task_ids=[task]) == []
        assert await over_http.recalls({"contextId": context}) == []
        assert (await over_http.says("Rome", {"taskId": task}))["code"] == "not_found"
        with pytest.raises(TaskNotFoundError):
            await result(bob, saying("Rome", task_id=task, context_id=context))
        with pytest.raises(TaskNotFoundError):
            await bob.get_task(GetTaskRequest(id=task))
        with pytest.raises(TaskNotFoundError):
            await bob.cancel_task(CancelTaskRequest(id=task))
        with pytest.raises(TaskNotFoundError):
            [event async for event in subscriber.subscribe(SubscribeToTaskRequest(id=task))]

    done = await result(ann, saying("Oslo", task_id=asked.id, context_id=asked.context_id))
    assert done.status.state == TaskState.TASK_STATE_COMPLETED
