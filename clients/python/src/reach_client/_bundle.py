"""A folder as the tar archive that a job starts from."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from . import _tar
from ._ignore import Rules

# Settings files hold the keys to people's models and servers.
_NEVER_SENT = (".git", ".agent-reach", ".openags")


def _data_folder() -> Path:
    """It holds the mesh's credentials."""
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(os.environ.get("REACH_DATA_DIR") or Path(shared, "agent-reach")).resolve()


def _walk(folder: Path, outer: Rules, data_folder: Path) -> Iterator[Path]:
    rules = outer.inside(folder)
    for name in sorted(os.listdir(folder), key=os.fsencode):
        path = folder / name
        is_link = path.is_symlink()
        is_folder = not is_link and path.is_dir()
        if name in _NEVER_SENT or path == data_folder or rules.ignore(path, is_folder):
            continue
        if is_link or is_folder or path.is_file():
            yield path
        if is_folder:
            yield from _walk(path, rules, data_folder)


def pack(folder: Path, into: IO[bytes]) -> None:
    root = folder.resolve()
    data_folder = _data_folder()
    if root.is_relative_to(data_folder) and not root.is_relative_to(data_folder / "workers"):
        raise ValueError(f"{root} is in the data folder, which holds the mesh's credentials")
    for path in _walk(root, Rules.above(root), data_folder):
        _tar.append(into, path, os.fsencode(path.relative_to(root).as_posix()))
    into.write(_tar.END)
