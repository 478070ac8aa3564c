//! The figures and ratings that sidecars share through a bucket.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::future::join_all;
use reach_schemas::{AgentId, CapabilityName};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Figures, Local, Ranking, Ratings, Standing};
use crate::{
    bus::{BusError, Entry, Replica, key_token},
    registry::{InstanceId, lease_key, parse_lease_key},
    stored,
};

const SHARE_INTERVAL: Duration = Duration::from_millis(500);
const MOST_SHARED_AT_ONCE: usize = 100;

/// The figures of an instance that is gone are dropped after this long.
const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);

/// What an instance's own sidecar has measured of one capability.
#[derive(Clone, Serialize, Deserialize)]
pub struct Measured {
    pub capability: Option<CapabilityName>,
    pub figures: Figures,
    pub in_flight: u32,
}

#[derive(Serialize, Deserialize)]
struct StoredFigures {
    pub capabilities: Vec<Measured>,
}

#[derive(Serialize, Deserialize)]
struct StoredRatings {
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

const FIGURES: &str = "figures.";

fn ratings_key(agent: &AgentId) -> String {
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

impl Reputation {
    pub fn measured(&self, instance: InstanceId, capability: Option<&CapabilityName>) -> Option<&Measured> {
        let (_, all) = self.instances.iter().find(|(id, _)| *id == instance)?;
        all.iter().find(|measured| measured.capability.as_ref() == capability)
    }

    pub fn ratings_of(&self, capability: Option<&CapabilityName>) -> Ratings {
        self.ratings
            .iter()
            .find(|(name, _)| name.as_ref() == capability)
            .map(|(_, ratings)| *ratings)
            .unwrap_or_default()
    }
}

impl Ranking {
    pub(super) async fn share_while_there_is_news(self: Arc<Self>) {
        loop {
            self.has_news.notified().await;
            sleep(SHARE_INTERVAL).await;
            self.bus.until_connected().await;
            self.share().await;
        }
    }

    /// Writes the figures that have waited longest.
    pub async fn share(&self) {
        let due: Vec<_> = {
            let Local { standings, unshared } = &mut *self.local.lock();
            if unshared.len() > MOST_SHARED_AT_ONCE {
                self.has_news.notify_one();
            }
            let due = unshared.drain(..unshared.len().min(MOST_SHARED_AT_ONCE)).map(|(agent, instance)| {
                // What was measured before a restart stays, also for a capability that has had no call since.
                let shared = self
                    .shared
                    .read()
                    .0
                    .get(&agent)
                    .and_then(|known| known.instances.iter().find(|(id, _)| *id == instance).cloned());
                let mut capabilities = shared.map(|(_, all)| all).unwrap_or_default();
                capabilities.iter_mut().for_each(|measured| measured.in_flight = 0);
                for Standing { capability, figures, serving, .. } in
                    standings.get(&agent).into_iter().flatten().filter(|each| each.instance == instance)
                {
                    capabilities.retain(|measured| measured.capability != *capability);
                    capabilities.push(Measured {
                        capability: capability.clone(),
                        figures: *figures,
                        in_flight: *serving,
                    });
                }
                ([FIGURES, &lease_key(&agent, instance)].concat(), stored::encode(&StoredFigures { capabilities }))
            });
            due.collect()
        };
        // A lost write is made good by the next.
        join_all(due.iter().map(|(key, figures)| self.shared.store().put(key, figures.clone()))).await;
    }

    pub async fn rate(&self, agent: &AgentId, capability: Option<&CapabilityName>, stars: u8) -> Result<(), BusError> {
        let (store, key) = (self.shared.store(), ratings_key(agent));
        loop {
            let found = store.get(&key).await?;
            let stored = found.as_ref().and_then(|found| stored::decode::<StoredRatings>(&found.value));
            let known = Reputation {
                ratings: stored.map(|stored| stored.capabilities).unwrap_or_default(),
                instances: Vec::new(),
            };
            let (Ratings { count, sum }, mut capabilities) = (known.ratings_of(capability), known.ratings);
            capabilities.retain(|(name, _)| name.as_ref() != capability);
            capabilities.push((capability.cloned(), Ratings { count: count + 1, sum: sum + u64::from(stars) }));
            let value = stored::encode(&StoredRatings { agent: agent.clone(), capabilities });
            match store.replace(&key, found.map_or(0, |found| found.revision), value).await {
                Err(BusError::Conflict) => {}
                written => return self.shared.reach(written?).await,
            }
        }
    }

    /// Deletes the figures of instances that are gone, once they are too old to matter.
    pub async fn remove_old_figures(&self) -> Result<(), BusError> {
        let (cutoff, mut old) = (self.bus.now().before(KEPT_FOR), Vec::new());
        {
            let directory = self.registry.directory();
            for (agent, reputation) in &self.shared.read().0 {
                let is_old = |(id, all): &&(InstanceId, Vec<Measured>)| {
                    directory.instance(agent, *id).is_none()
                        && all.iter().all(|measured| measured.figures.updated < cutoff)
                };
                old.extend(
                    reputation
                        .instances
                        .iter()
                        .filter(is_old)
                        .map(|(id, _)| [FIGURES, &lease_key(agent, *id)].concat()),
                );
            }
        }
        for key in old {
            self.shared.store().delete(&key).await?;
        }
        Ok(())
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
