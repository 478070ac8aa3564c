"""The two ways to wait: by blocking the thread, or on an asyncio loop.

All logic is written once, as coroutines. On the blocking runtime they never suspend, so `finish` needs no loop.
"""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import time
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from typing import Protocol, TypeVar, cast

from ._http import RECEIVE_SIZE, Connection

T = TypeVar("T")

_CONNECT_TIMEOUT = 10


class Runtime(Protocol):
    def owner(self) -> Hashable:
        """A connection may be used only under the owner that opened it."""

    async def connect(self, host: str, port: int, tls: ssl.SSLContext | None) -> Connection: ...

    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], T]) -> T:
        """For work on files."""


def finish(steps: Awaitable[T]) -> T:
    try:
        next(steps.__await__())
    except StopIteration as done:
        return cast(T, done.value)
    raise RuntimeError("a blocking operation tried to suspend")


class _SocketConnection(Connection):
    def __init__(self, connected: socket.socket) -> None:
        super().__init__()
        self._socket = connected
        # The connections that `call` shares have nobody to close them.
        weakref.finalize(self, connected.close)

    def _timed(self) -> socket.socket:
        if self._socket.gettimeout() != self.timeout:
            self._socket.settimeout(self.timeout)
        return self._socket

    async def _receive(self) -> bytes:
        # A larger buffer would be mapped and unmapped by the allocator for every small answer.
        return self._timed().recv(64 * 1024)

    async def _send(self, data: bytes) -> None:
        self._timed().sendall(data)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()


class Blocking:
    def owner(self) -> Hashable:
        return os.getpid()

    async def connect(self, host: str, port: int, tls: ssl.SSLContext | None) -> Connection:
        connected = socket.create_connection((host, port), _CONNECT_TIMEOUT)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _SocketConnection(tls.wrap_socket(connected, server_hostname=host) if tls else connected)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()


class StreamConnection(Connection):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__()
        self._reader, self._writer = reader, writer
        self._socket = writer.get_extra_info("socket")
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._loop, self._pid = asyncio.get_running_loop(), os.getpid()
        self._has_timed_out = False

    async def close_with_loop(self) -> None:
        """`asyncio.run` ends the generators that are left, which is the only notice that a loop gives of its end."""

        async def guard() -> AsyncGenerator[None, None]:
            try:
                yield
            finally:
                self.close()

        self._guard = guard()
        await self._guard.asend(None)

    def _time_out(self) -> None:
        self._has_timed_out = True
        self.close()

    async def _timed(self, waiting: Awaitable[T]) -> T:
        if self.timeout is None:
            return await waiting
        # A timer costs far less than the task that `wait_for` would start.
        timer = self._loop.call_later(self.timeout, self._time_out)
        try:
            return await waiting
        finally:
            timer.cancel()
            if self._has_timed_out:
                raise socket.timeout

    async def _receive(self) -> bytes:
        return await self._timed(self._reader.read(RECEIVE_SIZE))

    async def _send(self, data: bytes) -> None:
        self._writer.write(data)
        if self._writer.transport.get_write_buffer_size() or self._writer.is_closing():
            await self._timed(self._writer.drain())

    def fileno(self) -> int:
        return -1 if self._writer.is_closing() else int(self._socket.fileno())

    def close(self) -> None:
        # A forked child shares the parent's selector, and would take the socket out of it.
        if self._pid != os.getpid() or self._loop.is_closed():
            return
        if self._socket.fileno() >= 0:
            self._writer.transport.abort()
        elif not self._writer.is_closing():
            # In older Pythons, a TLS transport counts as open even after its socket has gone.
            self._writer.close()


class Asyncio:
    def owner(self) -> Hashable:
        return os.getpid(), asyncio.get_running_loop()

    async def connect(self, host: str, port: int, tls: ssl.SSLContext | None) -> Connection:
        opening = asyncio.open_connection(host, port, ssl=tls, limit=RECEIVE_SIZE)
        try:
            connection = StreamConnection(*await asyncio.wait_for(opening, _CONNECT_TIMEOUT))
        except asyncio.TimeoutError:
            raise socket.timeout("timed out") from None
        await connection.close_with_loop()
        return connection

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)
