"""Call and serve agents, tasks and jobs through an Agent-Reach sidecar."""

from ._agent import Agent
from ._client import AsyncClient, Client, acall, call
from ._context import IncomingCall, current_call
from .errors import (
    BusyError,
    CallCancelledError,
    CapabilityError,
    DeadlineError,
    ForbiddenError,
    InternalError,
    InvalidError,
    LoopError,
    ReachError,
    UnreachableError,
)

__all__ = [
    "Agent",
    "AsyncClient",
    "BusyError",
    "CallCancelledError",
    "CapabilityError",
    "Client",
    "DeadlineError",
    "ForbiddenError",
    "IncomingCall",
    "InternalError",
    "InvalidError",
    "LoopError",
    "ReachError",
    "UnreachableError",
    "acall",
    "call",
    "current_call",
]
