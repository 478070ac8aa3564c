import enum
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, Optional, TypedDict

import pytest
from reach_client import Agent, InternalError, InvalidError
from support import unique


class Unit(enum.Enum):
    METRE = "m"


class Style(TypedDict, total=False):
    colour: str


@dataclass
class Node:
    weight: int
    children: list["Node"] = field(default_factory=list)


def draw(
    tree: Node,
    at: tuple[int, float],
    kind: Literal["bar", "line"] = "bar",
    unit: Unit = Unit.METRE,
    style: Optional[Style] = None,
    labels: Optional[Annotated[dict[str, set[int]], "By name."]] = None,
) -> Iterator[Node]:
    """Draws a tree."""
    assert (at, type(at[0]), unit, style, labels) == ((1, 2), int, Unit.METRE, {"colour": "red"}, {"a": {1}})
    yield tree.children[0]


def closed(properties, **more):
    return {"type": "object", "properties": properties, **more, "additionalProperties": False}


def test_the_manifest_comes_from_the_hints():
    agent = Agent("artist", allow_scope={"callers": ["a"]}, ttl=9, max_concurrency=2)
    agent.capability(timeout="5s")(draw)

    integer, null = {"type": "integer"}, {"type": "null"}
    node = closed({"weight": integer, "children": {"type": "array", "items": {"type": "object"}}}, required=["weight"])
    labels = {"type": "object", "properties": {}, "additionalProperties": {"type": "array", "items": integer}}
    properties = {
        "tree": node,
        "at": {"type": "array", "prefixItems": [integer, {"type": "number"}], "minItems": 2, "maxItems": 2},
        "kind": {"enum": ["bar", "line"], "default": "bar"},
        "unit": {"enum": ["m"], "default": "m"},
        "style": {"anyOf": [closed({"colour": {"type": "string"}}), null], "default": None},
        "labels": {"anyOf": [{**labels, "description": "By name."}, null], "default": None},
    }
    schemas = {"input_schema": closed(properties, required=["tree", "at"]), "output_schema": node}
    assert json.loads(json.dumps(agent.manifest())) == {
        "agent": {"id": "artist", "max_concurrency": 2},
        "capabilities": [{"name": "draw", "timeout": "5s", "description": "Draws a tree.", **schemas}],
        "allow_scope": {"callers": ["a"]},
        "ttl": 9,
    }


def test_arguments_arrive_as_their_types_and_others_are_refused(operator, offer):
    name = offer(draw)
    payload = {
        "tree": Node(1, [Node(2)]),
        "at": [1.0, 2],
        "unit": "m",
        "style": {"colour": "red"},
        "labels": {"a": {1}},
    }

    assert list(operator.stream(name, payload)) == [{"weight": 2, "children": []}]
    for wrong in [{"kind": "pie"}, {"at": ["1", 2]}, {"extra": 1}]:
        with pytest.raises(InvalidError, match="payload_invalid"):
            operator.call(name, {**payload, **wrong})
    with pytest.raises(InternalError, match=r"payload.tree.children\[\].weight must be of type integer"):
        operator.call(name, {**payload, "tree": {"weight": 1, "children": [{"weight": True}]}})


def test_a_function_that_cannot_be_served_is_refused_at_once():
    def odd(value: complex):
        pass

    agent = Agent(unique("agent"))
    agent.capability(draw)

    with pytest.raises(TypeError, match="complex"):
        agent.capability(odd)
    with pytest.raises(TypeError, match="by name"):
        agent.capability(lambda *values: None)
    with pytest.raises(ValueError, match="already has"):
        agent.capability(draw)
