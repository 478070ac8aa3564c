"""Replies and errors in words that a model can act on."""

from __future__ import annotations

from typing import Any

from . import _json
from .errors import ReachError
from .types import RawReply

_LONGEST_AGENT_REPLY = 2000

_ADVICE = {
    "error.reachable": "Use another capability or agent, or go on without it.",
    "error.timeout": "It may still be running, so do not simply repeat it. Ask for less, or go on without it.",
    "error.internal": "If agent_reply blames the input, correct that and call again. Otherwise use another way.",
    "error.loop": "Do not repeat this call. Answer with what you have.",
    "error.forbidden": "You are not allowed to do this, and repeating it will not help.",
    "error.invalid": "Correct the arguments as the message says, then call again.",
    "error.busy": "Do something else first, then call again.",
    "error.cancelled": "Someone has cancelled this work. Stop.",
}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else _json.readable(value)


def of_reply(reply: RawReply) -> str:
    value = reply.value()
    if isinstance(value, bytes):
        return f"{reply.agent} returned {len(value)} bytes of {reply.content_type or 'data'}, kept as an artifact."
    return as_text(value)


def of_error(error: ReachError) -> dict[str, Any]:
    own_words = None if error.agent_reply is None else as_text(error.agent_reply)[:_LONGEST_AGENT_REPLY]
    facts = {
        "error": error.code,
        "message": error.message,
        "advice": _ADVICE.get(error.type),
        "delivered": error.delivered,
        "retry_after": error.retry_after,
        "task_id": error.task_id,
        "agent_reply": own_words,
    }
    return {name: value for name, value in facts.items() if value is not None}
