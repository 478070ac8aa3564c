"""Two ways to know that a connection is the sidecar's. Anyone else could forge the `Reach-*` headers."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from ._http import Message

_log = logging.getLogger("reach_client")

_LISTENING = "0A"
_TABLE_READS = 3


class Guard(ABC):
    @abstractmethod
    def admits_request(self, request: Message) -> bool: ...

    async def admits_connection(self, peer_port: int) -> bool:
        return True


class SecretPaths(Guard):
    """For an agent that registers itself, at paths that it tells only its sidecar."""

    def __init__(self) -> None:
        # A sidecar shows an agent's endpoint to all who may act as it, which for an id without a token is anyone.
        # It shows a capability's endpoint to nobody.
        self.agent_path, self.capability_path = (f"/{secrets.token_urlsafe(24)}" for _ in range(2))

    def admits_request(self, request: Message) -> bool:
        expected = self.capability_path if "reach-capability" in request.headers else self.agent_path
        return hmac.compare_digest(request.words[1].encode(), expected.encode())


class SidecarProcess(Guard):
    """For `reach run`, which chooses the path itself. Linux can tell which process holds a connection's other end."""

    def __init__(self, sidecar_port: int, own_port: int) -> None:
        self._own_port = own_port
        listeners = {name for name, local, _, state in _sockets() if local == sidecar_port and state == _LISTENING}
        self._process = next((each for each in _ancestors() if listeners & _open_files(each)), None)
        if self._process is None:
            _log.warning("The sidecar's process cannot be identified, so any local program can call this agent.")

    async def admits_connection(self, peer_port: int) -> bool:
        return await asyncio.to_thread(self._holds, peer_port)

    def admits_request(self, request: Message) -> bool:
        # A browser puts Origin on every POST, and a sidecar on none.
        return request.words[0] == "POST" and "origin" not in request.headers

    def _holds(self, peer_port: int) -> bool:
        if self._process is None:
            return True
        # A read of the table can miss a line while other sockets come and go.
        for _ in range(_TABLE_READS):
            ends = {name for name, local, remote, _ in _sockets() if (local, remote) == (peer_port, self._own_port)}
            if ends:
                return ends <= _open_files(self._process)
        return False


def _sockets() -> Iterator[tuple[str, int, int, str]]:
    """Each TCP socket's name as an open file, its local and remote port, and its state."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            for line in Path(table).read_text().splitlines()[1:]:
                _, local, remote, state, *_, inode = line.split()[:10]
                # What is left of a closed connection has no file.
                if inode != "0":
                    yield f"socket:[{inode}]", int(local[-4:], 16), int(remote[-4:], 16), state


def _ancestors() -> Iterator[Path]:
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            yield (process := Path("/proc", str(pid)))
            pid = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])


def _open_files(process: Path) -> set[str]:
    names = set()
    with contextlib.suppress(OSError):
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                names.add(os.readlink(link))
    return names
