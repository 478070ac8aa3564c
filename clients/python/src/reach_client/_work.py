"""What tasks and jobs have in common: they settle, and are listed in pages."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

from ._session import MARGIN, Request, Session
from .errors import ReachError

_LONG_POLL = 30
_LARGEST_PAGE = 1000


def is_settled(work: Mapping[str, object]) -> bool:
    return work["status"] not in ("queued", "running")


class WorkSession(Session):
    async def _wait_for(self, path: str, timeout: float | None) -> Any:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            wait = round(min(max(deadline - time.monotonic(), 0), _LONG_POLL), 3)
            try:
                work = await self._fetch_once(Request("GET", path, {"wait": wait}, silence=_LONG_POLL + MARGIN))
            except ReachError as error:
                await self._outlast(error, deadline)
                continue
            if is_settled(work) or time.monotonic() >= deadline:
                return work

    async def _list(self, kind: str, limit: int, **filters: object) -> list[Any]:
        found: list[Any] = []
        cursor = None
        while len(found) < limit:
            query = {**filters, "limit": min(limit - len(found), _LARGEST_PAGE), "cursor": cursor}
            page = await self._fetch(Request("GET", f"/v1/{kind}", query))
            found += page[kind]
            if not (cursor := page.get("next_cursor")):
                break
        return found
