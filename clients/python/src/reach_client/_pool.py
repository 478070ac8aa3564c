"""Idle connections. Single list operations stand in for a lock, which a fork could leave held."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable

from ._http import Connection

# A close that races a request cannot be told from a crash, so connections retire before servers drop them.
_LONGEST_IDLE = 4
_MOST_IDLE = 64


class Pool:
    def __init__(self, owner: Callable[[], Hashable]) -> None:
        self._owner = owner
        self._idle: dict[Hashable, list[tuple[Connection, float]]] = {}

    def take(self) -> Connection | None:
        idle = self._idle.get(self._owner(), [])
        with contextlib.suppress(IndexError):
            while True:
                connection, since = idle.pop()
                if time.monotonic() - since < _LONGEST_IDLE and connection.is_reusable():
                    return connection
                connection.close()
        return None

    def put(self, connection: Connection) -> None:
        owner = self._owner()
        if owner not in self._idle:
            self._forget_ended_owners()
        idle = self._idle.setdefault(owner, [])
        if len(idle) < _MOST_IDLE:
            idle.append((connection, time.monotonic()))
        else:
            connection.close()

    def close(self) -> None:
        while connection := self.take():
            connection.close()

    def _forget_ended_owners(self) -> None:
        for owner, idle in self._idle.copy().items():
            if all(connection.fileno() < 0 for connection, _ in idle.copy()):
                self._idle.pop(owner, None)
