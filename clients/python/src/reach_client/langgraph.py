"""A call to the mesh as a LangGraph node. Needs the `langgraph` extra."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import Runnable, RunnableLambda

from . import _observation
from ._client import AsyncClient, Client, run_async, run_blocking
from .errors import ReachError
from .types import CallOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["capability_node"]


def capability_node(
    capability: str,
    payload: Callable[[Any], object],
    *,
    reply_key: str = "reply",
    error_key: str = "error",
    client: Client | None = None,
    **options: Unpack[CallOptions],
) -> Runnable[Any, dict[str, Any]]:
    """A node that calls `capability` with `payload(state)`, in sync and async graphs.

    It sets one of `reply_key` and `error_key` and clears the other, so an edge can branch on the error.
    """

    async def step(state: Any, operations: AsyncClient) -> dict[str, Any]:
        try:
            reply = await operations.call_raw(capability, payload(state), **options)
        except ReachError as error:
            return {reply_key: None, error_key: _observation.of_error(error)}
        return {reply_key: reply.value(), error_key: None}

    def run(state: Any) -> dict[str, Any]:
        return run_blocking(functools.partial(step, state), client)

    async def arun(state: Any) -> dict[str, Any]:
        return await run_async(functools.partial(step, state), client)

    return RunnableLambda(run, arun, name=capability)
