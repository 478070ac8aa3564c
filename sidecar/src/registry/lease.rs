//! The stored entry for one instance of an agent.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use parking_lot::Mutex;
use reach_schemas::{AgentId, AgentState, CapabilityName, Manifest, Result, Seconds};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::blurb::Blurb;
use crate::{
    access::{Provenance, Trust},
    bus::{SidecarId, key_token, name_in_key},
    call::InputSchema,
};

/// One agent at one endpoint of one sidecar. It stays the same when that sidecar restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InstanceId(pub u64);

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    pub lease_id: String,
    pub presence: Presence,
    /// How long it holds, counted from its write.
    pub lasts: Seconds,
    pub sidecar: SidecarId,
    /// The sidecar's data folder and address, by which it finds its agents after a restart.
    pub home: u64,
    pub provenance: Provenance,
    pub registrant: Trust,
    pub places: Vec<Place>,
    pub manifest: Arc<Manifest>,
}

impl Lease {
    pub fn is_verified(&self) -> bool {
        self.registrant != Trust::Unverified
    }

    /// Whether nobody may take its id without a token.
    pub fn needs_protection(&self) -> bool {
        self.registrant == Trust::Agent || self.provenance == Provenance::File || self.manifest.has_access_rule()
    }

    /// Whether calls to this lease would reach the agent of `owner` under another id, and so around its rules.
    pub fn is_alias_of(&self, owner: &Self) -> bool {
        // Many servers ignore the path, so without a token all of a guarded agent's server is off limits.
        let any_path = !self.is_verified() && owner.manifest.has_access_rule();
        self.registrant != Trust::Operator
            && self.places.iter().any(|ours| {
                owner.places.iter().any(|theirs| ours.server == theirs.server && (any_path || ours.path == theirs.path))
            })
            && self.manifest.agent.id != owner.manifest.agent.id
    }

    /// Whether it is on the server of an agent with rules, which may ignore the path and checks no secret.
    pub fn is_way_around(&self, owner: &Self) -> bool {
        let is_guarded_by_rules_alone = owner.manifest.has_access_rule() && owner.manifest.agent.secret.is_none();
        self.registrant != Trust::Operator
            && is_guarded_by_rules_alone
            && self.manifest.agent.id != owner.manifest.agent.id
            && self.places.iter().any(|ours| owner.places.iter().any(|theirs| ours.server == theirs.server))
    }

    /// Whether its sidecar renews it while the agent answers. Otherwise the agent sends heartbeats.
    pub fn is_renewed_by_sidecar(&self) -> bool {
        self.provenance == Provenance::File || self.manifest.agent.health.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Live,
    /// It or its sidecar did not answer. It is tried only when nothing else is left.
    Down,
    /// Its sidecar is stopping, and takes only calls that belong to one in progress.
    Draining,
    /// Its sidecar has stopped, and will take it back at its next start.
    Stopped,
    Left,
    /// Removed from outside. The entry stays only to tell its sidecar so.
    Forgotten,
}

impl Presence {
    pub fn may_take_calls(self) -> bool {
        matches!(self, Self::Live | Self::Down | Self::Draining)
    }
}

/// Hashes of an endpoint, by which two spellings of it compare equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub server: u64,
    pub path: u64,
}

/// A lease as the mirror holds it.
pub struct Instance {
    pub id: InstanceId,
    pub lease: Lease,
    pub revision: u64,
    pub expires_at: Instant,
    /// Compiled when first needed, which is only for async calls.
    pub(super) schemas: Mutex<Vec<Arc<InputSchema>>>,
    pub(super) blurbs: OnceLock<Box<[Blurb]>>,
}

impl Instance {
    pub fn manifest(&self) -> &Manifest {
        &self.lease.manifest
    }

    pub fn agent(&self) -> &AgentId {
        &self.manifest().agent.id
    }

    /// One for each capability, made by the first search that reads them.
    pub fn blurbs(&self) -> &[Blurb] {
        let Manifest { agent, capabilities, .. } = self.manifest();
        self.blurbs.get_or_init(|| capabilities.iter().map(|capability| Blurb::of(agent, capability)).collect())
    }

    /// Checks a payload as the instance's own sidecar will.
    pub async fn check_payload(&self, capability: &CapabilityName, payload: &Bytes) -> Result<()> {
        let Some(written) =
            self.manifest().capability(capability.as_str()).and_then(|found| found.input_schema.as_ref())
        else {
            return Ok(());
        };
        let known = self.schemas.lock().iter().find(|schema| schema.capability == *capability).cloned();
        let schema = match known {
            Some(schema) => schema,
            None => {
                InputSchema::compile(capability, written).inspect(|schema| self.schemas.lock().push(schema.clone()))?
            }
        };
        schema.check(payload).await
    }

    pub fn is_live(&self, now: Instant) -> bool {
        self.state(now) == AgentState::Live
    }

    pub fn state(&self, now: Instant) -> AgentState {
        match self.lease.presence {
            _ if now >= self.expires_at => AgentState::Expired,
            Presence::Live => AgentState::Live,
            Presence::Down => AgentState::Unreachable,
            Presence::Draining | Presence::Stopped | Presence::Left => AgentState::Restarting,
            Presence::Forgotten => AgentState::Expired,
        }
    }
}

pub fn lease_key(agent: &AgentId, instance: InstanceId) -> String {
    format!("{}.{instance}", key_token(agent.as_str()))
}

pub fn parse_lease_key(key: &str) -> Option<(AgentId, InstanceId)> {
    let (agent, instance) = key.split_once('.')?;
    Some((name_in_key(agent).parse().ok()?, InstanceId(u64::from_str_radix(instance, 16).ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_lease_opens() {
        let stored = br#"{"v":1,"lease_id":"l","presence":"down","lasts":12.5,"sidecar":7,"home":8,
            "provenance":"loopback","registrant":"Agent","places":[{"server":1,"path":2}],"manifest":{"schema_version":1,
            "agent":{"id":"a.b","endpoint":"http://127.0.0.1:1/","max_concurrency":256,"reentrant":false,
            "restart_grace":15},"capabilities":[{"name":"add"}],"allow_scope":{"callers":["c-*"]},"ttl":300}}"#;
        let lease: Lease = crate::stored::decode(stored).unwrap();
        assert_eq!((lease.presence, lease.lasts.0.as_millis()), (Presence::Down, 12_500));
        assert!(lease.manifest.has_access_rule());
        assert_eq!(parse_lease_key("a=b.00000000000000ff"), Some((lease.manifest.agent.id.clone(), InstanceId(255))));
    }
}
