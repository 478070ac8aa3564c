"""What a type hint means for JSON: a schema for the manifest, and a way to read a value as that type."""

from __future__ import annotations

import base64
import collections.abc as abc
import contextlib
import dataclasses
import enum
import inspect
import json
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from . import _json

NO_DEFAULT = inspect.Parameter.empty

_SCALARS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_UNIONS = (Union, getattr(types, "UnionType", Union))
_ARRAYS: dict[object, type] = {
    list: list,
    abc.Sequence: list,
    abc.Iterable: list,
    abc.Collection: list,
    tuple: tuple,
    set: set,
    abc.Set: set,
    frozenset: frozenset,
}


class MismatchError(Exception):
    """A value does not fit its hint."""


class Shape(NamedTuple):
    schema: dict[str, Any]
    # Takes a value from JSON and the name of its place, for errors.
    read: Callable[[Any, str], Any]


# Where a class that contains itself finds its own reader.
_RECORDS: dict[type, Shape] = {}


class Field(NamedTuple):
    hint: Any
    is_required: bool
    default: Any = NO_DEFAULT


def _as_it_is(value: Any, place: str) -> Any:
    return value


def _require(holds: bool, place: str, what: str) -> None:
    if not holds:
        raise MismatchError(f"{place} must be {what}")


def _plain(value: object) -> Any:
    return json.loads(_json.encode(value))


def shape_of(hint: Any, within: tuple[type, ...] = ()) -> Shape:
    """`within` has the classes that are being described, so that one which contains itself comes to an end."""
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hint in (Any, object, inspect.Parameter.empty):
        return Shape({}, _as_it_is)
    if isinstance(hint, str) and within:
        # Before 3.11, `get_type_hints` leaves the name in `list["Node"]` as text.
        known = {**vars(sys.modules[within[-1].__module__]), within[-1].__name__: within[-1]}
        if hint in known:
            return shape_of(known[hint], within)
    if origin is Annotated:
        schema, read = shape_of(arguments[0], within)
        notes = [note for note in arguments[1:] if isinstance(note, str)]
        return Shape({**schema, "description": " ".join(notes)} if notes else schema, read)
    if _marker(hint):
        return shape_of(arguments[0], within)
    if hasattr(hint, "__supertype__"):
        return shape_of(hint.__supertype__, within)
    if hint is None or hint in _SCALARS:
        return _scalar(hint or type(None))
    if hint is bytes:
        return Shape({"type": "string", "contentEncoding": "base64"}, _read_bytes)
    if origin is Literal:
        return _choice(arguments)
    if isinstance(origin, enum.EnumMeta):
        return _choice(list(origin))
    if origin in _UNIONS:
        return _union([shape_of(each, within) for each in arguments])
    if origin is tuple and arguments and arguments[-1] is not ...:
        return _fixed_tuple([shape_of(each, within) for each in arguments])
    if origin in _ARRAYS:
        return _array(_ARRAYS[origin], shape_of(arguments[0] if arguments else Any, within))
    if origin in (dict, abc.Mapping, abc.MutableMapping) and arguments[:1] in ((), (str,), (Any,)):
        return object_of({}, shape_of(arguments[1] if arguments else Any, within))
    if dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__"):
        return _record(hint, within)
    raise TypeError(f"{hint!r} has no form in JSON")


def _marker(hint: Any) -> str | None:
    """Found by name, since `typing` has these only from 3.11 on, and `typing_extensions` has its own."""
    name = getattr(get_origin(hint), "_name", None)
    return name if name in ("Required", "NotRequired", "ReadOnly") else None


def _scalar(kind: type) -> Shape:
    def read(value: Any, place: str) -> Any:
        # To JSON Schema, 2.0 is an integer and 2 is a number.
        if kind is int and type(value) is float and value.is_integer():
            return int(value)
        _require(type(value) is kind or (kind is float and type(value) is int), place, f"of type {_SCALARS[kind]}")
        return value

    return Shape({"type": _SCALARS[kind]}, read)


def _read_bytes(value: Any, place: str) -> bytes:
    try:
        return base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise MismatchError(f"{place} must be base64") from None


def _choice(options: Sequence[object]) -> Shape:
    written = [_plain(option) for option in options]

    def read(value: Any, place: str) -> Any:
        _require(value in written, place, f"one of {written}")
        return options[written.index(value)]

    return Shape({"enum": written}, read)


def _union(shapes: Sequence[Shape]) -> Shape:
    def read(value: Any, place: str) -> Any:
        mismatches = []
        for shape in shapes:
            try:
                return shape.read(value, place)
            except MismatchError as mismatch:
                mismatches.append(str(mismatch))
        raise MismatchError(", or ".join(mismatches))

    return Shape({"anyOf": [shape.schema for shape in shapes]}, read)


def _array(kind: Callable[[Any], Any], item: Shape) -> Shape:
    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, list), place, "an array")
        inner = f"{place}[]"
        return kind(value if item.read is _as_it_is else (item.read(each, inner) for each in value))

    return Shape({"type": "array", "items": item.schema}, read)


def _fixed_tuple(items: Sequence[Shape]) -> Shape:
    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, list) and len(value) == len(items), place, f"an array of {len(items)}")
        return tuple(item.read(each, f"{place}[]") for item, each in zip(items, value))

    schemas = [item.schema for item in items]
    return Shape({"type": "array", "prefixItems": schemas, "minItems": len(items), "maxItems": len(items)}, read)


def object_of(fields: Mapping[str, Field], others: Shape | None, within: tuple[type, ...] = ()) -> Shape:
    """An object with these fields. Any other key must fit `others`, and without that is refused."""
    shapes = {name: shape_of(field.hint, within) for name, field in fields.items()}
    required = [name for name, field in fields.items() if field.is_required]
    properties = {name: dict(shape.schema) for name, shape in shapes.items()}
    for name, field in fields.items():
        if field.default is not NO_DEFAULT:
            with contextlib.suppress(TypeError, ValueError):
                properties[name]["default"] = _plain(field.default)

    def read(value: Any, place: str) -> Any:
        _require(isinstance(value, dict), place, "an object")
        for name in required:
            _require(name in value, f"{place}.{name}", "given")
        found = {}
        for name, each in value.items():
            shape = shapes.get(name, others)
            if shape is None:
                raise MismatchError(f"{place} must have only {list(shapes)}")
            found[name] = shape.read(each, f"{place}.{name}")
        return found

    schema: dict[str, Any] = {"type": "object", "properties": properties}
    if required:
        schema["required"] = required
    schema["additionalProperties"] = (others.schema or True) if others else False
    return Shape(schema, read)


def _record(kind: Any, within: tuple[type, ...]) -> Shape:
    if kind in within:
        return Shape({"type": "object"}, lambda value, place: _RECORDS[kind].read(value, place))
    hints = get_type_hints(kind, localns={kind.__name__: kind}, include_extras=True)
    if dataclasses.is_dataclass(kind):
        fields = {each.name: _dataclass_field(each, hints[each.name]) for each in dataclasses.fields(kind) if each.init}
    else:
        fields = {name: Field(hint, _is_required_key(kind, name, hint)) for name, hint in hints.items()}
    schema, read = object_of(fields, None, (*within, kind))
    _RECORDS[kind] = Shape(schema, lambda value, place: kind(**read(value, place)))
    return _RECORDS[kind]


def _dataclass_field(field: dataclasses.Field[Any], hint: Any) -> Field:
    if field.default is not dataclasses.MISSING:
        return Field(hint, False, field.default)
    return Field(hint, field.default_factory is dataclasses.MISSING)


def _is_required_key(kind: Any, name: str, hint: Any) -> bool:
    """`__required_keys__` overlooks the markers when annotations are postponed."""
    return _marker(hint) == "Required" or (_marker(hint) != "NotRequired" and name in kind.__required_keys__)
