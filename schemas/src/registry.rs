//! Requests to the registry, and its answers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AgentId, CapabilityName, Manifest, MeshName, Seconds};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Registered {
    pub agent_id: AgentId,
    /// Names this registration. Registering again gives a new one and makes this one stale.
    pub lease_id: String,
    pub expires_in: Seconds,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Renewed {
    pub expires_in: Seconds,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeartbeatQuery {
    /// May be left out while this sidecar has only one instance of the agent.
    pub lease_id: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LeaveQuery {
    /// May be left out while this sidecar has only one instance of the agent.
    pub lease_id: Option<String>,
    /// Remove every instance of the agent from the mesh, so that its id is unknown again.
    #[serde(default)]
    pub forget: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AgentsQuery {
    /// Also list agents whose leases have expired.
    #[serde(default)]
    pub all: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Agents {
    pub agents: Vec<AgentView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AgentView {
    pub agent_id: AgentId,
    /// The best state among its instances.
    pub state: AgentState,
    /// Only its own tokens and operators can act as this id.
    #[serde(default)]
    pub protected: bool,
    /// It has no token, and a protected agent offers a capability with its id as the name.
    #[serde(default)]
    pub shadowed: bool,
    /// Without endpoints. Only the agent itself and operators see its access rules.
    pub manifest: Manifest,
    pub instances: Vec<InstanceView>,
    pub stats: Stats,
}

/// From best to worst.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AgentState {
    Live,
    /// Its lease holds, but it or its sidecar does not answer.
    Unreachable,
    /// It left, or its sidecar stopped. Calls wait for it to come back.
    Restarting,
    Expired,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct InstanceView {
    pub instance_id: String,
    pub state: AgentState,
    pub expires_in: Seconds,
    /// Whether the sidecar that answered serves this instance.
    pub local: bool,
    /// Only for a local instance, and only to a caller that may change it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Stats {
    pub calls: u64,
    /// Of recent calls, from 0 to 1; null before the first call.
    pub success_rate: Option<f64>,
    /// Of recent successful calls; null before the first.
    pub latency_ms: Option<f64>,
    /// From 1 to 5; null when nobody has rated it.
    pub rating: Option<f64>,
    pub in_flight: u64,
    /// The expected time to a good answer, from all of the above; null while nothing is known.
    pub expected_ms: Option<f64>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DiscoverQuery {
    /// A capability's name, a part of it, or a near spelling. Left out, everything is listed.
    pub capability: Option<String>,
    /// Words to look for in names, descriptions, tags and fields, in English or Chinese.
    pub q: Option<String>,
    /// Comma-separated fields that its input or output must all have.
    pub fields: Option<String>,
    /// Comma-separated tags that it or its agent must all have.
    pub tag: Option<String>,
    /// The most entries to return: 50 unless set.
    pub limit: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Discovered {
    /// Best first.
    pub agents: Vec<Provider>,
    /// How many more matched that this caller may not call.
    pub hidden: usize,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Provider {
    pub agent_id: AgentId,
    pub capability: CapabilityName,
    pub description: Option<String>,
    /// What a payload must meet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<Box<serde_json::Value>>,
    #[serde(rename = "match")]
    pub matched: Match,
    /// `1000 / (1000 + stats.expected_ms)`, or a half while nothing is known. Higher is better.
    pub score: f64,
    pub stats: Stats,
}

/// How a capability matched the search, from best to worst.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Match {
    Exact,
    Partial,
    Near,
    /// By `q` alone.
    Text,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ReadyQuery {
    /// Ready only if this sidecar's own agents answer too.
    #[serde(default)]
    pub agents: bool,
}

/// The answer to `GET /healthz` and `GET /readyz`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub status: String,
}

/// What `reach doctor` asks a sidecar.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub version: String,
    pub mesh: MeshName,
    /// Who the sidecar takes this caller for: an agent's id, `operator` or `anonymous`.
    pub caller: String,
    pub broker_connected: bool,
    pub broker_version: String,
}

/// What a link to the dashboard carries. It can be exchanged for a session once, within five minutes.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    pub code: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Session {
    /// Works at this sidecar like the token that asked for the link, for 7 days or until the sidecar stops.
    pub token: String,
}
