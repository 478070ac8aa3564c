"""The shapes of options and answers. Apart from `RawReply` they are plain dicts, as the HTTP API has them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Union

from . import _json

if TYPE_CHECKING:
    from typing_extensions import NotRequired

Duration = Union[float, str]
"""Seconds, or text such as "1m 30s"."""

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Keyed(TypedDict, total=False):
    request_id: str | None
    """Random if left out. None sends no key."""


class CallOptions(Keyed, total=False):
    target: str
    providers: Sequence[str]
    """Limits a call by capability to these agent ids, or prefixes such as "team-*"."""
    timeout: float
    sender: str
    trace_id: str
    run_timeout: Duration
    expires_in: Duration
    max_attempts: int
    callback: bool
    max_hops: int
    max_calls: int


class Search(TypedDict, total=False):
    q: str
    tag: str | Sequence[str]
    fields: str | Sequence[str]
    limit: int


class Placement(Keyed, total=False):
    gpu_memory: str
    gpu_model: str
    queue: str
    worker: str
    priority: int


class JobOptions(Placement, total=False):
    name: str
    files: Mapping[str, str]
    bundle: str
    env: Mapping[str, str | float | bool]
    requirements: Sequence[str]
    mounts: Sequence[str]
    profile: str
    secrets: Sequence[str]
    gpus: int
    sandbox: Literal["local", "docker", "ssh"]
    image: str
    memory: str
    network: bool
    remote_server: str
    timeout: Duration
    expires_in: Duration
    max_attempts: int
    outputs: Sequence[str]
    sweep: Mapping[str, Sequence[str | float | bool]]
    after: Sequence[str]
    auto_fix: bool | Mapping[str, str | int]
    callback: bool
    sender: str


class AllowScope(TypedDict, total=False):
    callers: Sequence[str]
    capabilities: Sequence[str]
    rate_limit: str


class Published(TypedDict, total=False):
    description: str
    tags: Sequence[str]
    timeout: Duration
    run_timeout: Duration


class AgentFields(Published, total=False):
    allow_scope: AllowScope
    ttl: Duration
    max_concurrency: int
    restart_grace: Duration
    reentrant: bool
    metadata: Any


class CapabilityFields(Published, total=False):
    name: str
    callers: Sequence[str]
    input_schema: Mapping[str, Any]
    output_schema: Mapping[str, Any]
    cost_hint: str


class Provider(TypedDict):
    agent_id: str
    capability: str
    description: NotRequired[str | None]
    match: Literal["exact", "partial", "near", "text"]
    score: float
    stats: dict[str, Any]


class Reply(TypedDict):
    reply: Any
    agent: str
    request_id: str
    trace_id: str
    task_id: NotRequired[str]


@dataclass(frozen=True)
class RawReply:
    body: bytes
    content_type: str
    agent: str
    trace_id: str
    task_id: str | None

    def value(self) -> Any:
        """By `content_type`: JSON as its value, NDJSON as a list, text as a string, and anything else as bytes."""
        return _json.interpret(self.body, self.content_type)


class Work(TypedDict):
    status: Status
    sender: str
    request_id: str
    trace_id: str
    created_at: str
    settled_at: NotRequired[str | None]


class Task(Work):
    type: Literal["task"]
    task_id: str
    agent: str
    capability: NotRequired[str | None]
    attempts: int
    setbacks: NotRequired[list[dict[str, Any]]]
    reply: NotRequired[Any]
    error: NotRequired[dict[str, Any]]


class Output(TypedDict):
    """A piece of a task's answer. When `attempt` changes, the earlier pieces are void."""

    type: Literal["output"]
    attempt: int
    data: bytes


class Job(Work):
    type: Literal["job"]
    job_id: str
    name: NotRequired[str | None]
    command: NotRequired[str | list[str] | None]
    queue: str
    priority: int
    reason: NotRequired[str | None]
    exit_code: NotRequired[int | None]
    worker: NotRequired[str | None]
    gpus: list[int | str]
    attempts: list[dict[str, Any]]
    jobs: NotRequired[list[Job]]
    parent_id: NotRequired[str | None]
    variables: NotRequired[dict[str, str]]


class Artifact(TypedDict):
    path: str
    size: int
    left_at: NotRequired[str | None]
    mode: NotRequired[int]
    modified_at: NotRequired[str]
    link_to: NotRequired[str]


class ArtifactFolder(TypedDict):
    """An empty folder that a job has made, or a link to a folder."""

    path: str
    link_to: NotRequired[str]


class Allocation(TypedDict):
    job_id: str
    worker: str
    host: NotRequired[str | None]
    device_ids: list[int | str]
    cuda_env: dict[str, str]
    expires_at: str
