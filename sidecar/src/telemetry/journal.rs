//! An append-only list of small entries, written in batches so that each costs the broker next to nothing.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use crate::{
    bus::{BusError, Entry, ServerTime, Store, log_retry},
    retry,
    stored::PACKED_VERSION,
    work::spawn_loop,
};

/// Fits the smallest `max_payload` in use.
const FULL_BATCH: usize = 48 * 1024;

/// While the broker is away, entries beyond this many bytes are dropped.
const MOST_UNWRITTEN: usize = 4 << 20;

pub struct Journal<T> {
    store: Store,
    pending: Mutex<Pending>,
    has_entries: Notify,
    entries: PhantomData<fn(T)>,
}

#[derive(Default)]
struct Pending {
    batches: HashMap<String, Vec<Vec<u8>>>,
    size: usize,
    outcome: watch::Sender<Option<Result<(), BusError>>>,
}

pub struct Batch<T> {
    pub revision: u64,
    pub written: ServerTime,
    /// Oldest first.
    pub entries: Vec<T>,
}

/// Tells whether an entry was stored. Most writers need not ask.
pub struct Written(watch::Receiver<Option<Result<(), BusError>>>);

impl Written {
    /// For when there was nothing to write.
    pub fn needless() -> Self {
        Self(watch::channel(Some(Ok(()))).1)
    }

    pub async fn stored(mut self) -> Result<(), BusError> {
        let outcome = self.0.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or(Err(BusError::Disconnected))
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Journal<T> {
    /// An entry waits up to `delay` for others to join it.
    pub fn start(store: Store, delay: Duration) -> Arc<Self> {
        let journal =
            Arc::new(Self { store, pending: Mutex::default(), has_entries: Notify::new(), entries: PhantomData });
        let writer = journal.clone();
        spawn_loop("the writer of a journal", async move {
            let mut failures = 0;
            loop {
                writer.has_entries.notified().await;
                sleep(delay + retry::delay(failures, Duration::from_secs(2))).await;
                writer.store.bus().until_connected().await;
                failures = if writer.write().await { 0 } else { failures + 1 };
            }
        });
        journal
    }

    pub fn append(&self, key: &str, entry: &T) -> Written {
        let Pending { batches, size, outcome } = &mut *self.pending.lock();
        if *size >= MOST_UNWRITTEN {
            return Written(watch::channel(None).1);
        }
        if *size == 0 {
            self.has_entries.notify_one();
        }
        let batches = match batches.get_mut(key) {
            Some(batches) => batches,
            None => batches.entry(key.into()).or_default(),
        };
        let batch = batches.pop_if(|batch| batch.len() < FULL_BATCH).unwrap_or_else(|| vec![PACKED_VERSION]);
        let before = batch.len();
        let batch = postcard::to_extend(entry, batch).expect("our types serialize");
        *size += batch.len() - before;
        batches.push(batch);
        Written(outcome.subscribe())
    }

    pub async fn flush(&self) {
        self.write().await;
    }

    /// Whether all was stored.
    async fn write(&self) -> bool {
        let Pending { batches, outcome, .. } = std::mem::take(&mut *self.pending.lock());
        let writes = batches.into_iter().map(async |(key, batches)| {
            for (done, batch) in batches.iter().enumerate() {
                self.store
                    .put(&key, batch.clone().into())
                    .await
                    .inspect_err(|_| self.put_back(&key, &batches[done..]))?;
            }
            Ok(())
        });
        let written: Result<(), BusError> = join_all(writes).await.into_iter().collect();
        let is_stored = written.as_ref().inspect_err(|error| log_retry("write a journal", error)).is_ok();
        outcome.send_replace(Some(written));
        is_stored
    }

    /// For the next flush. One that was stored after all appears twice, which readers allow for.
    fn put_back(&self, key: &str, unwritten: &[Vec<u8>]) {
        let mut pending = self.pending.lock();
        if pending.size < MOST_UNWRITTEN {
            pending.size += unwritten.iter().map(Vec::len).sum::<usize>();
            pending.batches.entry(key.into()).or_default().splice(..0, unwritten.iter().cloned());
            self.has_entries.notify_one();
        }
    }

    /// What comes before an entry of a batch, among the keys that match. Revision `u64::MAX` stands for the end.
    pub async fn batch_before(
        &self,
        (revision, entry): (u64, usize),
        filter: &str,
    ) -> Result<Option<Batch<T>>, BusError> {
        let mut before = revision.saturating_add(u64::from(entry > 0));
        if before == u64::MAX {
            self.flush().await;
            before = self.store.state().await?.last_seq + 1;
        }
        Ok(self.store.previous(before, filter).await?.map(|found| {
            let mut entries = entries_of(&found.value);
            entries.truncate(if found.revision == revision { entry } else { usize::MAX });
            Batch { revision: found.revision, written: found.time, entries }
        }))
    }

    /// The `wanted` entries under `key`. Only batches in which `needle` appears are decoded.
    pub async fn containing(&self, key: &str, needle: &[u8], wanted: impl Fn(&T) -> bool) -> Result<Vec<T>, BusError> {
        let Some(last) = self.store.get(key).await? else { return Ok(Vec::new()) };
        let mut entries = Vec::new();
        let search = |batch: Entry| {
            if memchr::memmem::find(&batch.value, needle).is_some() {
                entries.extend(entries_of(&batch.value).into_iter().filter(&wanted));
            }
        };
        self.store.scan(key, 0..last.revision + 1, search).await.map(|()| entries)
    }

    pub async fn remove_older_than(&self, time: ServerTime) -> Result<(), BusError> {
        self.store.purge_below(self.store.first_revision_since(time).await?).await
    }
}

fn entries_of<T: DeserializeOwned>(batch: &[u8]) -> Vec<T> {
    let mut rest = batch.strip_prefix(&[PACKED_VERSION]).unwrap_or_default();
    std::iter::from_fn(|| postcard::take_from_bytes(rest).ok().map(|(entry, after)| (rest = after, entry).1)).collect()
}
