"""Commands that run on workers, their logs and files, and GPUs."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from . import _bundle, _json
from ._download import Destination
from ._session import SILENCE, Request, keyed, segment
from ._work import WorkSession
from .errors import ReachError
from .types import Allocation, Artifact, ArtifactFolder, Duration, Job, JobOptions, Placement, Status

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _path(job_id: str) -> str:
    return f"/v1/jobs/{segment(job_id)}"


def _submission(path: str, fields: dict[str, Any], silence: float | None = SILENCE) -> Request:
    return Request("POST", path, body=[_json.encode(fields)], silence=silence, is_repeatable="request_id" in fields)


def _artifact_request(job_id: str, path: str) -> Request:
    return Request("GET", f"{_path(job_id)}/artifacts/{quote(path)}")


class Jobs(WorkSession):
    async def upload(self, folder: str | os.PathLike[str]) -> str:
        """Sends a folder without what Git's ignore files name, and returns an id for the `bundle` of jobs."""
        with tempfile.TemporaryFile() as archive:
            await self._runtime.offload(lambda: _bundle.pack(Path(folder), archive))
            return str((await self._fetch(Request("POST", "/v1/bundles", file=archive)))["bundle_id"])

    async def submit_job(
        self,
        command: str | Sequence[str],
        *,
        folder: str | os.PathLike[str] | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Queues a command: a list of arguments, or a string for `sh -c`. `files` are laid over `folder`."""
        fields = keyed({"command": command, **options})
        if folder is not None:
            if "bundle" in fields:
                raise ValueError("give either folder or bundle")
            fields["bundle"] = await self.upload(folder)
        return cast(Job, await self._fetch(_submission("/v1/jobs", fields)))

    async def job(self, job_id: str) -> Job:
        """The job as it stands."""
        return cast(Job, await self._fetch(Request("GET", _path(job_id))))

    async def jobs(self, status: Status | None = None, queue: str | None = None, limit: int = 50) -> list[Job]:
        """This caller's jobs, last changed first."""
        return await self._list("jobs", limit, status=status, queue=queue)

    async def wait_for_job(self, job_id: str, timeout: float | None = None) -> Job:
        """The job once it has settled, or as it stands after `timeout` seconds."""
        return cast(Job, await self._wait_for(_path(job_id), timeout))

    async def cancel_job(self, job_id: str) -> Job:
        """Stops a job, or gives back an allocation."""
        return cast(Job, await self._fetch(Request("POST", f"{_path(job_id)}/cancel")))

    async def job_logs(
        self, job_id: str, *, follow: bool = False, attempt: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yields the log in pieces. With `follow`, it goes on until the job has settled."""
        offset = 0
        while True:
            query = {"follow": follow, "attempt": attempt, "offset": offset}
            request = Request("GET", f"{_path(job_id)}/logs", query, silence=None if follow else SILENCE)
            try:
                with await self._persist(functools.partial(self._open, request)) as exchange:
                    while piece := await exchange.response.read():
                        offset += len(piece)
                        yield piece
                    return
            except ReachError as error:
                if not follow and offset == query["offset"]:
                    raise
                await self._outlast(error)

    async def artifacts(self, job_id: str) -> list[Artifact]:
        """The files that a settled job has left."""
        return cast("list[Artifact]", (await self._listing(job_id))["artifacts"])

    async def _listing(self, job_id: str) -> Any:
        return await self._fetch(Request("GET", f"{_path(job_id)}/artifacts"))

    async def artifact(self, job_id: str, path: str) -> bytes:
        """One artifact, in memory."""

        async def attempt() -> bytes:
            with await self._open(_artifact_request(job_id, path)) as exchange:
                return await exchange.response.read_all()

        return await self._persist(attempt)

    async def download(self, job_id: str, folder: str | os.PathLike[str]) -> list[Path]:
        """Saves all stored artifacts under `folder`, replacing files of the same names, and returns their paths."""
        destination = Destination(folder)
        listing = await self._listing(job_id)
        stored: dict[str, Artifact] = {each["path"]: each for each in listing["artifacts"] if not each.get("left_at")}
        folders: list[ArtifactFolder] = listing.get("folders", [])
        links = {}
        for path, artifact in stored.items():
            # A link whose target was not stored becomes a copy of it.
            if artifact.get("link_to") in stored:
                links[path] = artifact["link_to"]
            else:
                await self._persist(functools.partial(self._save, job_id, artifact, destination))
        for entry in folders:
            if "link_to" in entry:
                links[entry["path"]] = entry["link_to"]
            else:
                destination.make_folder(entry["path"])
        # Links come last, so that nothing is written through one.
        for path, target in links.items():
            destination.make_link(path, target)
        return [destination.path_of(path) for path in stored]

    async def _save(self, job_id: str, artifact: Artifact, destination: Destination) -> None:
        request = _artifact_request(job_id, artifact["path"])
        with destination.writing(artifact) as file, await self._open(request) as exchange:
            while piece := await exchange.response.read():
                await self._runtime.offload(functools.partial(file.write, piece))

    async def workers(self) -> list[dict[str, Any]]:
        """The live workers."""
        return list((await self._fetch(Request("GET", "/v1/workers")))["workers"])

    async def gpus(self) -> list[dict[str, Any]]:
        """The cards of the live workers."""
        return list((await self._fetch(Request("GET", "/v1/gpus")))["gpus"])

    async def allocate_gpus(
        self, count: int = 1, *, ttl: Duration | None = None, wait: Duration | None = None, **options: Unpack[Placement]
    ) -> Allocation:
        """Holds cards for a process of your own, until `ttl` has passed or `cancel_job` gives them back."""
        fields = keyed({"count": count, "ttl": ttl, "wait": wait, **options})
        return cast(Allocation, await self._fetch(_submission("/v1/gpus/allocate", fields, silence=None)))
