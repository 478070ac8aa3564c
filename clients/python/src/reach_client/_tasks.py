"""Calls that are stored, and outlive their caller."""

from __future__ import annotations

import base64
import json
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, cast

from . import _json
from ._calls import EMPTY, Order, with_decoded_reply
from ._http import Lines
from ._session import SILENCE, Request, segment
from ._work import WorkSession, is_settled
from .errors import DeadlineError, ReachError
from .types import CallOptions, Output, Status, Task

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _path(task_id: str) -> str:
    return f"/v1/tasks/{segment(task_id)}"


def _task(record: dict[str, Any]) -> Task:
    return cast(Task, with_decoded_reply(record))


def _output(record: dict[str, Any]) -> Output:
    data = record["text"].encode() if "text" in record else base64.b64decode(record["base64"])
    return {"type": "output", "attempt": record["attempt"], "data": data}


class Tasks(WorkSession):
    async def submit(
        self,
        capability: str | None = None,
        payload: object = EMPTY,
        *,
        content_type: str | None = None,
        **options: Unpack[CallOptions],
    ) -> Task:
        """Stores a call and returns its task, without waiting for the agent."""
        request = Order(capability, payload, {**options, "mode": "async"}, content_type).as_body()
        request.silence = SILENCE
        return _task(await self._fetch(request))

    async def task(self, task_id: str) -> Task:
        """The task as it stands."""
        return _task(await self._fetch(Request("GET", _path(task_id))))

    async def tasks(self, status: Status | None = None, limit: int = 50) -> list[Task]:
        """This caller's tasks, unsettled ones first. It needs a token."""
        return await self._list("tasks", limit, status=status)

    async def wait(self, task_id: str, timeout: float | None = None) -> Task:
        """The task once it has settled, or as it stands after `timeout` seconds."""
        return _task(await self._wait_for(_path(task_id), timeout))

    async def result(self, task_id: str, timeout: float | None = None) -> Any:
        """Waits for the task, and returns its reply or raises its error."""
        task = await self.wait(task_id, timeout)
        if task["status"] == "succeeded":
            return task.get("reply")
        if is_settled(task):
            raise ReachError.from_body(task["error"])
        message = f"The task is still {task['status']}, and goes on."
        facts = {"task_id": task_id, "trace_id": task["trace_id"], "agent": task["agent"]}
        raise DeadlineError.because("deadline_exceeded", message, retryable=True, delivered="unknown", **facts)

    async def events(self, task_id: str) -> AsyncGenerator[Task | Output, None]:
        """Yields the task at each change, and its output from the start, until it settles."""
        last_id = None
        while True:
            request = Request("GET", f"{_path(task_id)}/events", headers={"Last-Event-ID": last_id})
            try:
                with await self._open(request) as exchange:
                    lines, fields = Lines(), {}
                    while piece := await exchange.response.read():
                        for line in lines.completed_by(piece):
                            name, _, value = line.decode().partition(": ")
                            fields[name] = value
                            if line or "data" not in fields:
                                continue
                            last_id, record = fields["id"], json.loads(fields.pop("data"))
                            if fields["event"] == "output":
                                yield _output(record)
                            elif fields["event"] == "state":
                                yield _task(record)
                                if is_settled(record):
                                    return
                    raise ConnectionResetError("the sidecar is stopping")
            except ReachError as error:
                await self._outlast(error)

    async def cancel(self, task_id: str) -> Task:
        """Cancels a queued or running task."""
        return _task(await self._fetch(Request("POST", f"{_path(task_id)}/cancel")))

    async def retry(self, task_id: str) -> Task:
        """Queues a failed or cancelled task again."""
        return _task(await self._fetch(Request("POST", f"{_path(task_id)}/retry", is_repeatable=False)))

    async def rate(self, task_id: str, rating: int) -> None:
        """Rates a settled task from 1 to 5, which steers later calls."""
        body = _json.encode({"task_id": task_id, "rating": rating})
        await self._fetch(Request("POST", "/v1/ratings", body=[body], is_repeatable=False))
