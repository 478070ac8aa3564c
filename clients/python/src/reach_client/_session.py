"""Requests to one sidecar: sending them, reading errors, and repeating them across a restart."""

from __future__ import annotations

import functools
import json
import math
import os
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from . import _http, _json
from ._context import current_call, default_settings
from ._pool import Pool
from ._runtime import Asyncio, Runtime
from ._settings import Settings
from .errors import DeadlineError, InternalError, ReachError, UnreachableError

T = TypeVar("T")

# The sidecar keeps deadlines itself, so the client's own limits only catch one that is frozen.
SILENCE = 60
MARGIN = 5
_PAUSE = 0.1


@dataclass
class Request:
    method: str
    path: str
    query: Mapping[str, object] = field(default_factory=dict)
    body: Sequence[bytes] = ()
    file: IO[bytes] | None = None
    headers: Mapping[str, object] = field(default_factory=dict)
    silence: float | None = SILENCE
    # Whether it is harmless if it arrives twice.
    is_repeatable: bool = True


def segment(name: str) -> str:
    return quote(name, safe="")


def keyed(options: Mapping[str, object]) -> dict[str, Any]:
    """The fields to send: with a new key unless one is given or declined, and without those that are None."""
    fields = {"request_id": os.urandom(16).hex(), **options}
    return {name: value for name, value in fields.items() if value is not None}


def _query_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return ",".join(value) if isinstance(value, (list, tuple)) else value


class Exchange:
    """One request's use of a connection. Leaving it turns socket errors into the client's own."""

    response: _http.Message

    def __init__(self, request: Request, connection: _http.Connection, pool: Pool) -> None:
        self._request, self._connection, self._pool = request, connection, pool
        self.headers: dict[str, str] = {}

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self.response.leaves_connection_ready():
            return self._pool.put(self._connection)
        self._connection.close()
        facts = {"delivered": "unknown", "retryable": self._request.is_repeatable, **self._receipt()}
        if isinstance(error, socket.timeout):
            raise DeadlineError.because("deadline_exceeded", "The sidecar fell silent.", **facts) from None
        if isinstance(error, (ConnectionError, ssl.SSLError)):
            message = f"The connection to the sidecar broke before the answer was complete: {error}."
            raise InternalError.because("connection_lost", message, **facts) from None
        if isinstance(error, _http.ProtocolError):
            raise InternalError.because("bad_answer", f"The answer is not a sidecar's: {error}.", **facts) from None

    def _receipt(self) -> dict[str, str]:
        names = {"agent": "reach-agent", "trace_id": "reach-trace-id", "task_id": "reach-task-id"}
        return {name: self.headers[header] for name, header in names.items() if header in self.headers}

    async def perform(self, head: bytes, runtime: Runtime) -> None:
        """Sends the request and reads the head of the answer. Any answer but a success raises."""
        self._connection.timeout = self._request.silence
        await self._connection.send(head, *self._request.body)
        if file := self._request.file:
            file.seek(0)
            while piece := await runtime.offload(functools.partial(file.read, 4 * _http.RECEIVE_SIZE)):
                await self._connection.send(piece)
        self.response = await _http.Message.receive(self._connection)
        self.headers = self.response.headers
        if not 200 <= self.response.status < 300:
            raise await self._refusal()

    async def json(self) -> Any:
        body = await self.response.read_all()
        try:
            return None if self.response.status == 204 else json.loads(body)
        except ValueError as error:
            raise _http.ProtocolError(f"its JSON cannot be read ({error})") from None

    async def _refusal(self) -> Exception:
        status = self.response.status
        if "reach-error" not in self.headers:
            return _http.ProtocolError(f"it has the status {status}")
        if "reach-agent" not in self.headers:
            return ReachError.from_body(await self.json())
        # `/v1/call` passes an agent's own error on as it is.
        retry_after = self.headers.get("retry-after", "")
        return InternalError.because(
            "agent_error",
            f'Agent "{self.headers["reach-agent"]}" answered with HTTP {status}.',
            delivered="yes",
            agent_status=status,
            agent_reply=_json.interpret(await self.response.read_all(), self.headers.get("content-type", "")),
            retry_after=int(retry_after) if retry_after.isdecimal() else None,
            replayed="reach-replayed" in self.headers,
            **self._receipt(),
        )


class Session:
    """The settings and connections that all operations share."""

    _runtime: Runtime = Asyncio()

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        token_file: str | os.PathLike[str] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        context: str | None = None,
        restart_grace: float = 15,
    ) -> None:
        defaults = default_settings()
        if token is None and token_file is None:
            token, token_file = defaults.token, defaults.token_file
        self._settings = Settings(
            url=url or defaults.url,
            token=token,
            token_file=os.fspath(token_file) if token_file else None,
            context=context or defaults.context,
            ca_file=os.fspath(ca_file) if ca_file else defaults.ca_file,
        )
        self._own_context, self._restart_grace = context, restart_grace
        address = urlsplit(self._settings.url)
        if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc:
            raise ValueError("the sidecar's URL must look like http://127.0.0.1:9501")
        self._tls = self._settings.tls() if address.scheme == "https" else None
        self._host, self._port = address.hostname, address.port or (443 if self._tls else 80)
        self._authority, self._prefix = address.netloc, address.path.rstrip("/")
        self._pool = Pool(self._runtime.owner)
        self._has_connected = False

    def _head(self, request: Request) -> bytes:
        query = {name: _query_text(value) for name, value in request.query.items() if value is not None}
        target = self._prefix + request.path + (f"?{urlencode(query)}" if query else "")
        token, serving = self._settings.current_token(), current_call()
        headers = {
            "Host": self._authority,
            "Authorization": f"Bearer {token}" if token else None,
            "Reach-Context": self._own_context or (serving.context if serving else self._settings.context),
            "Content-Length": request.file.seek(0, os.SEEK_END) if request.file else sum(map(len, request.body)),
            **request.headers,
        }
        return _http.head(f"{request.method} {target} HTTP/1.1", headers)

    async def _connect(self) -> _http.Connection:
        try:
            connection = await self._runtime.connect(self._host, self._port, self._tls)
        except ssl.SSLCertVerificationError as error:
            message = (
                f"The certificate of {self._settings.url} is not trusted: {error.verify_message.rstrip('.')}. "
                "It must name that host, and REACH_CA_FILE or ca_file must name it or its CA, unless the system has it."
            )
            raise UnreachableError.because("certificate_untrusted", message) from None
        except OSError as error:
            message = (
                f"No sidecar answers at {self._settings.url} ({error}). "
                "Start one with `reach up`, or point REACH_URL at one."
            )
            raise UnreachableError.because("sidecar_unreachable", message, retryable=True) from None
        self._has_connected = True
        return connection

    async def _open(self, request: Request) -> Exchange:
        """A successful answer whose body is still to be read, inside a `with`."""
        head = self._head(request)
        exchange = Exchange(request, self._pool.take() or await self._connect(), self._pool)
        try:
            await exchange.perform(head, self._runtime)
        except BaseException:
            with exchange:
                raise
        return exchange

    async def _fetch_once(self, request: Request) -> Any:
        with await self._open(request) as exchange:
            return await exchange.json()

    async def _fetch(self, request: Request) -> Any:
        return await self._persist(lambda: self._fetch_once(request))

    async def _persist(self, attempt: Callable[[], Awaitable[T]], deadline: float = math.inf) -> T:
        """Repeats `attempt` while the sidecar restarts, as far as that is safe."""
        first_loss: ReachError | None = None
        give_up = math.inf
        while True:
            started = time.monotonic()
            try:
                return await attempt()
            except ReachError as error:
                now = time.monotonic()
                # After an attempt that held for long, this is a new outage.
                if give_up == math.inf or (error.code == "connection_lost" and now - started > self._restart_grace):
                    give_up = now + self._restart_grace
                if not self._is_outage(error):
                    raise
                if error.delivered != "no":
                    first_loss = first_loss or error
                if now + _PAUSE >= min(give_up, deadline):
                    # A later refusal must not hide that the request may have arrived.
                    raise first_loss or error from None
            await self._runtime.sleep(_PAUSE)

    async def _outlast(self, error: ReachError, deadline: float = math.inf) -> None:
        """For following work that outlives any sidecar: pauses during an outage, and otherwise raises."""
        if not self._is_outage(error) or time.monotonic() + _PAUSE >= deadline:
            raise error
        await self._runtime.sleep(_PAUSE)

    def _is_outage(self, error: ReachError) -> bool:
        """A sidecar that was never there is reported at once."""
        is_lost = error.code in ("sidecar_unreachable", "connection_lost", "broker_unavailable")
        return is_lost and error.retryable and self._has_connected
