//! Removing settled tasks, and their blobs, once they are old enough.
//!
//! The bucket has no age limit of its own: the server would apply it in silence, to unsettled tasks too.

use std::time::Duration;

use super::{SHARDS, Tasks};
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
        let boundary = self.records.store().first_revision_since(cutoff).await?;
        if boundary > self.records.store().state().await?.first_seq {
            for shard in 0..SHARDS {
                self.rescue_unsettled(shard, boundary, cutoff + POINTER_LAG).await?;
            }
            self.records.store().purge_below(boundary).await?;
        }
        self.settled.remove_older_than(cutoff).await?;
        self.remove_unused_blobs(cutoff).await
    }

    /// Writes again each task that still has a pointer, which moves it to the end of the stream.
    async fn rescue_unsettled(
        &self,
        shard: usize,
        boundary: u64,
        published_before: ServerTime,
    ) -> Result<(), BusError> {
        let mut from = 0;
        while let Some(lying) =
            self.pointer_from(shard, None, from).await?.filter(|lying| lying.published < published_before)
        {
            let copy = &lying.pointer.record;
            if copy.revision < boundary
                && let Some(record) = self.load(copy.id()).await?
                && record.revision < boundary
                && (!record.is_settled() || record.terms.callback)
            {
                // Losing to another write is as good.
                self.records.write(record.value, record.revision).await?;
            }
            from = lying.revision + 1;
        }
        Ok(())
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
