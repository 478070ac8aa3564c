//! What tasks and jobs have in common: records changed by compare-and-set, claims, large bodies and bounded room.

mod claims;
mod duty;
mod room;
mod shelf;

use std::{marker::PhantomData, ops::Deref, time::Duration};

use bytes::Bytes;
pub use claims::{Pulse, Vigil, pause_after_renewal};
pub use duty::Duties;
use reach_schemas::TaskId;
pub use room::{Bounded, Purpose};
use serde::{Deserialize, Serialize};
pub use shelf::{Blob, Reader, Shelf};
use tokio::time::sleep;

use crate::bus::{BusError, Notices, ServerTime, Store};

/// Ample for a deposed leader to hear of it.
const LEADER_CHANGE: Duration = Duration::from_millis(200);

/// A piece of work that one process at a time may run.
pub trait Work: Clone + Sized {
    /// What it is called, in notices and messages.
    const NOUN: &str;

    fn id(&self) -> TaskId;
    fn encode(&self) -> Bytes;
    fn decode(stored: &[u8]) -> Option<Self>;
    /// `None` unless it is running.
    fn pulse(&self) -> Option<Pulse>;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Record<T> {
    pub value: T,
    pub revision: u64,
}

impl<T> Deref for Record<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// What became of an attempt to change a record.
pub enum Update<T> {
    Changed(Record<T>),
    /// The change does not apply to it as it stands.
    Unchanged(Record<T>),
    Gone,
}

impl<T> Update<T> {
    pub fn record(self) -> Option<Record<T>> {
        match self {
            Self::Changed(record) | Self::Unchanged(record) => Some(record),
            Self::Gone => None,
        }
    }
}

pub fn behind() -> BusError {
    BusError::Unavailable("its answer is behind a write that it has taken".into())
}

/// A bucket of records.
pub struct Ledger<T> {
    pub room: Bounded,
    records: PhantomData<fn(T)>,
}

impl<T: Work> Ledger<T> {
    pub fn new(store: Store) -> Self {
        Self { room: Bounded::new(store), records: PhantomData }
    }

    pub fn store(&self) -> &Store {
        &self.room.store
    }

    pub async fn load(&self, id: TaskId) -> Result<Option<Record<T>>, BusError> {
        let Some(found) = self.store().get(&id.to_string()).await? else { return Ok(None) };
        // Never taken for absent, which would run the work again.
        let unreadable = || BusError::Refused(format!("a newer release wrote this {}", T::NOUN));
        Ok(Some(Record { value: T::decode(&found.value).ok_or_else(unreadable)?, revision: found.revision }))
    }

    /// For when acting on a wrong "there is none" would lose work.
    ///
    /// In a cluster, a leader that has just been elected or deposed can answer from the past. A write goes through
    /// only once a leader is established, so one comes before the second look.
    pub async fn load_for_sure(&self, id: TaskId) -> Result<Option<Record<T>>, BusError> {
        match self.load(id).await? {
            None if self.store().bus().is_cluster() => {
                self.barrier().await?;
                sleep(LEADER_CHANGE).await;
                self.load(id).await
            }
            found => Ok(found),
        }
    }

    /// Returns once the writes that were sent before it have been stored or lost.
    pub async fn barrier(&self) -> Result<(), BusError> {
        self.store().put("barrier", Default::default()).await.map(drop)
    }

    /// Stores `value` in place of `revision`, or with 0 as a new one. `None` if somebody else was first.
    pub async fn write(&self, value: T, revision: u64) -> Result<Option<Record<T>>, BusError> {
        let encoded = value.encode();
        self.room.note_growth(encoded.len());
        match self.store().replace(&value.id().to_string(), revision, encoded).await {
            Ok(revision) => Ok(Some(Record { value, revision })),
            Err(BusError::Conflict) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Decides and stores, and decides again if the record had changed. The follow-up is the caller's.
    pub async fn change(
        &self,
        mut record: Record<T>,
        step: impl Fn(T, ServerTime) -> Option<T>,
    ) -> Result<Update<T>, BusError> {
        loop {
            let Some(next) = step(record.value.clone(), self.store().bus().now()) else {
                return Ok(Update::Unchanged(record));
            };
            if let Some(stored) = self.write(next, record.revision).await? {
                return Ok(Update::Changed(stored));
            }
            match Box::pin(self.load_for_sure(record.id())).await? {
                Some(current) if current.revision > record.revision => record = current,
                Some(_) => return Err(behind()),
                None => return Ok(Update::Gone),
            }
        }
    }

    /// Start this before reading the record, so that no change falls in between.
    pub async fn notices(&self, id: TaskId) -> Result<Notices, BusError> {
        self.store().bus().notices(&format!("{}.{id}", T::NOUN)).await
    }

    pub async fn announce(&self, id: TaskId, notice: Bytes) {
        self.store().bus().announce(&format!("{}.{id}", T::NOUN), notice).await;
    }
}
