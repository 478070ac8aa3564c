//! Jobs: commands that a worker runs, with their logs and artifacts.

mod request;
mod workers;

use std::collections::BTreeMap;

pub use request::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use workers::*;

use crate::{AgentId, Name, RequestId, TaskId, TaskStatus, Timestamp, TraceId};

pub type JobId = TaskId;
pub type BundleId = TaskId;

/// The largest bundle, and the largest artifact, in bytes.
pub const LARGEST_FILE: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobType {
    Job,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobView {
    #[serde(rename = "type")]
    pub kind: JobType,
    pub job_id: JobId,
    pub name: Option<String>,
    pub status: TaskStatus,
    /// Why it waits; or the outcome that it ended with, a colon, and the cause.
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    /// Where it runs or last ran.
    pub worker: Option<Name>,
    pub gpus: Vec<DeviceId>,
    /// Null for an allocation.
    pub command: Option<Command>,
    pub queue: Name,
    pub priority: i32,
    pub sender: String,
    pub request_id: RequestId,
    pub trace_id: TraceId,
    pub created_at: Timestamp,
    pub settled_at: Option<Timestamp>,
    pub attempts: Vec<AttemptView>,
    /// The sweep that it belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<JobId>,
    /// Its values in that sweep.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, Scalar>,
    /// The jobs of a sweep. Lists leave them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<JobView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AttemptView {
    pub attempt: u32,
    pub worker: Name,
    pub sandbox: SandboxKind,
    /// The SSH host.
    pub host: Option<String>,
    pub gpus: Vec<DeviceId>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// Null while it runs.
    pub outcome: Option<JobOutcome>,
    pub exit_code: Option<i32>,
    /// What the fixer changed after this attempt, as a unified diff. Lists leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff: Option<String>,
}

/// How a job or one of its attempts ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobOutcome {
    Succeeded,
    /// The command ended with a code other than 0.
    Failed,
    Timeout,
    Cancelled,
    WorkerLost,
    /// Its worker gave it up for another to run. This costs no attempt.
    HandedBack,
    /// The command never started.
    SetupFailed,
    Expired,
    DependencyFailed,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobsQuery {
    pub status: Option<TaskStatus>,
    pub queue: Option<Name>,
    /// For operators: only this agent's.
    pub sender: Option<AgentId>,
    /// The most jobs on a page: 50 unless set, 1,000 at most.
    pub limit: Option<usize>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobPage {
    /// The one that changed last comes first.
    pub jobs: Vec<JobView>,
    /// Null on the last page. A page before the last can be short, or even empty.
    pub next_cursor: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogsQuery {
    /// Go on until the job has ended.
    #[serde(default)]
    pub follow: bool,
    /// Only this attempt's log. Otherwise all, one after the other.
    pub attempt: Option<u32>,
    /// Skip this many bytes, to resume.
    pub offset: Option<u64>,
    /// Start this many bytes before the end of the latest attempt's log.
    pub tail: Option<u64>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Artifacts {
    pub artifacts: Vec<Artifact>,
    /// The empty folders, and the links to folders, that it has made.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub folders: Vec<ArtifactFolder>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactFolder {
    pub path: String,
    /// For a link: the folder that it leads to, written like `path`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_to: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    pub path: String,
    pub size: u64,
    /// For a file that could not be stored: where it lies, as `HOST:PATH`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_at: Option<String>,
    /// Its permission bits, such as 493 for the octal 755.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modified_at: Option<Timestamp>,
    /// For a link to another artifact: that one's `path`. Fetching the link gives the same bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_to: Option<String>,
}

/// The answer to `POST /v1/bundles`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Bundle {
    /// The value for a job's `bundle`.
    pub bundle_id: BundleId,
    pub size: u64,
    pub files: u64,
}
