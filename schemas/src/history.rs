//! The call log, traces and ratings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AgentId, CapabilityName, JobId, Seconds, Setback, TaskId, Timestamp, TraceId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EntryKind {
    Call,
    /// A request that was turned away for who sent it, before it could become a call.
    Refusal,
    Register,
    Leave,
    Forget,
    IssueToken,
    RevokeToken,
    Job,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallEntry {
    pub kind: EntryKind,
    pub call_id: String,
    /// The call that its sender was serving.
    pub parent_id: Option<String>,
    pub trace_id: TraceId,
    pub started_at: Timestamp,
    /// Null until it has ended.
    pub duration_ms: Option<f64>,
    pub sender: String,
    pub sender_verified: bool,
    pub agent: Option<AgentId>,
    pub capability: Option<CapabilityName>,
    /// `ok`, `queued`, `running`, or an error's code.
    pub outcome: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_id: Option<TaskId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_id: Option<JobId>,
    /// The latest attempts that came to nothing, each with its cause.
    pub setbacks: Vec<Setback>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CallsQuery {
    #[serde(default)]
    pub failed: bool,
    /// Also list registrations and token changes.
    #[serde(default)]
    pub events: bool,
    /// Only calls that went to this agent, or were tried there.
    pub agent: Option<AgentId>,
    /// For operators: only this verified caller's.
    pub sender: Option<AgentId>,
    /// How far back to look: 7 days unless set.
    pub since: Option<Seconds>,
    /// The most calls on a page: 50 unless set, 1,000 at most.
    pub limit: Option<usize>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallPage {
    /// Calls that have ended, newest first.
    pub calls: Vec<CallEntry>,
    /// Null on the last page. A page before the last can be short, or even empty.
    pub next_cursor: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TraceQuery {
    /// For operators, when several callers chose this id: whose trace is meant. An id, `operator` or `anonymous`.
    pub sender: Option<AgentId>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Trace {
    pub trace_id: TraceId,
    pub cancelled: bool,
    /// In the order of their starts. `parent_id` makes them a tree.
    pub calls: Vec<CallEntry>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rating {
    pub task_id: TaskId,
    #[schemars(range(min = 1, max = 5))]
    pub rating: u8,
}
