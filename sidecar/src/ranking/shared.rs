//! The figures and ratings that sidecars share through a bucket.

use foldhash::HashMap;
use reach_schemas::{AgentId, CapabilityName};
use serde::{Deserialize, Serialize};

use super::{Figures, Ratings};
use crate::{
    bus::{Entry, Replica, key_token},
    registry::{InstanceId, parse_lease_key},
    stored,
};

/// What an instance's own sidecar has measured of one capability.
#[derive(Clone, Serialize, Deserialize)]
pub struct Measured {
    pub capability: Option<CapabilityName>,
    pub figures: Figures,
    pub in_flight: u32,
}

#[derive(Serialize, Deserialize)]
pub struct StoredFigures {
    pub capabilities: Vec<Measured>,
}

#[derive(Serialize, Deserialize)]
pub struct StoredRatings {
    pub agent: AgentId,
    pub capabilities: Vec<(Option<CapabilityName>, Ratings)>,
}

#[derive(Default)]
pub struct Reputation {
    pub instances: Vec<(InstanceId, Vec<Measured>)>,
    pub ratings: Vec<(Option<CapabilityName>, Ratings)>,
}

#[derive(Default)]
pub struct Shared(pub HashMap<AgentId, Reputation>);

pub const FIGURES: &str = "figures.";

pub fn ratings_key(agent: &AgentId) -> String {
    format!("ratings.{}", key_token(agent.as_str()))
}

impl Replica for Shared {
    fn apply(&mut self, entry: &Entry) {
        if let Some((agent, instance)) = entry.key().strip_prefix(FIGURES).and_then(parse_lease_key) {
            let instances = &mut self.0.entry(agent).or_default().instances;
            instances.retain(|(id, _)| *id != instance);
            instances
                .extend(stored::decode(&entry.value).map(|StoredFigures { capabilities }| (instance, capabilities)));
        } else if let Some(StoredRatings { agent, capabilities }) = stored::decode(&entry.value) {
            self.0.entry(agent).or_default().ratings = capabilities;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_entries_open() {
        let figures = br#"{"v":1,"capabilities":[{"capability":"add","in_flight":2,
            "figures":{"calls":9,"failure_rate":0.5,"latency_ms":12.0,"weight":4.0,"updated":1798896000000}}]}"#;
        assert_eq!(stored::decode::<StoredFigures>(figures).unwrap().capabilities[0].figures.calls, 9);
        let ratings = br#"{"v":1,"agent":"a","capabilities":[["add",{"count":2,"sum":9}]]}"#;
        assert_eq!(stored::decode::<StoredRatings>(ratings).unwrap().capabilities[0].1.mean(), Some(4.5));
    }
}
