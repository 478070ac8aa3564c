"""Finding and calling agents."""

from __future__ import annotations

import json
import math
import time
from collections.abc import AsyncGenerator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, cast

from . import _json
from ._http import Lines
from ._session import MARGIN, Request, Session, keyed, segment
from .errors import DeadlineError, ReachError
from .types import CallOptions, Provider, RawReply, Reply, Search

if TYPE_CHECKING:
    from typing_extensions import Unpack

EMPTY: Mapping[str, Any] = MappingProxyType({})


def with_decoded_reply(record: dict[str, Any]) -> Any:
    if "reply" in record:
        record["reply"] = _json.reply_in(record, "reply")
        record.pop("reply_encoding", None)
    return record


class Order:
    """A call, encoded once so that every repeat has the same key and bytes."""

    def __init__(
        self, capability: str | None, payload: object, options: Mapping[str, object], content_type: str | None = None
    ) -> None:
        self._fields = keyed({"capability": capability, **options})
        if isinstance(payload, (bytes, bytearray)):
            self._payload, self._content_type = bytes(payload), content_type or _json.BYTES
        else:
            self._payload, self._content_type = _json.encode(payload), content_type or _json.JSON
        timeout = self._fields.get("timeout", math.inf)
        if not isinstance(timeout, (int, float)) or not timeout > 0:
            raise ValueError("timeout must be a number of seconds above 0")
        self.deadline = time.monotonic() + timeout

    def _request(self, path: str) -> tuple[Request, dict[str, Any]]:
        request = Request("POST", path, silence=None, is_repeatable="request_id" in self._fields)
        if self.deadline == math.inf:
            return request, {name: value for name, value in self._fields.items() if name != "timeout"}
        left = max(round(self.deadline - time.monotonic(), 3), 0.001)
        request.silence = left + MARGIN
        return request, {**self._fields, "timeout": left}

    def in_envelope(self) -> Request:
        if self._content_type != _json.JSON:
            raise TypeError("bytes are not JSON: send them with call_raw")
        request, fields = self._request("/v1/route")
        request.body = (_json.encode(fields)[:-1], b',"payload":' if fields else b'"payload":', self._payload, b"}")
        return request

    def as_body(self) -> Request:
        request, fields = self._request("/v1/call")
        request.query, request.body, request.headers = fields, (self._payload,), {"Content-Type": self._content_type}
        return request

    def explain(self, error: ReachError) -> ReachError:
        """A sidecar can end a body that is out of time only by hanging up."""
        if error.code == "connection_lost" and time.monotonic() + 0.01 >= self.deadline:
            facts = {"type": DeadlineError.type, "code": "deadline_exceeded", "message": "The timeout has passed."}
            return DeadlineError({**error.facts, **facts})
        return error


class Calls(Session):
    async def discover(self, capability: str | None = None, **search: Unpack[Search]) -> list[Provider]:
        """The live providers that this caller may call, best first."""
        found = await self._fetch(Request("GET", "/v1/discover", {"capability": capability, **search}))
        return cast("list[Provider]", found["agents"])

    async def agent(self, agent_id: str) -> dict[str, Any]:
        """An agent's state, manifest and instances."""
        return cast("dict[str, Any]", await self._fetch(Request("GET", f"/v1/agents/{segment(agent_id)}")))

    async def call(self, capability: str | None = None, payload: object = EMPTY, **options: Unpack[CallOptions]) -> Any:
        """Calls any provider of `capability`, or the agent `target`, and returns its reply."""
        return (await self.route(capability, payload, **options))["reply"]

    async def route(
        self, capability: str | None = None, payload: object = EMPTY, **options: Unpack[CallOptions]
    ) -> Reply:
        """Like `call`, but also says who replied, and in which task and trace."""
        order = Order(capability, payload, options)
        envelope = await self._persist(lambda: self._fetch_once(order.in_envelope()), order.deadline)
        return cast(Reply, with_decoded_reply(envelope))

    async def call_raw(
        self,
        capability: str | None = None,
        payload: object = EMPTY,
        *,
        content_type: str | None = None,
        **options: Unpack[CallOptions],
    ) -> RawReply:
        """Sends bytes as they are, or anything else as JSON, and returns the agent's body as it is."""
        order = Order(capability, payload, options, content_type)

        async def attempt() -> RawReply:
            with await self._open(order.as_body()) as exchange:
                headers = exchange.headers
                return RawReply(
                    await exchange.response.read_all(),
                    headers.get("content-type", ""),
                    headers.get("reach-agent", ""),
                    headers.get("reach-trace-id", ""),
                    headers.get("reach-task-id"),
                )

        try:
            return await self._persist(attempt, order.deadline)
        except ReachError as error:
            raise order.explain(error) from None

    async def stream(
        self,
        capability: str | None = None,
        payload: object = EMPTY,
        *,
        content_type: str | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Any, None]:
        """Yields the reply as the agent writes it: each value of NDJSON, JSON as one value, and else bytes."""
        order = Order(capability, payload, options, content_type)
        try:
            with await self._persist(lambda: self._open(order.as_body()), order.deadline) as exchange:
                kind, lines = _json.media_type(exchange.headers.get("content-type", "")), Lines()
                if kind == _json.JSON:
                    yield _json.interpret(await exchange.response.read_all(), kind)
                while piece := await exchange.response.read():
                    if kind != _json.NDJSON:
                        yield piece
                        continue
                    for line in filter(bytes.strip, lines.completed_by(piece)):
                        yield json.loads(line)
                if lines.rest.strip():
                    yield json.loads(lines.rest)
        except ReachError as error:
            raise order.explain(error) from None

    async def trace(self, trace_id: str, *, sender: str | None = None) -> dict[str, Any]:
        """The calls and jobs of one tree. If several senders chose its id, an operator picks one with `sender`."""
        request = Request("GET", f"/v1/traces/{segment(trace_id)}", {"sender": sender})
        return cast("dict[str, Any]", await self._fetch(request))

    async def cancel_trace(self, trace_id: str, *, sender: str | None = None) -> dict[str, Any]:
        """Stops every call and job of one tree. `sender` is as for `trace`."""
        request = Request("POST", f"/v1/traces/{segment(trace_id)}/cancel", {"sender": sender})
        return cast("dict[str, Any]", await self._fetch(request))
