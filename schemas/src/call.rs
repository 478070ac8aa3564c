//! Calls and their replies.

use std::{fmt::Display, num::NonZeroU32, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use crate::{AgentId, CallerPattern, CapabilityName, RequestId, Seconds, TaskId, TraceId};

/// The body of `POST /v1/route`. Without `payload`, also the query of `POST /v1/call`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CallRequest")]
#[serde(bound(deserialize = "Json: Deserialize<'de>"))]
#[serde(deny_unknown_fields, expecting = "an object with `target` or `capability`, and `payload`")]
pub struct CallRequest<Json = Box<RawValue>> {
    /// The agent to call.
    #[serde(alias = "target_agent_id", skip_serializing_if = "Option::is_none")]
    pub target: Option<AgentId>,
    /// What to ask for. Without `target`, a provider of exactly this name is picked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capability: Option<CapabilityName>,
    /// Only these agents may get the call: ids, or prefixes such as `team-*`. A list, or comma-separated text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub providers: Option<AgentList<CallerPattern>>,
    /// Who is calling. With a token it must be the token's agent; without one it is only a claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sender: Option<AgentId>,
    /// Any JSON. The agent gets these very bytes.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub payload: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// Makes the call a recorded one: a repeat gets the same result, not a second run. Also the `Idempotency-Key` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<RequestId>,
    /// How long the caller waits. Default: the agent's `timeout`, else 60 s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Seconds>,
    /// How long one run of a recorded call may take. Default: the agent's `run_timeout`, else 1 h.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_timeout: Option<Seconds>,
    /// How long a recorded call waits for its agent: 24 h unless set, 7 days at most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_in: Option<Seconds>,
    /// How many runs a recorded call gets when they are cut short: 5 unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<NonZeroU32>,
    /// Deliver the finished task to the sender's own endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<TraceId>,
    /// How many calls led to this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hops: Option<u32>,
    /// The agents on the chain so far: a list, or comma-separated text as in `Reach-Chain`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub visited_agents: Option<AgentList>,
    /// The longest chain allowed below this call: 8 unless set, 32 at most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_hops: Option<u32>,
    /// The most calls in the whole tree, this one included: 1,000 unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_calls: Option<NonZeroU32>,
}

impl<Json> CallRequest<Json> {
    /// The fields, and apart from them the payload.
    pub fn split(self) -> (CallRequest<()>, Option<Json>) {
        let fields = CallRequest {
            target: self.target,
            capability: self.capability,
            providers: self.providers,
            sender: self.sender,
            payload: None,
            mode: self.mode,
            request_id: self.request_id,
            timeout: self.timeout,
            run_timeout: self.run_timeout,
            expires_in: self.expires_in,
            max_attempts: self.max_attempts,
            callback: self.callback,
            trace_id: self.trace_id,
            hops: self.hops,
            visited_agents: self.visited_agents,
            max_hops: self.max_hops,
            max_calls: self.max_calls,
        };
        (fields, self.payload)
    }
}

/// Keeps a JSON `null` apart from a missing field.
pub(crate) fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Wait for the answer.
    Sync,
    /// Store the call, answer 202, and deliver it at least once.
    Async,
}

/// Agent ids or patterns of them, as a list or as comma-separated text.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(rename = "{T}List", extend("type" = ["array", "string"]))]
pub struct AgentList<T = AgentId>(pub Vec<T>);

impl<T: Display> Serialize for AgentList<T> {
    /// As text, which fits both a body and a query.
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let items: Vec<_> = self.0.iter().map(T::to_string).collect();
        serializer.serialize_str(&items.join(","))
    }
}

impl<'de, T: FromStr<Err = String>> Deserialize<'de> for AgentList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a list of agent ids")]
        enum Written {
            List(Vec<String>),
            Text(String),
        }

        let items: Result<_, String> = match Written::deserialize(deserializer)? {
            Written::List(items) => items.iter().map(|item| item.parse()).collect(),
            Written::Text(items) => items.split_terminator(',').map(|item| item.trim().parse()).collect(),
        };
        items.map(Self).map_err(serde::de::Error::custom)
    }
}

/// The answer to a sync call through `/v1/route`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Reply")]
pub struct Reply<Json = Box<RawValue>> {
    #[serde(rename = "type")]
    pub kind: ReplyType,
    pub status: ReplyStatus,
    /// The agent that answered.
    pub agent: AgentId,
    pub request_id: RequestId,
    pub trace_id: TraceId,
    /// For a recorded call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_id: Option<TaskId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_encoding: Option<ReplyEncoding>,
    /// The agent's JSON untouched. Text becomes a string, an empty body `null`, other bytes base64.
    pub reply: Json,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplyType {
    Reply,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplyStatus {
    Delivered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplyEncoding {
    Base64,
}
