"""GNU tar, byte for byte as `reach job submit` writes it, since a repeated job is known by its bundle's bytes.

The `tarfile` module fills and pads the same fields in other ways.
"""

from __future__ import annotations

import os
import stat
import struct
from pathlib import Path
from typing import IO

_BLOCK = 512
_NAME_LENGTH = 100
_FIXED_TIME = 1153704088
_PIECE = 1 << 20
_FILE, _LINK, _FOLDER, _LONG_TARGET, _LONG_NAME = b"0", b"2", b"5", b"K", b"L"
# Name, mode, owner, group, size, time, checksum, kind, target, format, and the two device numbers.
_HEADER = struct.Struct("100s 8s 8s 8s 12s 12s 8s 1s 100s 8s 64x 8s 8s 167x")

END = bytes(2 * _BLOCK)


def append(archive: IO[bytes], path: Path, name: bytes) -> None:
    """A symbolic link is never followed, and a hard link becomes a file of its own."""
    facts = path.lstat()
    mode = 0o755 if stat.S_ISDIR(facts.st_mode) or facts.st_mode & stat.S_IXUSR else 0o644
    if stat.S_ISDIR(facts.st_mode):
        archive.write(_headers(_FOLDER, name, mode))
    elif stat.S_ISLNK(facts.st_mode):
        archive.write(_headers(_LINK, name, mode, target=os.fsencode(os.readlink(path))))
    else:
        archive.write(_headers(_FILE, name, mode, facts.st_size))
        _copy(path, facts.st_size, archive)


def _copy(path: Path, size: int, archive: IO[bytes]) -> None:
    left = size
    with path.open("rb") as file:
        while piece := file.read(min(left, _PIECE)):
            archive.write(piece)
            left -= len(piece)
    if left:
        raise OSError(f"{path} shrank while it was being sent")
    archive.write(_padding(size))


def _headers(kind: bytes, name: bytes, mode: int, size: int = 0, target: bytes = b"") -> bytes:
    """What does not fit its field goes ahead as an entry of its own."""
    ahead = b""
    if len(name) > _NAME_LENGTH:
        ahead += _overflow(_LONG_NAME, name)
        name = _shortened_name(name)
    plain_target = _plain_target(target)
    if len(plain_target) > _NAME_LENGTH:
        ahead += _overflow(_LONG_TARGET, target)
        plain_target = _whole_parts(plain_target)
    return ahead + _header(kind, name, mode, size, plain_target, _FIXED_TIME, device=_octal(0, 7))


def _overflow(kind: bytes, text: bytes) -> bytes:
    size = len(text) + 1
    return _header(kind, b"././@LongLink", 0o644, size, b"", time=0, device=b"") + text + b"\0" + _padding(size)


def _shortened_name(name: bytes) -> bytes:
    """It ends with a whole character, and is laid over the parts that fit."""
    start = name[:_NAME_LENGTH]
    try:
        start.decode()
    except UnicodeDecodeError as error:
        start = start[: error.start]
    start = start.removesuffix(b"/.") + b"\0"
    return start + _whole_parts(name)[len(start) :]


def _whole_parts(path: bytes) -> bytes:
    """As many as fit the field, with the slash after them if that fits too."""
    return path[: path.rfind(b"/", 0, _NAME_LENGTH + 1) + 1][:_NAME_LENGTH]


def _plain_target(target: bytes) -> bytes:
    first, *others = target.split(b"/")
    parts = [first, *(part for part in others if part not in (b"", b"."))]
    return b"/".join(parts) + (b"/" if target.endswith(b"/") else b"")


def _header(kind: bytes, name: bytes, mode: int, size: int, target: bytes, time: int, device: bytes) -> bytes:
    owner = group = _octal(0, 7)
    before = (name, _octal(mode, 7), owner, group, _octal(size, 11), _octal(time, 11))
    after = (kind, target, b"ustar  ", device, device)
    # The checksum counts its own field as spaces.
    checksum = sum(_HEADER.pack(*before, b" " * 8, *after))
    return _HEADER.pack(*before, _octal(checksum, 7), *after)


def _octal(number: int, digits: int) -> bytes:
    return b"%0*o" % (digits, number)


def _padding(size: int) -> bytes:
    return bytes(-size % _BLOCK)
