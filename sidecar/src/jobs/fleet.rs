//! The workers of the mesh: what each offers, as a lease.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use reach_schemas::{AgentId, CallerPattern, Seconds, WorkerView};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Jobs, board::Summary};
use crate::{
    bus::{BusError, Entry, Mirror, Replica, Store, StoreName},
    stored,
    telemetry::{JobsSnapshot, WorkerSnapshot},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub worker: WorkerView,
    /// The agents whose code it runs, beside operators'.
    pub allow: Vec<CallerPattern>,
    /// How long this entry holds, counted from its write.
    pub lasts: Seconds,
    pub tally: Tally,
}

/// What a worker has done since it started. It travels with the offer, as a worker need not be reachable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub started: u64,
    pub waited_ms: u64,
    /// Attempts by their outcome.
    pub ended: BTreeMap<String, u64>,
    /// Jobs that it settled as steward, before their first attempt.
    pub unstarted: BTreeMap<String, u64>,
}

impl Offer {
    pub fn allows(&self, agent: &AgentId) -> bool {
        self.allow.iter().any(|pattern| pattern.matches(agent))
    }
}

#[derive(Default)]
pub(super) struct Fleet(HashMap<String, (Arc<Offer>, Instant)>);

impl Replica for Fleet {
    fn apply(&mut self, entry: &Entry) {
        match stored::decode::<Arc<Offer>>(&entry.value) {
            Some(offer) => self.0.insert(entry.key().into(), (offer.clone(), entry.expiry(offer.lasts.0))),
            None => self.0.remove(entry.key()),
        };
    }
}

impl Jobs {
    async fn fleet(&self) -> Result<&Arc<Mirror<Fleet>>, BusError> {
        self.fleet.get_or_try_init(|| Mirror::start(Store::new(&self.bus, StoreName::Workers))).await
    }

    /// The live workers by name, as far as this process has heard.
    pub(super) async fn known_workers(&self) -> Result<Vec<Arc<Offer>>, BusError> {
        let fleet = self.fleet().await?.read();
        let live = fleet.0.values().filter(|(_, expiry)| *expiry > Instant::now());
        let mut offers: Vec<_> = live.map(|(offer, _)| offer.clone()).collect();
        offers.sort_by(|a, b| a.worker.name.cmp(&b.worker.name));
        Ok(offers)
    }

    /// Also those that have started or stopped a moment ago.
    pub async fn workers(&self) -> Result<Vec<Arc<Offer>>, BusError> {
        self.fleet().await?.catch_up().await?;
        self.known_workers().await
    }

    pub async fn publish_offer(&self, worker_id: u64, offer: Option<&Offer>) -> Result<(), BusError> {
        let (store, key) = (self.fleet().await?.store(), format!("{worker_id:016x}"));
        match offer {
            Some(offer) => store.put(&key, stored::encode(offer)).await.map(drop),
            None => store.delete(&key).await.map(drop),
        }
    }

    pub async fn snapshot(&self) -> Result<JobsSnapshot, BusError> {
        let (offers, (summary, _)) = tokio::try_join!(self.known_workers(), Summary::read(self.records.store()))?;
        // A queue's name is a caller's text until a worker serves it.
        let served = offers.iter().flat_map(|offer| &offer.worker.queues).map(|queue| queue.to_string());
        let mut queues: BTreeMap<_, _> =
            served.chain([String::new()]).map(|queue| (queue, (0, Duration::ZERO))).collect();
        for (name, backlog) in &summary.queues {
            let label = if queues.contains_key(name.as_str()) { name.to_string() } else { String::new() };
            let (waiting, oldest) = queues.entry(label).or_default();
            (*waiting, *oldest) = (*waiting + backlog.waiting, self.bus.now().since(backlog.oldest).max(*oldest));
        }
        let workers = offers.iter().map(|offer| WorkerSnapshot {
            name: offer.worker.name.to_string(),
            gpu_states: offer.worker.sites.iter().flat_map(|site| &site.gpus).map(|card| card.state).collect(),
            started: offer.tally.started,
            waited: Duration::from_millis(offer.tally.waited_ms),
            ended: offer.tally.ended.clone(),
            unstarted: offer.tally.unstarted.clone(),
        });
        Ok(JobsSnapshot {
            queues,
            running: summary.running,
            workers: workers.collect(),
            fill: self.files.room.fill().await,
        })
    }
}
