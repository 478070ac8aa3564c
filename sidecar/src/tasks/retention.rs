//! Removing settled tasks, and their blobs, once they are old enough.
//!
//! The bucket has no age limit of its own: the server would apply it in silence, to unsettled tasks too.

use std::time::Duration;

use super::{Pointer, Record, SHARDS, Tasks};
use crate::{
    bus::{BusError, ServerTime},
    ledger::Blob,
};

/// Far more than can pass between writing a record and publishing its pointer.
const POINTER_LAG: Duration = Duration::from_secs(60);

impl Tasks {
    pub async fn remove_older_than(&self, retention: Duration) -> Result<(), BusError> {
        let cutoff = self.bus.now().before(retention);
        // A record's last write is its settlement, so those to remove lie at the start of the stream.
        let mut boundary = self.records.store().first_revision_since(cutoff).await?;
        if boundary > self.records.store().state().await?.first_seq {
            for shard in 0..SHARDS {
                boundary = self.rescue_unsettled(shard, boundary, cutoff + POINTER_LAG).await?;
            }
            self.records.store().purge_below(boundary).await?;
        }
        self.settled.remove_older_than(cutoff).await?;
        self.remove_unused_blobs(cutoff).await
    }

    /// Writes again each task that still has a pointer, which moves it to the end of the stream.
    /// Returns the revision below which records may then be removed.
    async fn rescue_unsettled(
        &self,
        shard: usize,
        mut boundary: u64,
        published_before: ServerTime,
    ) -> Result<u64, BusError> {
        let mut from = 0;
        while let Some(found) = self.queues[shard].next(from, ">").await?.filter(|found| found.time < published_before)
        {
            from = found.revision + 1;
            let Some(pointer) = Pointer::decode(&found.value) else {
                // Which record it stands for is unknown, so all stay that could be that one.
                let earliest = self.records.store().first_revision_since(found.time.before(POINTER_LAG)).await?;
                boundary = boundary.min(earliest);
                continue;
            };
            if pointer.record.revision < boundary
                && let Some(Record { value: mut task, revision }) = self.load(pointer.record.id()).await?
                && revision < boundary
                && (!task.is_settled() || task.terms.callback)
            {
                // Its pointer can no longer be found by its revision.
                if task.generation == pointer.record.generation {
                    task.pointer.get_or_insert(found.revision);
                }
                // Losing to another write is as good.
                self.records.write(task, revision).await?;
            }
        }
        Ok(boundary)
    }

    async fn remove_unused_blobs(&self, cutoff: ServerTime) -> Result<(), BusError> {
        let (store, mut from) = (self.blobs.store(), 0);
        let mut kept = foldhash::HashSet::default();
        while let Some(chunk) = store.next(from, ">").await?.filter(|chunk| chunk.time < cutoff) {
            if let Some((id, name)) = Blob::parse_key(&chunk.key).filter(|blob| !kept.contains(blob)) {
                // A running task may be writing a blob that its record does not name yet.
                match self.load(id).await?.is_some_and(|record| !record.is_settled() || record.uses_blob(name)) {
                    true => drop(kept.insert((id, name))),
                    false => store.purge_key(&chunk.key).await?,
                }
            }
            from = chunk.revision + 1;
        }
        Ok(())
    }
}
