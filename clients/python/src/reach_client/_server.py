"""An agent's HTTP server, on loopback."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from ._answer import Answer, CallerLeftError
from ._http import RECEIVE_SIZE, Message, ProtocolError
from ._runtime import StreamConnection
from .errors import CapabilityError

# A call that the sidecar sent just before it heard of the leaving may still be on its way.
_LINGER = 0.2
_STRANGER_SILENCE = 30


class Server:
    def __init__(self, secret: str, respond: Callable[[Message, bytes], Coroutine[Any, Any, None]]) -> None:
        self._secret, self._respond = secret.encode(), respond
        self._connections: dict[StreamConnection, asyncio.Task[Any]] = {}
        self._calls: set[asyncio.Future[None]] = set()

    async def listen(self, port: int) -> int:
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", port, limit=RECEIVE_SIZE, backlog=1024)
        return int(self._listener.sockets[0].getsockname()[1])

    async def finish_calls(self) -> None:
        self._listener.close()
        await asyncio.sleep(_LINGER)
        while self._calls:
            await asyncio.wait(self._calls)

    async def close(self) -> None:
        self._listener.close()
        for connection in self._connections:
            connection.close()
        await asyncio.gather(*self._connections.values(), *self._calls, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # So that a reply counts as sent only once the kernel has all of it, and a close loses nothing.
        writer.transport.set_write_buffer_limits(0)
        connection = StreamConnection(reader, writer)
        self._connections[connection] = asyncio.create_task(self._converse(connection))

    async def _converse(self, connection: StreamConnection) -> None:
        """Goes on reading while a call runs, since a hang-up is how the sidecar cancels one."""
        call: asyncio.Task[None] | None = None
        try:
            with contextlib.suppress(OSError, ProtocolError, CallerLeftError):
                connection.timeout = _STRANGER_SILENCE
                request = await Message.receive(connection)
                # Anyone else who reached the port could forge the `Reach-*` headers.
                while hmac.compare_digest(request.headers.get("reach-secret", "").encode(), self._secret):
                    connection.timeout = None
                    with self._receiving():
                        body = await request.read_all()
                    call = asyncio.create_task(self._respond(request, body))
                    self._calls.add(call)
                    call.add_done_callback(self._calls.discard)
                    request = await Message.receive(connection)
                await Answer(connection).refuse(CapabilityError("Call this agent through its sidecar.", 403))
        finally:
            if call:
                call.cancel()
            connection.close()
            del self._connections[connection]

    @contextlib.contextmanager
    def _receiving(self) -> Iterator[None]:
        """A call whose payload is still arriving is in progress too."""
        arrived: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._calls.add(arrived)
        try:
            yield
        finally:
            self._calls.discard(arrived)
            arrived.cancel()
