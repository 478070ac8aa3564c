"""Calling the mesh with the A2A SDK."""

import uuid

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_text_part
from a2a.types import Message, Role, SendMessageRequest


async def connect(mesh, agent, token=None, **config):
    http = mesh.http(token or mesh.ann, httpx.AsyncClient)
    return await create_client(f"{mesh.url}/a2a/{agent}", ClientConfig(httpx_client=http, **config))


def saying(part, skill=None, **fields):
    fields = {"message_id": str(uuid.uuid4()), "metadata": {"skill": skill} if skill else None, **fields}
    parts = [new_text_part(part) if isinstance(part, str) else part]
    return SendMessageRequest(message=Message(role=Role.ROLE_USER, parts=parts, **fields))


async def send(client, request):
    return [event async for event in client.send_message(request)]


async def result(client, request):
    (event,) = await send(client, request)
    return event.task
