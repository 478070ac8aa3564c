//! Recorded calls: their records, queues, claims and results. docs/architecture.md has the rules that keep them safe.

mod blobs;
mod callback;
mod claim;
mod events;
mod listing;
mod output;
mod queue;
mod records;
mod retention;
mod secure;
mod task;
mod view;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

pub use crate::bus::SHARDS;
use bytes::Bytes;
pub use callback::Callback;
pub use claim::{Claim, Ended};
pub use events::{Event, Follower, Position};
use foldhash::HashSet;
#[cfg(test)]
pub use listing::Cursor;
pub use listing::{Selection, bad_cursor};
pub use output::{Received, result_lost};
use parking_lot::Mutex;
pub use queue::{Duty, Lying, NOTICE_INTERVAL, Pointer, WORK, shard_of};
use reach_schemas::{AgentId, ErrorCode, RequestId, Result, TaskId};
pub use records::{Record, Update, not_found};
pub use task::*;
use tokio::{sync::broadcast, time::Instant};

use crate::{
    access::{Sender, Tokens},
    bus::{Bus, BusError, Store, StoreName},
    digest::digest,
    ledger::{Ledger, Shelf},
    telemetry::{
        CallLog, Journal, Metrics, Written,
        spans::{self, SpanKind},
    },
};

pub const DEFAULT_EXPIRY: Duration = Duration::from_secs(86_400);
pub const DEFAULT_MAX_ATTEMPTS: u32 = 5;

pub struct Tasks {
    bus: Bus,
    tokens: Arc<Tokens>,
    metrics: Arc<Metrics>,
    log: Arc<CallLog>,
    records: Ledger<Task>,
    blobs: Shelf,
    queues: [Store; SHARDS],
    /// Each settled task and its generation, under its status and owner.
    settled: Arc<Journal<(TaskId, u32)>>,
    /// The agents whose work was announced lately, and since when.
    announced: Mutex<(Instant, HashSet<AgentId>)>,
    /// The same for this process, which must know of its own tasks even if their notices are lost.
    own_notices: broadcast::Sender<AgentId>,
    /// For work that goes on in the background.
    this: Weak<Self>,
}

pub enum Submitted {
    New(Record),
    /// Its key has this record already.
    Repeat(Record),
}

impl Tasks {
    pub fn new(bus: &Bus, tokens: Arc<Tokens>, metrics: Arc<Metrics>, log: Arc<CallLog>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            own_notices: broadcast::Sender::new(1024),
            bus: bus.clone(),
            tokens,
            metrics,
            log,
            records: Ledger::new(Store::new(bus, StoreName::Tasks)),
            blobs: Shelf::new(Store::new(bus, StoreName::Blobs)),
            queues: std::array::from_fn(|shard| Store::new(bus, StoreName::Queue(shard))),
            settled: Journal::start(Store::new(bus, StoreName::Settled), Duration::from_millis(20)),
            announced: Mutex::new((Instant::now(), HashSet::default())),
        })
    }

    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    /// How full the fuller of its stores is, from 0 to 1.
    pub async fn fill(&self) -> f64 {
        let (records, blobs) = tokio::join!(self.records.room.fill(), self.blobs.room.fill());
        records.max(blobs)
    }

    /// Stores what is still waiting to enter the index.
    pub async fn flush(&self) {
        self.settled.flush().await;
    }

    /// A key counts for one sender, and apart for a caller that only claims that sender's name.
    pub async fn id_for(&self, sender: &Sender, key: &RequestId) -> Result<TaskId, BusError> {
        let name = sender.id.as_ref().map_or("", AgentId::as_str);
        let salt = self.tokens.salt().await?.to_be_bytes();
        Ok(TaskId(digest(&[&salt, &[sender.is_verified().into()], name.as_bytes(), key.as_str().as_bytes()])))
    }

    /// Stores a new task and its pointer. Only when this returns is the task promised.
    pub async fn submit(&self, mut task: Task, payload: &Bytes) -> Result<Submitted, BusError> {
        let id = task.id();
        let content = task.payload.insert(self.store_payload(id, payload).await?).clone();
        let written = self.records.write(task, 0).await.inspect_err(|error| {
            if error.is_uncertain() {
                self.finish_later(id);
            }
        })?;
        let Some(record) = written else {
            if let Content::Blob(needless) = content {
                Box::pin(self.blobs.store().purge_key(&needless.key(id))).await?;
            }
            return Box::pin(self.current(id)).await?.map(Submitted::Repeat).ok_or(BusError::Missing);
        };
        match self.enqueue(&record).await {
            Ok(_) => Ok(Submitted::New(record)),
            Err(full @ BusError::Full) => {
                // Its caller is told that it will not run.
                let refused = |task: Task, now| task.refused(BusError::Full.into(), now);
                Box::pin(self.store_change(record, refused)).await.and(Err(full))
            }
            Err(error) => {
                self.finish_later(id);
                Err(error)
            }
        }
    }

    /// Checks that a call which found a record under its key is the same call, and revives one that was only refused.
    pub async fn repeat(&self, record: Record, terms: &Terms) -> Result<Record> {
        if record.terms.fingerprint != terms.fingerprint {
            let message = "This request_id was already used for a call with another target, capability, providers or payload. \
                Use a new request_id for a new call.";
            return Err(ErrorCode::RequestIdConflict.because(message));
        }
        let revived = |task: Task, now| {
            task.was_only_refused().then(|| Task { terms: Arc::new(terms.clone()), ..task })?.reopened(now)
        };
        self.change(record, revived).await?.record().ok_or_else(not_found)
    }

    /// What the one who settled a task does next. `is_awaited` is false when only its own caller can be waiting.
    async fn conclude(&self, task: &Task, is_awaited: bool) -> Result<Written, BusError> {
        if is_awaited {
            Box::pin(self.announce(task)).await;
            let entry = task.log_entry(self.bus.now());
            self.log.record(&entry);
            // Counted down from the last attempt that there could be, since a retried task settles again.
            task.envelope
                .span_place(u32::MAX - task.generation)
                .inspect(|place| spans::record(*place, entry.span("task", SpanKind::Consumer)));
        }
        let listed = self.follow_up(task).await?;
        self.metrics.count_settled(task.status().as_str());
        Ok(listed)
    }

    /// What must be stored before a settled task's pointer may go. Doing it twice is harmless.
    async fn follow_up(&self, task: &Task) -> Result<Written, BusError> {
        if task.terms.callback {
            Box::pin(self.call_back(task)).await?;
        }
        Ok(self.index(task))
    }
}
