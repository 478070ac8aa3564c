//! Pointers: the messages that say an agent has a task to look at.
//!
//! Every unsettled task that anyone was promised has one. The record decides what a pointer means, so a duplicate
//! or a stale one does no harm.

use std::time::Duration;

use bytes::Bytes;
use reach_schemas::AgentId;
use serde::{Deserialize, Serialize};
use tokio::{sync::broadcast, time::Instant};

use super::{Content, Record, SHARDS, State, Tasks};
use crate::{
    bus::{BusError, Puller, ServerTime, Store, key_token, name_in_key},
    digest::digest,
    ledger::behind,
    stored,
    telemetry::Written,
};

/// The topic of notices that an agent has work.
pub const WORK: &str = "work";

/// Listeners keep looking for longer than this after a notice.
pub const NOTICE_INTERVAL: Duration = Duration::from_millis(500);

/// A pointer carries a payload up to this size, which spares the worker a read.
const LARGEST_CARRIED: usize = 4096;

/// The record as it was when the pointer was published.
#[derive(Serialize, Deserialize)]
pub struct Pointer {
    pub record: Record,
    is_whole: bool,
}

/// A pointer where it lies in its queue.
pub struct Lying {
    pub pointer: Pointer,
    pub revision: u64,
}

/// What the holder of a pointer has to do.
pub enum Duty {
    /// Once this says that the task, if it has settled, is in the index.
    Discard(Written),
    /// Somebody claims to run it. Take over if they have died.
    Watch(Record),
    /// The same, but an older pointer does that already, so one sign of life is enough to discard this one.
    Check(Record),
    Offer(Record),
}

pub fn shard_of(agent: &AgentId) -> usize {
    digest(&[agent.as_str().as_bytes()]) as usize % SHARDS
}

impl Pointer {
    pub fn decode(value: &[u8]) -> Option<Self> {
        stored::unpack(value)
    }
}

impl Tasks {
    pub(super) fn queue_of(&self, agent: &AgentId) -> &Store {
        &self.queues[shard_of(agent)]
    }

    /// Publishes a pointer, and returns its revision.
    pub(super) async fn enqueue(&self, record: &Record) -> Result<u64, BusError> {
        let mut pointer = Pointer { record: record.clone(), is_whole: true };
        if matches!(&record.payload, Some(Content::Inline(payload)) if payload.len() > LARGEST_CARRIED) {
            (pointer.record.value.payload, pointer.is_whole) = (None, false);
        }
        let agent = &record.agent;
        // Before the write, whose answer then shows that the notice has arrived; and after it, if it took long.
        self.announce_work_if_due(agent).await;
        let revision = self.queue_of(agent).put(&key_token(agent.as_str()), stored::pack(&pointer)).await?;
        self.announce_work_if_due(agent).await;
        Ok(revision)
    }

    async fn announce_work_if_due(&self, agent: &AgentId) {
        if self.is_notice_due(agent) {
            let _ = self.own_notices.send(agent.clone());
            Box::pin(self.announce_work(agent)).await;
        }
    }

    pub async fn announce_work(&self, agent: &AgentId) {
        self.bus.announce(WORK, Bytes::copy_from_slice(agent.as_str().as_bytes())).await;
    }

    /// The agents for which this process queues tasks.
    pub fn own_notices(&self) -> broadcast::Receiver<AgentId> {
        self.own_notices.subscribe()
    }

    fn is_notice_due(&self, agent: &AgentId) -> bool {
        let (since, announced) = &mut *self.announced.lock();
        if since.elapsed() > NOTICE_INTERVAL {
            *since = Instant::now();
            announced.clear();
        }
        announced.insert(agent.clone())
    }

    pub async fn puller(&self, agent: &AgentId) -> Result<Puller, BusError> {
        self.queue_of(agent).puller(&key_token(agent.as_str())).await
    }

    /// The agents of a shard that have pointers, and how many; and when its oldest was published.
    pub async fn depths(&self, shard: usize) -> Result<(Vec<(AgentId, u64)>, Option<ServerTime>), BusError> {
        let counts = self.queues[shard].counts(">").await?.into_iter();
        let depths: Vec<_> = counts.filter_map(|(key, count)| Some((name_in_key(&key).parse().ok()?, count))).collect();
        let oldest = if depths.is_empty() { None } else { self.queues[shard].next(0, ">").await? };
        Ok((depths, oldest.map(|oldest| oldest.time)))
    }

    /// The first pointer from revision `from` on in a shard, or only among those of `agent`.
    pub async fn pointer_from(
        &self,
        shard: usize,
        agent: Option<&AgentId>,
        mut from: u64,
    ) -> Result<Option<Lying>, BusError> {
        let filter = agent.map_or(">".into(), |agent| key_token(agent.as_str()));
        while let Some(found) = self.queues[shard].next(from, &filter).await? {
            match Pointer::decode(&found.value) {
                Some(pointer) => return Ok(Some(Lying { pointer, revision: found.revision })),
                None => from = found.revision + 1,
            }
        }
        Ok(None)
    }

    /// Whether an unsettled task of a caller with a token is in the agent's queue.
    pub async fn has_verified_work(&self, agent: &AgentId) -> Result<bool, BusError> {
        let mut from = 0;
        while let Some(Lying { pointer, revision }) = self.pointer_from(shard_of(agent), Some(agent), from).await? {
            if pointer.record.owner().is_verified()
                && self.load(pointer.record.id()).await?.is_some_and(|task| !task.is_settled())
            {
                return Ok(true);
            }
            from = revision + 1;
        }
        Ok(false)
    }

    pub async fn discard(&self, lying: &Lying) -> Result<(), BusError> {
        self.queue_of(&lying.pointer.record.agent).remove(lying.revision).await
    }

    /// Finishes whatever the pointer's last holder may have left undone, and says what remains.
    ///
    /// With `trust_copy`, a queued task is offered without a read. The claim then fails if the copy was stale.
    pub async fn duty(&self, pointer: &Pointer, revision: u64, trust_copy: bool) -> Result<Duty, BusError> {
        let copy = &pointer.record;
        let is_fresh = matches!(copy.state, State::Queued { .. }) && !copy.is_overdue(self.bus.now());
        if trust_copy && pointer.is_whole && is_fresh {
            return Ok(Duty::Offer(copy.clone()));
        }
        Box::pin(self.duty_by_record(copy, revision)).await
    }

    async fn duty_by_record(&self, copy: &Record, revision: u64) -> Result<Duty, BusError> {
        let Some(record) = self.current(copy.id()).await? else { return Ok(Duty::Discard(Written::needless())) };
        let task = &record.value;
        Ok(match task.state {
            _ if record.revision < copy.revision => return Err(behind()),
            State::Settled { .. } => Duty::Discard(self.follow_up(task).await?),
            _ if task.generation != copy.generation => {
                self.secure(record, None).await?;
                Duty::Discard(Written::needless())
            }
            State::Running { .. } if task.pointer.is_some_and(|oldest| oldest < revision) => Duty::Check(record),
            State::Running { .. } => Duty::Watch(record),
            State::Queued { .. } => Duty::Offer(record),
        })
    }
}
