"""An agent made of functions."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ._capability import Capability
from ._context import follow_into_threads
from ._dispatch import Dispatcher
from ._lease import Lease
from ._server import Server
from .types import AgentFields, CapabilityFields

if TYPE_CHECKING:
    from typing_extensions import Unpack

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT_CONCURRENCY = 256
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Agent:
    """Serves its capabilities through a sidecar. `fields` are those of a manifest.

    The id defaults to REACH_AGENT_ID, and the sidecar, token and CA file to those that a `Client` would use.
    """

    def __init__(
        self,
        agent_id: str | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        **fields: Unpack[AgentFields],
    ) -> None:
        self.id = agent_id or os.environ.get("REACH_AGENT_ID", "")
        if not self.id:
            raise ValueError("give the agent an id, or set REACH_AGENT_ID")
        self._fields = fields
        self._lease = Lease(url, token, token_file=token_file, ca_file=ca_file)
        self._capabilities: dict[str, Capability] = {}
        self._on_result: Callable[[Any], Any] | None = None

    @overload
    def capability(
        self, function: F, /, *, content_type: str | None = None, **fields: Unpack[CapabilityFields]
    ) -> F: ...

    @overload
    def capability(
        self, /, *, content_type: str | None = None, **fields: Unpack[CapabilityFields]
    ) -> Callable[[F], F]: ...

    def capability(
        self, function: F | None = None, /, *, content_type: str | None = None, **fields: Unpack[CapabilityFields]
    ) -> F | Callable[[F], F]:
        """Offers a function, with its name, docstring and type hints, unless `fields` replace them.

        With a `content_type`, the bytes or text that it returns or yields are sent as they are, under that type.
        """

        def offer(function: F) -> F:
            capability = Capability(function, content_type, fields)
            if self._capabilities.setdefault(capability.name, capability) is not capability:
                raise ValueError(f"{self.id} already has a capability named {capability.name}")
            return function

        return offer if function is None else offer(function)

    def on_result(self, function: F) -> F:
        """Names the function that gets each settled task or job that this agent sent with `callback=True`."""
        self._on_result = function
        return function

    def manifest(self) -> dict[str, Any]:
        """The manifest, without endpoints."""
        agent: dict[str, Any] = {"id": self.id, **self._fields}
        beside: dict[str, Any] = {name: agent.pop(name) for name in ("allow_scope", "ttl") if name in agent}
        return {"agent": agent, "capabilities": [dict(each.entry) for each in self._capabilities.values()], **beside}

    def run(self) -> None:
        """Serves until SIGTERM or SIGINT, then leaves and finishes its calls. A second signal ends the process."""

        async def serve_until_signal() -> None:
            stop = asyncio.Event()
            with _set_by_signal(stop):
                await self.serve(stop)

        asyncio.run(serve_until_signal())

    async def serve(self, stop: asyncio.Event | None = None) -> None:
        """`run` on a loop of your own. Setting `stop` lets calls finish; cancelling cuts them off."""
        stop = stop or asyncio.Event()
        follow_into_threads()
        assigned_port, secret = self._assigned_port(), os.environ.get("REACH_AGENT_SECRET") or secrets.token_urlsafe()
        threads = ThreadPoolExecutor(self._fields.get("max_concurrency", _DEFAULT_CONCURRENCY), self.id)
        dispatcher = Dispatcher(self._capabilities, self._on_result, self._lease.settings, threads)
        server = Server(secret, dispatcher.respond)
        port = await server.listen(assigned_port)
        try:
            await (stop.wait() if assigned_port else self._lease.hold(self._manifest_at(port, secret), stop))
            await server.finish_calls()
        finally:
            await server.close()
            threads.shutdown(wait=False, cancel_futures=True)

    def _assigned_port(self) -> int:
        """The port that `reach run` gives, which registers its manifest file for the agent. Otherwise 0."""
        if not (os.environ.get("PORT") and os.environ.get("REACH_AGENT_ID")):
            return 0
        if "allow_scope" in self._fields or any("callers" in each.entry for each in self._capabilities.values()):
            raise ValueError("under `reach run` only the manifest file counts: move allow_scope and callers there")
        return int(os.environ["PORT"])

    def _manifest_at(self, port: int, secret: str) -> dict[str, Any]:
        manifest = self.manifest()
        manifest["agent"].update(endpoint=f"http://127.0.0.1:{port}/", secret=secret)
        return manifest


@contextlib.contextmanager
def _set_by_signal(stop: asyncio.Event) -> Iterator[None]:
    """Not by `add_signal_handler`, whose pipe would also report the signals of a forked child."""
    loop, pid = asyncio.get_running_loop(), os.getpid()
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()

    def handle(number: int, frame: object) -> None:
        for each in numbers:
            signal.signal(each, signal.SIG_DFL)
        if os.getpid() == pid:
            loop.call_soon_threadsafe(stop.set)
        else:
            signal.raise_signal(number)

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
