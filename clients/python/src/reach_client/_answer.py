"""Running a function for one call, and writing what comes of it as the HTTP response."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from . import _http, _json
from .errors import CapabilityError, ReachError


class CallerLeftError(Exception):
    """Told apart from a `ConnectionError` in the function's own work."""


def for_caller(error: BaseException) -> CapabilityError:
    """What the caller may know. An exception's own text can hold anything."""
    if isinstance(error, CapabilityError):
        return error
    if isinstance(error, ReachError):
        return CapabilityError(f"A call that the agent made failed with {error.code}: {error.message}", 502)
    return CapabilityError(f"The agent failed with {type(error).__name__}. Its log has the details.", 500)


class Answer:
    def __init__(self, connection: _http.Connection) -> None:
        self._connection = connection
        self._is_abandoned = False
        self.has_begun = False

    async def refuse(self, error: CapabilityError) -> None:
        await self._whole(error.status, _json.JSON, _json.encode({"error": str(error)}), error.retry_after)

    async def produce(
        self, work: Callable[[], Any], is_async: bool, content_type: str | None, threads: concurrent.futures.Executor
    ) -> None:
        result = work() if is_async else await _in_thread(threads, work)
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, (Iterator, AsyncIterator)):
            if _is_verbatim(result, content_type):
                return await self._whole(200, content_type or _json.BYTES, _as_bytes(result))
            return await self._whole(200, content_type or _json.JSON, _json.encode(result))

        try:
            if isinstance(result, Iterator):
                await _in_thread(
                    threads, functools.partial(self._drain, result, content_type, asyncio.get_running_loop())
                )
            else:
                await self._drain_async(result, content_type)
        finally:
            self._is_abandoned = True
        if self.has_begun:
            await self._send(_http.LAST_CHUNK)
        else:
            await self._whole(200, content_type or _json.NDJSON, b"")

    def _drain(self, items: Iterator[Any], content_type: str | None, loop: asyncio.AbstractEventLoop) -> None:
        """All in one thread, since a generator may hold things that belong to a thread."""
        try:
            for item in items:
                if self._is_abandoned:
                    return
                asyncio.run_coroutine_threadsafe(self._item(item, content_type), loop).result()
        finally:
            if inspect.isgenerator(items):
                items.close()

    async def _drain_async(self, items: AsyncIterator[Any], content_type: str | None) -> None:
        try:
            async for item in items:
                await self._item(item, content_type)
                # A generator that never waits would keep out all other calls, and the news of a hang-up.
                await asyncio.sleep(0)
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()

    async def _item(self, item: object, content_type: str | None) -> None:
        """The head waits for the first item, so that a generator can still refuse the call."""
        is_verbatim = _is_verbatim(item, content_type)
        data = _as_bytes(item) if is_verbatim else _json.encode(item) + b"\n"
        parts = _http.chunk(data) if data else ()
        if not self.has_begun:
            label = content_type or (_json.BYTES if is_verbatim else _json.NDJSON)
            parts = (_head(200, {"Content-Type": label, "Transfer-Encoding": "chunked"}), *parts)
        await self._send(*parts)

    async def _whole(self, status: int, content_type: str, body: bytes, retry_after: int | None = None) -> None:
        headers = {"Content-Type": content_type, "Content-Length": len(body), "Retry-After": retry_after}
        await self._send(_head(status, headers), body)

    async def _send(self, *parts: bytes) -> None:
        self.has_begun = True
        try:
            await self._connection.send(*parts)
        except OSError:
            raise CallerLeftError from None


def _head(status: int, headers: Mapping[str, object]) -> bytes:
    return _http.head(f"HTTP/1.1 {status} ", headers)


def _is_verbatim(value: object, content_type: str | None) -> bool:
    return isinstance(value, (bytes, bytearray, memoryview)) or (isinstance(value, str) and content_type is not None)


def _as_bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


async def _in_thread(threads: concurrent.futures.Executor, work: Callable[[], Any]) -> Any:
    def run() -> Any:
        try:
            return work()
        except StopIteration as error:
            # A future cannot carry this one, and would never finish.
            raise RuntimeError("the function raised StopIteration") from error

    return await asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, run)
