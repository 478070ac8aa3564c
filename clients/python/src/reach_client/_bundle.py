"""A folder as the tar archive that a job starts from."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ._ignore import Rule, is_ignored, rules_above, rules_in

# Settings files hold the keys to people's models and servers.
_NEVER_SENT = (".git", ".agent-reach", ".openags")


def _data_folder() -> Path:
    """It holds the mesh's credentials."""
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(os.environ.get("REACH_DATA_DIR") or Path(shared, "agent-reach")).resolve()


def _walk(folder: Path, inherited: list[Rule], data_folder: Path) -> Iterator[Path]:
    rules = inherited + rules_in(folder / ".gitignore", folder)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name in _NEVER_SENT or path == data_folder or is_ignored(path, is_folder, rules):
            continue
        if is_folder or path.is_file() or path.is_symlink():
            yield path
        if is_folder:
            yield from _walk(path, rules, data_folder)


def _normalized(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """The same files always make the same bytes, by which a repeated submission is known."""
    entry.mode = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    # A zip file, and so a wheel that the job builds, cannot hold a time before 1980.
    entry.mtime = 1_000_000_000
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def pack(folder: Path, into: IO[bytes]) -> None:
    root = folder.resolve()
    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in _walk(root, rules_above(root), _data_folder()):
            # Following a hard link sends it as a file of its own. A symbolic link is never followed.
            archive.dereference = not path.is_symlink()
            archive.add(path, path.relative_to(root).as_posix(), recursive=False, filter=_normalized)
