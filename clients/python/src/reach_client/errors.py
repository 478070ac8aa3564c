"""One exception for each type of error that a sidecar reports, and one for a capability to raise."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from . import _json


class ReachError(Exception):
    """A failed request. `facts` is the whole error body; a field that does not apply is None."""

    type: ClassVar[str] = "error"

    def __init__(self, facts: Mapping[str, Any]) -> None:
        super().__init__(facts)
        self.facts = dict(facts)
        self.code: str = facts["code"]
        self.message: str = facts["message"]
        self.retryable: bool = facts.get("retryable", False)
        self.delivered: str = facts.get("delivered", "no")
        self.replayed: bool = facts.get("replayed", False)
        self.trace_id: str | None = facts.get("trace_id")
        self.task_id: str | None = facts.get("task_id")
        self.agent: str | None = facts.get("agent")
        self.attempts: int | None = facts.get("attempts")
        self.chain: list[str] | None = facts.get("chain")
        self.retry_after: float | None = facts.get("retry_after")
        self.agent_status: int | None = facts.get("agent_status")
        self.agent_reply: Any = _json.reply_in(facts, "agent_reply")

    def __str__(self) -> str:
        own_words = "" if self.agent_reply is None else f" {self.agent_reply!r:.2000}"
        return f"{self.code}: {self.message}{own_words}"

    @classmethod
    def because(cls, code: str, message: str, **facts: Any) -> ReachError:
        """An error that the client has found itself, in the shape of a sidecar's."""
        return cls({"type": cls.type, "code": code, "message": message, "retryable": False, "delivered": "no", **facts})

    @staticmethod
    def from_body(body: Mapping[str, Any]) -> ReachError:
        """The exception for an error body, such as the `error` of a task."""
        return _BY_TYPE.get(body["type"], ReachError)(body)


class UnreachableError(ReachError):
    """No agent, broker or sidecar could be reached."""

    type = "error.reachable"


class DeadlineError(ReachError):
    """The time is up. With a `task_id`, the work may still be going."""

    type = "error.timeout"


class InternalError(ReachError):
    """The agent answered with an error, or contact broke during the call."""

    type = "error.internal"


class LoopError(ReachError):
    """The call would close a loop, or exceed the limits of its tree."""

    type = "error.loop"


class ForbiddenError(ReachError):
    """A token is missing or bad, or an access rule refuses the caller."""

    type = "error.forbidden"


class InvalidError(ReachError):
    """The request has to change before it can succeed."""

    type = "error.invalid"


class BusyError(ReachError):
    """There is no room now."""

    type = "error.busy"


class CallCancelledError(ReachError):
    """The task or its tree was cancelled."""

    type = "error.cancelled"


_BY_TYPE = {kind.type: kind for kind in ReachError.__subclasses__()}


class CapabilityError(Exception):
    """Raise it in a capability to tell the caller why. Any other exception's text stays in the agent's log.

    A `status` of 429 or 503 with `retry_after` asks for a task to be run again after that many seconds.
    """

    def __init__(self, message: str, status: int = 400, retry_after: int | None = None) -> None:
        if not 400 <= status <= 599:
            raise ValueError("status must be from 400 to 599")
        super().__init__(message)
        self.status, self.retry_after = status, retry_after
