"""The call being served, and how it follows the work into other threads."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ._settings import Settings


@dataclass(frozen=True)
class IncomingCall:
    """What the sidecar says about the call being served."""

    capability: str | None
    sender: str
    sender_verified: bool
    chain: tuple[str, ...]
    request_id: str
    idempotency_key: str
    attempt: int
    task_id: str | None
    content_type: str | None
    context: str

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> IncomingCall:
        return cls(
            capability=headers.get("reach-capability"),
            sender=headers["reach-sender"],
            sender_verified=headers["reach-sender-verified"] == "true",
            chain=tuple(name.strip() for name in headers["reach-chain"].split(",")),
            request_id=headers["reach-request-id"],
            idempotency_key=headers["idempotency-key"],
            attempt=int(headers["reach-attempt"]),
            task_id=headers.get("reach-task-id"),
            content_type=headers.get("content-type"),
            context=headers["reach-context"],
        )


@dataclass
class _Serving:
    call: IncomingCall
    settings: Settings
    pid: int
    is_over: bool = False


_SERVING: ContextVar[_Serving | None] = ContextVar("reach_serving", default=None)


def _in_progress() -> _Serving | None:
    # A thread, task or forked process that outlives its call may go on to work for other callers.
    found = _SERVING.get()
    return found if found and not found.is_over and found.pid == os.getpid() else None


def current_call() -> IncomingCall | None:
    """The call that this code is serving, if any."""
    found = _in_progress()
    return found.call if found else None


def default_settings() -> Settings:
    """Those of the agent that is serving a call here, else the environment's."""
    found = _in_progress()
    return found.settings if found else Settings.from_environment()


@contextlib.contextmanager
def serving(call: IncomingCall, settings: Settings) -> Iterator[None]:
    """For the rest of the running asyncio task."""
    entry = _Serving(call, settings, os.getpid())
    _SERVING.set(entry)
    try:
        yield
    finally:
        entry.is_over = True


def _run_for(entry: _Serving | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _SERVING.set(entry)
    try:
        return work(*args, **kwargs)
    finally:
        _SERVING.reset(token)


@functools.cache
def follow_into_threads() -> None:
    """Threads and executors inherit no context variables, and offer no hook, so their two entrances are wrapped."""
    start = threading.Thread.start
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_within_call(self: threading.Thread) -> None:
        if entry := _in_progress():
            vars(self)["run"] = functools.partial(_run_for, entry, self.run)
        start(self)

    @functools.wraps(submit)
    def submit_within_call(self: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        entry = _in_progress()
        if entry is None:
            return submit(self, work, *args, **kwargs)
        # The call goes with this piece of work, not with a worker that is started for it and then shared.
        future: Future[Any] = _run_for(None, submit, self, _run_for, entry, work, *args, **kwargs)
        return future

    threading.Thread.start = start_within_call  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_within_call  # type: ignore[method-assign,assignment]
