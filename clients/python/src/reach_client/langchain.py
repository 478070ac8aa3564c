"""The mesh's capabilities as LangChain tools. Needs the `langchain` extra.

A failed call does not raise: the model gets a tool message with the error and what to do about it. A tool message's
`artifact` is the `RawReply`, so bytes such as an image reach your program without passing through the model.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from langchain_core.tools import BaseTool, ToolException

from . import _observation
from ._client import AsyncClient, Client, run_async, run_blocking
from .errors import ReachError, UnreachableError
from .types import CallOptions, Search

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["capability_tools", "mesh_tools"]

_MOST_FOUND = 10

_Result = tuple[str, Any]


class _MeshTool(BaseTool):
    action: Callable[[AsyncClient, dict[str, Any]], Awaitable[_Result]]
    client: Client | None

    def _run(self, /, **arguments: Any) -> _Result:
        return run_blocking(functools.partial(self._act, arguments), self.client)

    async def _arun(self, /, **arguments: Any) -> _Result:
        return await run_async(functools.partial(self._act, arguments), self.client)

    async def _act(self, arguments: dict[str, Any], client: AsyncClient) -> _Result:
        try:
            return await self.action(client, arguments)
        except ReachError as error:
            raise ToolException(_observation.as_text(_observation.of_error(error))) from error


def _tool(
    name: str,
    description: str,
    schema: dict[str, Any],
    action: Callable[[AsyncClient, dict[str, Any]], Awaitable[_Result]],
    client: Client | None,
) -> BaseTool:
    return _MeshTool(
        name=name,
        description=description,
        args_schema=schema,
        action=action,
        client=client,
        response_format="content_and_artifact",
        handle_tool_error=True,
    )


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _text(arguments: dict[str, Any], name: str) -> str:
    value = arguments.get(name)
    if not isinstance(value, str):
        raise ToolException(f"Call again with {name} as a string.")
    return value


def _is_among(agent_id: str, providers: Sequence[str]) -> bool:
    return any(agent_id.startswith(each[:-1]) if each.endswith("*") else agent_id == each for each in providers)


async def _offers(
    client: AsyncClient, capability: str | None, search: Search, options: CallOptions
) -> list[dict[str, Any]]:
    """For each capability that is found, the entry in the manifest of the best provider that `options` allow."""
    offers: dict[str, dict[str, Any]] = {}
    for provider in await client.discover(capability, **search):
        name = provider["capability"]
        if name in offers or not _is_among(provider["agent_id"], options.get("providers") or ["*"]):
            continue
        try:
            manifest = (await client.agent(provider["agent_id"]))["manifest"]
        except UnreachableError as error:
            if error.code not in ("agent_not_found", "agent_expired"):
                raise
            continue
        offers.update((name, entry) for entry in manifest["capabilities"] if entry["name"] == name)
    return list(offers.values())


async def _call(client: AsyncClient, capability: str, payload: object, options: CallOptions) -> _Result:
    reply = await client.call_raw(capability, payload, **options)
    return _observation.of_reply(reply), reply


def _tool_name(capability: str) -> str:
    """Model APIs take 64 characters and no dots. The digest keeps `a.b` apart from `a_b`."""
    if re.fullmatch(r"[\w-]{1,64}", capability):
        return capability
    return f"{capability.replace('.', '_')[:55]}_{hashlib.sha256(capability.encode()).hexdigest()[:8]}"


def _tool_for(offer: dict[str, Any], client: Client | None, options: CallOptions) -> BaseTool:
    name, schema = offer["name"], offer.get("input_schema")
    # A tool's arguments are an object with named fields, so any other payload goes in one field.
    has_fields = isinstance(schema, dict) and schema.get("type") == "object" and "properties" in schema

    async def action(client: AsyncClient, arguments: dict[str, Any]) -> _Result:
        return await _call(client, name, arguments if has_fields else arguments.get("payload", {}), options)

    arguments = offer["input_schema"] if has_fields else _object(payload=schema or {"description": "Any JSON."})
    return _tool(_tool_name(name), offer.get("description") or name, arguments, action, client)


def capability_tools(
    capability: str | None = None,
    *,
    client: Client | None = None,
    options: CallOptions | None = None,
    **search: Unpack[Search],
) -> list[BaseTool]:
    """One tool for each capability that `discover` finds now. `options` go with every call."""
    offers = run_blocking(lambda operations: _offers(operations, capability, search, options or {}), client)
    return [_tool_for(offer, client, options or {}) for offer in offers]


def mesh_tools(*, client: Client | None = None, options: CallOptions | None = None) -> list[BaseTool]:
    """Two tools with which a model searches the mesh and calls what it finds, even agents that join later."""

    async def find(client: AsyncClient, arguments: dict[str, Any]) -> _Result:
        search: Search = {"q": _text(arguments, "query"), "limit": _MOST_FOUND}
        offers = await _offers(client, None, search, options or {})
        shown = ("name", "description", "input_schema", "input", "cost_hint")
        found = [{field: offer[field] for field in shown if field in offer} for offer in offers]
        return _observation.as_text(found or "Nothing matches. Try other words."), offers

    async def call(client: AsyncClient, arguments: dict[str, Any]) -> _Result:
        return await _call(client, _text(arguments, "capability"), arguments.get("payload", {}), options or {})

    query = _object(query={"type": "string", "description": "A few words on what you need done."})
    order = _object(
        capability={"type": "string", "description": "A name from find_capabilities."},
        payload={"description": "JSON that meets the capability's input_schema."},
    )
    return [
        _tool(
            "find_capabilities", "Finds what other agents can do, and the input that each takes.", query, find, client
        ),
        _tool("call_capability", "Has another agent do something, and returns its reply.", order, call, client),
    ]
