//! The stored entry for one instance of an agent.

use std::{fmt, sync::Arc};

use reach_schemas::{AgentId, AgentState, Manifest, Seconds};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    access::Provenance,
    bus::{SidecarId, key_token, name_in_key},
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
    /// Whether the registrant proved its right to the id.
    pub verified: bool,
    pub places: Vec<Place>,
    pub manifest: Arc<Manifest>,
}

impl Lease {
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
#[derive(Debug)]
pub struct Instance {
    pub id: InstanceId,
    pub lease: Lease,
    pub revision: u64,
    pub expires_at: Instant,
}

impl Instance {
    pub fn manifest(&self) -> &Manifest {
        &self.lease.manifest
    }

    pub fn agent(&self) -> &AgentId {
        &self.manifest().agent.id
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
            "provenance":"loopback","verified":true,"places":[{"server":1,"path":2}],"manifest":{"schema_version":1,
            "agent":{"id":"a.b","endpoint":"http://127.0.0.1:1/","max_concurrency":256,"reentrant":false,
            "restart_grace":15},"capabilities":[{"name":"add"}],"allow_scope":{"callers":["c-*"]},"ttl":300}}"#;
        let lease: Lease = crate::stored::decode(stored).unwrap();
        assert_eq!((lease.presence, lease.lasts.0.as_millis()), (Presence::Down, 12_500));
        assert!(lease.manifest.has_access_rule());
        assert_eq!(parse_lease_key("a=b.00000000000000ff"), Some((lease.manifest.agent.id.clone(), InstanceId(255))));
    }
}
