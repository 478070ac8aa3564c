"""As much of HTTP/1.1 as a sidecar speaks, for the client and the agent alike."""

from __future__ import annotations

import select
from abc import ABC, abstractmethod
from collections.abc import Mapping

_LONGEST_HEAD = 64 * 1024
RECEIVE_SIZE = 256 * 1024
LAST_CHUNK = b"0\r\n\r\n"


class ProtocolError(Exception):
    """The other side does not speak HTTP."""


class Connection(ABC):
    """A socket with a read buffer. Silence for `timeout` seconds raises `socket.timeout`."""

    def __init__(self) -> None:
        self.timeout: float | None = None
        self._buffer = bytearray()

    @abstractmethod
    async def _receive(self) -> bytes: ...

    @abstractmethod
    async def _send(self, data: bytes) -> None: ...

    @abstractmethod
    def fileno(self) -> int:
        """Negative once it is closed."""

    @abstractmethod
    def close(self) -> None: ...

    def is_reusable(self) -> bool:
        """An idle connection has something to read only if the other side has closed it."""
        descriptor = self.fileno()
        if descriptor < 0 or self._buffer:
            return False
        if not hasattr(select, "poll"):
            return not select.select([descriptor], [], [], 0)[0]
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        return not poller.poll(0)

    async def send(self, *parts: bytes) -> None:
        """A small message leaves as one packet, and a large one is not copied."""
        for part in parts if sum(map(len, parts)) > RECEIVE_SIZE else [b"".join(parts)]:
            await self._send(part)

    async def read(self, most: int) -> bytes:
        """Nothing only when the other side has closed."""
        if not self._buffer:
            data = await self._receive()
            if len(data) <= most:
                return data
            self._buffer += data
        data = bytes(self._buffer[:most])
        del self._buffer[:most]
        return data

    async def read_until(self, end: bytes) -> str:
        while (length := self._buffer.find(end)) < 0:
            if len(self._buffer) > _LONGEST_HEAD:
                raise ProtocolError("the headers are too long")
            self._buffer += _expected(await self._receive())
        text = self._buffer[:length].decode("latin-1")
        del self._buffer[: length + len(end)]
        return text


def _expected(data: bytes) -> bytes:
    if not data:
        raise ConnectionResetError("the connection was closed")
    return data


def _number(text: str, base: int = 10) -> int:
    try:
        if (number := int(text, base)) >= 0:
            return number
    except ValueError:
        pass
    raise ProtocolError("a length or status is not a number")


def head(first_line: str, headers: Mapping[str, object]) -> bytes:
    lines = [first_line]
    for name, value in headers.items():
        if value is not None:
            line = f"{name}: {value}"
            if not (line.isascii() and line.isprintable()):
                raise ValueError(f"the {name} header must be printable ASCII")
            lines.append(line)
    return ("\r\n".join(lines) + "\r\n\r\n").encode()


def chunk(data: bytes) -> tuple[bytes, ...]:
    return b"%x\r\n" % len(data), data, b"\r\n"


class Message:
    """A request or response whose head has been read. Header names are in lower case."""

    def __init__(self, connection: Connection, text: str) -> None:
        first_line, *lines = text.split("\r\n")
        self.connection, self.words = connection, first_line.split(" ", 2)
        if len(self.words) < 2:
            raise ProtocolError("the first line is not HTTP")
        fields = (line.partition(":") for line in lines)
        self.headers = {name.lower(): value.strip() for name, _, value in fields}
        self.is_response = first_line.startswith("HTTP/")
        self.status = _number(self.words[1]) if self.is_response else 0
        self._is_chunked = self.headers.get("transfer-encoding") == "chunked"
        self._left = 0 if self._is_chunked else _number(self.headers.get("content-length", "0"))
        is_delimited = self._is_chunked or "content-length" in self.headers or self.status in (0, 204)
        # A proxy in front of the sidecar may mark the end of a body by closing.
        self._ends_with_close = not is_delimited

    @classmethod
    async def receive(cls, connection: Connection) -> Message:
        return cls(connection, await connection.read_until(b"\r\n\r\n"))

    def leaves_connection_ready(self) -> bool:
        is_unread = self._left or self._is_chunked or self._ends_with_close
        return not is_unread and self.words[0] == "HTTP/1.1" and self.headers.get("connection") != "close"

    async def read(self) -> bytes:
        """The next piece of the body as soon as it is there, or nothing at its end."""
        if self._ends_with_close:
            return await self.connection.read(RECEIVE_SIZE)
        if self._is_chunked and not self._left:
            await self._start_chunk()
        if not self._left:
            return b""
        data = _expected(await self.connection.read(self._left))
        self._left -= len(data)
        return data

    async def read_all(self) -> bytes:
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        return b"".join(pieces)

    async def _start_chunk(self) -> None:
        # An empty line is the end of the chunk before.
        line = await self.connection.read_until(b"\r\n") or await self.connection.read_until(b"\r\n")
        self._left = _number(line.partition(";")[0], 16)
        if not self._left:
            while await self.connection.read_until(b"\r\n"):
                pass
            self._is_chunked = False


class Lines:
    """Puts lines together again from the pieces of a body."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def completed_by(self, piece: bytes) -> list[bytes]:
        whole, newline, rest = piece.rpartition(b"\n")
        if not newline:
            self.rest += piece
            return []
        lines, self.rest = (bytes(self.rest) + whole).split(b"\n"), bytearray(rest)
        return lines
