"""The two clients. The blocking one runs the coroutines of the other on blocking sockets."""

from __future__ import annotations

import functools
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from ._calls import EMPTY, Calls
from ._context import default_settings
from ._jobs import Jobs
from ._runtime import Blocking, finish
from ._settings import Settings
from ._tasks import Tasks
from .types import CallOptions

if TYPE_CHECKING:
    from typing_extensions import Concatenate, ParamSpec, Self, Unpack

    P = ParamSpec("P")

T = TypeVar("T")


class AsyncClient(Calls, Tasks, Jobs):
    """`Client` for asyncio. One can serve any number of tasks and event loops."""

    async def close(self) -> None:
        """Closes the idle connections. The client stays usable."""
        self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class _BlockingOperations(AsyncClient):
    _runtime = Blocking()


def _blocking(method: Callable[Concatenate[AsyncClient, P], Awaitable[T]]) -> Callable[Concatenate[Client, P], T]:
    @functools.wraps(method)
    def run(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._operations, *args, **kwargs))

    return run


def _iterating(
    method: Callable[Concatenate[AsyncClient, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Client, P], Generator[T, None, None]]:
    @functools.wraps(method)
    def run(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = method(self._operations, *args, **kwargs)
        try:
            while True:
                yield finish(items.asend(None))
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return run


class Client:
    """A client of one sidecar, safe to share between threads and across forks.

    What is left out comes from the agent that is serving a call here, else from REACH_URL, REACH_TOKEN or
    REACH_TOKEN_FILE, REACH_CA_FILE and REACH_CONTEXT. A request waits `restart_grace` seconds for a sidecar that has
    gone away.
    """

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
        def made(kind: type[AsyncClient]) -> AsyncClient:
            return kind(
                url, token, token_file=token_file, ca_file=ca_file, context=context, restart_grace=restart_grace
            )

        self._operations, self._async = made(_BlockingOperations), made(AsyncClient)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)

    discover = _blocking(AsyncClient.discover)
    agent = _blocking(AsyncClient.agent)
    call = _blocking(AsyncClient.call)
    route = _blocking(AsyncClient.route)
    call_raw = _blocking(AsyncClient.call_raw)
    stream = _iterating(AsyncClient.stream)
    trace = _blocking(AsyncClient.trace)
    cancel_trace = _blocking(AsyncClient.cancel_trace)

    submit = _blocking(AsyncClient.submit)
    task = _blocking(AsyncClient.task)
    tasks = _blocking(AsyncClient.tasks)
    wait = _blocking(AsyncClient.wait)
    result = _blocking(AsyncClient.result)
    events = _iterating(AsyncClient.events)
    cancel = _blocking(AsyncClient.cancel)
    retry = _blocking(AsyncClient.retry)
    rate = _blocking(AsyncClient.rate)

    upload = _blocking(AsyncClient.upload)
    submit_job = _blocking(AsyncClient.submit_job)
    job = _blocking(AsyncClient.job)
    jobs = _blocking(AsyncClient.jobs)
    wait_for_job = _blocking(AsyncClient.wait_for_job)
    cancel_job = _blocking(AsyncClient.cancel_job)
    job_logs = _iterating(AsyncClient.job_logs)
    artifacts = _blocking(AsyncClient.artifacts)
    artifact = _blocking(AsyncClient.artifact)
    download = _blocking(AsyncClient.download)
    workers = _blocking(AsyncClient.workers)
    gpus = _blocking(AsyncClient.gpus)
    allocate_gpus = _blocking(AsyncClient.allocate_gpus)


@functools.lru_cache(maxsize=32)
def _shared_client(settings: Settings) -> Client:
    """Made from the default settings. They are an argument only to tell one sidecar or token from another."""
    return Client()


def run_blocking(operation: Callable[[AsyncClient], Awaitable[T]], client: Client | None = None) -> T:
    """For code that is written once and offered both ways. `operation` may await only the client that it gets."""
    return finish(operation((client or _shared_client(default_settings()))._operations))


async def run_async(operation: Callable[[AsyncClient], Awaitable[T]], client: Client | None = None) -> T:
    return await operation((client or _shared_client(default_settings()))._async)


def call(capability: str | None = None, payload: object = EMPTY, **options: Unpack[CallOptions]) -> Any:
    """`Client().call`, on connections that the whole process shares."""
    return run_blocking(lambda client: client.call(capability, payload, **options))


async def acall(capability: str | None = None, payload: object = EMPTY, **options: Unpack[CallOptions]) -> Any:
    """`call` for asyncio."""
    return await run_async(lambda client: client.call(capability, payload, **options))
