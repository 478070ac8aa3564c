"""From a request to the function that answers it, and from a failure to what its caller hears."""

from __future__ import annotations

import functools
import inspect
import json
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

from ._answer import Answer, CallerLeftError, for_caller
from ._calls import with_decoded_reply
from ._capability import Capability
from ._context import IncomingCall, serving
from ._http import Message
from ._settings import Settings
from .errors import CapabilityError

_log = logging.getLogger("reach_client")

_MOST_BROKEN_STREAMS = 1024


@dataclass
class Dispatcher:
    capabilities: Mapping[str, Capability]
    on_result: Callable[[Any], Any] | None
    settings: Settings
    threads: Executor
    # A stream that has begun can fail only by breaking off, which a sidecar takes for a crash, and runs again.
    # That next run, known by its task and number, gets the error at once.
    _broken_streams: dict[tuple[str | None, int], CapabilityError] = field(default_factory=dict)

    async def respond(self, request: Message, body: bytes) -> None:
        try:
            await self._respond(request, body)
        except CallerLeftError:
            request.connection.close()
        except BaseException:
            request.connection.close()
            raise

    async def _respond(self, request: Message, body: bytes) -> None:
        answer = Answer(request.connection)
        try:
            call = IncomingCall.from_headers(request.headers)
        except (KeyError, ValueError):
            return await answer.refuse(CapabilityError("The Reach-* headers are missing."))
        if error := self._broken_streams.pop((call.task_id, call.attempt), None):
            return await answer.refuse(error)
        try:
            with serving(call, self.settings):
                if request.headers.get("reach-kind") == "result":
                    await self._take_result(answer, body)
                else:
                    capability = self._capability(call.capability)
                    work = functools.partial(capability.function, **capability.arguments_in(body))
                    await answer.produce(work, _is_async(work), capability.content_type, self.threads)
        except CallerLeftError:
            raise
        except (Exception, SystemExit) as failure:
            if not isinstance(failure, CapabilityError):
                _log.exception("%s failed in the call %s", call.capability or "The agent", call.request_id)
            if not answer.has_begun:
                return await answer.refuse(for_caller(failure))
            self._note_broken_stream(call, for_caller(failure))
            request.connection.close()

    async def _take_result(self, answer: Answer, body: bytes) -> None:
        if self.on_result is None:
            raise CapabilityError("This agent takes no callbacks: it has no on_result.", 404)
        work = functools.partial(self.on_result, with_decoded_reply(json.loads(body)))
        await answer.produce(work, _is_async(work), None, self.threads)

    def _capability(self, name: str | None) -> Capability:
        if name is None or name not in self.capabilities:
            raise CapabilityError(f"This agent has no function for {name or 'a call without a capability'}.", 404)
        return self.capabilities[name]

    def _note_broken_stream(self, call: IncomingCall, error: CapabilityError) -> None:
        if call.task_id:
            # A copy, which keeps no frames alive.
            copy = CapabilityError(str(error), error.status, error.retry_after)
            self._broken_streams[call.task_id, call.attempt + 1] = copy
        if len(self._broken_streams) > _MOST_BROKEN_STREAMS:
            del self._broken_streams[next(iter(self._broken_streams))]


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
