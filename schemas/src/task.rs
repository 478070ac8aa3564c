//! Tasks: the records of async calls, and of sync calls with a `request_id`.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::{
    AgentId, CapabilityName, Error, ErrorCode, ReplyEncoding, RequestId, Seconds, Timestamp, TraceId, name::ParsedText,
    strict::quoted,
};

/// 128 bits that cannot be guessed, as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId(pub u128);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for TaskId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bits = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
        bits.map(Self).ok_or_else(|| format!("{} is not an id, which has 32 hexadecimal digits", quoted(text)))
    }
}

impl Serialize for TaskId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.to_be_bytes().serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for TaskId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_str(ParsedText::new("id")),
            false => Deserialize::deserialize(deserializer).map(u128::from_be_bytes).map(Self),
        }
    }
}

impl JsonSchema for TaskId {
    fn schema_name() -> Cow<'static, str> {
        "TaskId".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^[0-9a-f]{32}$"})
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr, strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TaskStatus {
    Queued,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl TaskStatus {
    pub fn is_settled(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskType {
    Task,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TaskView {
    #[serde(rename = "type")]
    pub kind: TaskType,
    pub task_id: TaskId,
    pub status: TaskStatus,
    /// Runs started so far. The agent sees this number as `Reach-Attempt`.
    pub attempts: u32,
    /// The agent that it waits for, runs at or ran at.
    pub agent: AgentId,
    pub capability: Option<CapabilityName>,
    pub sender: String,
    pub request_id: RequestId,
    pub trace_id: TraceId,
    pub created_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settled_at: Option<Timestamp>,
    /// The latest runs that were cut short.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub setbacks: Vec<Setback>,
    /// Of a task that succeeded. Lists leave it out.
    #[serde(default, deserialize_with = "crate::call::present", skip_serializing_if = "Option::is_none")]
    pub reply: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_encoding: Option<ReplyEncoding>,
    /// Of a task that failed or was cancelled.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<crate::ErrorBody>")]
    pub error: Option<Error>,
}

/// Why one attempt came to nothing.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Setback {
    pub attempt: u32,
    pub agent: AgentId,
    pub code: ErrorCode,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TaskQuery {
    /// Answer when the task settles, or after this long.
    pub wait: Option<Seconds>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TasksQuery {
    pub status: Option<TaskStatus>,
    /// Only the task that the caller made with this key.
    pub request_id: Option<RequestId>,
    /// With `request_id`: the name under which an operator made that call.
    pub sender: Option<AgentId>,
    /// The most tasks on a page: 50 unless set, 1,000 at most.
    pub limit: Option<usize>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TaskPage {
    /// Unsettled tasks, then settled ones from the newest back.
    pub tasks: Vec<TaskView>,
    /// Null on the last page. A page before the last can be short, or even empty.
    pub next_cursor: Option<String>,
}
