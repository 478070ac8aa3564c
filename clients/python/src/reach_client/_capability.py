"""A function as a capability: its entry in the manifest, and its arguments from a payload."""

from __future__ import annotations

import collections.abc as abc
import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, get_args, get_origin, get_type_hints

from ._schema import NO_DEFAULT, Field, MismatchError, Shape, object_of, shape_of
from .errors import CapabilityError

_STREAMS = (abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)


class Capability:
    def __init__(self, function: Callable[..., Any], content_type: str | None, fields: Mapping[str, object]) -> None:
        self.function, self.content_type = function, content_type
        self.entry: dict[str, Any] = {"name": getattr(function, "__name__", None), **fields}
        self.name: str = self.entry["name"]
        if description := inspect.getdoc(function):
            self.entry.setdefault("description", description)

        hints = get_type_hints(function, include_extras=True)
        parameters = list(inspect.signature(function).parameters.values())
        if any(each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters):
            raise TypeError(f"every parameter of {self.name} must be one that can be given by name")
        self._arguments: Shape | None = None
        self._body_parameter = ""
        if len(parameters) == 1 and hints.get(parameters[0].name) is bytes:
            self._body_parameter = parameters[0].name
        else:
            self._arguments = _arguments_shape(parameters, hints)
            self.entry.setdefault("input_schema", self._arguments.schema)

        returned = hints.get("return", Any)
        if get_origin(returned) in _STREAMS and get_args(returned):
            returned = get_args(returned)[0]
        # It is only published, so a result that has no schema is no reason to refuse the function.
        with contextlib.suppress(TypeError, NameError):
            if returned is not bytes and (schema := shape_of(returned).schema):
                self.entry.setdefault("output_schema", schema)

    def arguments_in(self, body: bytes) -> dict[str, Any]:
        if self._arguments is None:
            return {self._body_parameter: body}
        try:
            payload = json.loads(body or b"{}")
        except (ValueError, RecursionError):
            raise CapabilityError("The payload is not JSON.") from None
        try:
            return dict(self._arguments.read(payload, "payload"))
        except MismatchError as mismatch:
            raise CapabilityError(f"{mismatch}.", 422) from None


def _arguments_shape(parameters: list[inspect.Parameter], hints: Mapping[str, Any]) -> Shape:
    fields, others = {}, None
    for each in parameters:
        hint = hints.get(each.name, Any)
        if each.kind is each.VAR_KEYWORD:
            others = shape_of(hint)
        else:
            fields[each.name] = Field(hint, each.default is NO_DEFAULT, each.default)
    return object_of(fields, others)
