//! Making sure that a task has a pointer, without giving it a second.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::{Pointer, Record, Task, Tasks, shard_of};
use crate::{bus::BusError, retry::Backoff};

/// Whoever wrote a record gets this long to publish its pointer.
const PUBLISHING_TIME: Duration = Duration::from_millis(500);

/// How far from its place in the order of records a pointer is looked for. One further off gets a harmless twin.
const MAX_DISORDER: u64 = 32;

impl Tasks {
    /// Makes sure that an unsettled task will finish: stores `payload` if it has none, and a pointer if it has none.
    pub async fn secure(&self, mut record: Record, payload: Option<&Bytes>) -> Result<Option<Record>, BusError> {
        let mut content = None;
        while !record.is_settled() {
            if record.payload.is_some() && self.gets_pointer_soon(&record).await? {
                break;
            }
            if let Some(payload) = payload.filter(|_| record.payload.is_none() && content.is_none()) {
                content = Some(self.store_payload(record.id(), payload).await?);
            }
            // Of several who try, only the one whose write succeeds publishes. Retention also needs the write: it
            // expects a record to be no older than its pointer.
            let task = Task { payload: record.payload.clone().or(content.clone()), ..record.value.clone() };
            if let Some(written) = self.records.write(task, record.revision).await? {
                self.enqueue(&written).await?;
                return Ok(Some(written));
            }
            let Some(current) = self.records.load_for_sure(record.id()).await? else { return Ok(None) };
            record = current;
        }
        Ok(Some(record))
    }

    async fn gets_pointer_soon(&self, record: &Record) -> Result<bool, BusError> {
        let (deadline, mut backoff) = (Instant::now() + PUBLISHING_TIME, Backoff::up_to(PUBLISHING_TIME));
        while !self.has_pointer(record).await? {
            if Instant::now() >= deadline {
                return Ok(false);
            }
            sleep(backoff.next_delay()).await;
        }
        Ok(true)
    }

    async fn has_pointer(&self, record: &Record) -> Result<bool, BusError> {
        let is_its_own =
            |pointer: &Pointer| (pointer.record.id(), pointer.record.generation) == (record.id(), record.generation);
        if let Some(known) = record.pointer
            && let Some(found) = self.queue_of(&record.agent).at(known).await?
            && Pointer::decode(&found.value).as_ref().is_some_and(is_its_own)
        {
            return Ok(true);
        }
        // A pointer follows its record at once, so a queue is nearly in the order of the records' revisions.
        let (shard, agent) = (shard_of(&record.agent), Some(&record.agent));
        let state = self.queue_of(&record.agent).state().await?;
        let (mut low, mut high) = (state.first_seq, state.last_seq + 1);
        while low < high {
            let middle = low.midpoint(high);
            match self.pointer_from(shard, agent, middle).await? {
                Some(found) if is_its_own(&found.pointer) => return Ok(true),
                Some(found) if found.pointer.record.revision < record.revision => low = found.revision + 1,
                _ => high = middle,
            }
        }
        let mut from = low.saturating_sub(MAX_DISORDER);
        while from <= low + MAX_DISORDER
            && let Some(found) = self.pointer_from(shard, agent, from).await?
        {
            if is_its_own(&found.pointer) {
                return Ok(true);
            }
            from = found.revision + 1;
        }
        Ok(false)
    }
}
