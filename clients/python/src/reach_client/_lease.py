"""An agent's registration: joining, staying and leaving."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from . import _json
from ._session import Request, Session, segment
from ._settings import Settings
from .errors import ReachError

_log = logging.getLogger("reach_client")

_PAUSE = 0.25
_SILENCE = 10
# A heartbeat is also how an agent learns that its sidecar has lost it.
_LONGEST_INTERVAL = 5


class Lease(Session):
    _path = ""
    _lease_id: str | None = None

    @property
    def settings(self) -> Settings:
        return self._settings

    async def hold(self, manifest: Mapping[str, Any], stop: asyncio.Event) -> None:
        """Stays registered until `stop` is set. Only a refusal of the first registration raises."""
        trouble = None
        try:
            while not stop.is_set():
                try:
                    pause, trouble = min(await self._renew(manifest) / 3, _LONGEST_INTERVAL), None
                except ReachError as error:
                    if not (error.retryable or self._path):
                        raise
                    if error.code != trouble:
                        _log.warning("Waiting to register %s: %s", manifest["agent"]["id"], error)
                    pause, trouble = _PAUSE if error.retryable else _LONGEST_INTERVAL, error.code
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(stop.wait(), pause)
        finally:
            await self._leave()
            self._pool.close()

    async def _renew(self, manifest: Mapping[str, Any]) -> float:
        if self._lease_id:
            try:
                return float((await self._about_lease("POST", f"{self._path}/heartbeat"))["expires_in"])
            except ReachError as error:
                if error.code not in ("agent_not_found", "agent_expired"):
                    raise
                self._lease_id = None
        lease = await self._fetch_once(Request("POST", "/v1/register", body=[_json.encode(manifest)], silence=_SILENCE))
        self._path, self._lease_id = f"/v1/agents/{segment(lease['agent_id'])}", lease["lease_id"]
        _log.info("Registered %s at %s", lease["agent_id"], self._settings.url)
        return float(lease["expires_in"])

    async def _leave(self) -> None:
        if self._lease_id:
            try:
                await self._about_lease("DELETE", self._path)
            except ReachError as error:
                _log.warning("Could not leave, so the lease has to run out: %s", error)
            self._lease_id = None

    async def _about_lease(self, method: str, path: str) -> Any:
        return await self._fetch_once(Request(method, path, {"lease_id": self._lease_id}, silence=_SILENCE))
