"""The folder into which a job's artifacts are saved, as the job wrote them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import IO

from .errors import InternalError
from .types import Artifact


class Destination:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._root = Path(folder).resolve()

    def path_of(self, path: str) -> Path:
        if Path(path).anchor or ".." in Path(path).parts or not Path(path).name:
            raise InternalError.because("bad_answer", f"The artifact {path!r} leads out of {self._root}.")
        return self._root / path

    @contextlib.contextmanager
    def writing(self, artifact: Artifact) -> Iterator[IO[bytes]]:
        """The file gets its name only once it is whole."""
        place = self._prepare(artifact["path"])
        partial = place.with_name(f".reach-{os.urandom(8).hex()}")
        # The umask still applies.
        mode = artifact.get("mode", 0o666) & 0o777 | 0o400
        try:
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                yield file
            if time := artifact.get("modified_at"):
                nanoseconds = _nanoseconds(time)
                os.utime(partial, ns=(nanoseconds, nanoseconds))
            partial.replace(place)
        finally:
            partial.unlink(missing_ok=True)

    def make_folder(self, path: str) -> None:
        self._prepare(path).mkdir(exist_ok=True)

    def make_link(self, path: str, target: str) -> None:
        """It is relative, so that the folder can be moved."""
        place = self._prepare(path)
        relative = os.path.relpath(self.path_of(target), place.parent)
        place.unlink(missing_ok=True)
        place.symlink_to(relative)

    def _prepare(self, path: str) -> Path:
        """Makes the folders that lead to it. An earlier download may have left a link in place of one."""
        place = self.path_of(path)
        for parent in Path(path).parents:
            if (self._root / parent).is_symlink():
                raise NotADirectoryError(f"{place} is not written, since it lies behind the link {parent}")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


def _nanoseconds(time: str) -> int:
    # Before Python 3.11, "Z" is not understood.
    seconds = datetime.fromisoformat(time.replace("Z", "+00:00")).timestamp()
    return round(seconds * 1_000_000) * 1000
