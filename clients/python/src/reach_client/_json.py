"""Python values as JSON, and an agent's body as a Python value."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import enum
import json
from collections.abc import Mapping, Set
from typing import Any

JSON = "application/json"
NDJSON = "application/x-ndjson"
BYTES = "application/octet-stream"


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        # In a fixed order, since a repeated call is recognized by its bytes.
        return sorted(value, key=encode)
    if isinstance(value, (bytes, bytearray)):
        return base64.b64encode(value).decode()
    raise TypeError(f"{type(value).__name__} cannot be sent as JSON")


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_plain)


def encode(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def readable(value: object) -> str:
    """Without escapes for other scripts, which a model reads poorly."""
    return json.dumps(value, ensure_ascii=False, default=_plain)


def reply_in(record: Mapping[str, Any], field: str) -> Any:
    """A field that holds an agent's body, which is base64 if it was not text."""
    value: Any = record.get(field)
    return base64.b64decode(value) if record.get(f"{field}_encoding") == "base64" else value


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def interpret(body: bytes, content_type: str) -> Any:
    """JSON as its value, NDJSON as a list, text as a string, and anything else as it is."""
    kind = media_type(content_type)
    if kind == NDJSON:
        with contextlib.suppress(ValueError):
            return [json.loads(line) for line in body.splitlines() if line.strip()]
    if not kind or kind.startswith("text/") or kind.endswith("json"):
        # Servers often mislabel JSON, so the label decides only between the text "42" and the number.
        if kind != "text/plain" or body.startswith((b"{", b"[")):
            with contextlib.suppress(ValueError):
                return json.loads(body)
        with contextlib.suppress(ValueError):
            return body.decode()
    return body
