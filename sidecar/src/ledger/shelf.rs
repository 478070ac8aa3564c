//! Bodies too large for a record, as chunks under one key. Each chunk starts with its offset.

use std::{ops::Range, sync::Arc};

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
use reach_schemas::{Delivered, ErrorCode, Result, TaskId};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::Bounded;
use crate::{
    bus::{BusError, Feed, Store},
    call::{Body, Budget},
    recent::Recent,
};

/// Large, since a server that syncs every write takes as long for a small one.
const LARGEST_CHUNK: usize = 512 * 1024;
const CHUNKS_UNDER_WAY: usize = 4;

/// The server drops a client that has more than 64 MiB waiting for it, so chunks are fetched a few at a time.
static CHUNK_READS: Semaphore = Semaphore::const_new(8);

/// A chunk and its revision, by its key and the revision from which it was sought.
type RecentChunks = Recent<(String, u64), (Bytes, u64), 16>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    /// Tells it from the other blobs of its owner.
    pub name: u64,
    /// No chunk of it lies before this one.
    pub first_revision: u64,
    pub length: u64,
}

impl Blob {
    pub fn named(name: u64) -> Self {
        Self { name, first_revision: 0, length: 0 }
    }

    pub fn fresh() -> Self {
        Self::named(rand::random())
    }

    pub fn key(&self, owner: TaskId) -> String {
        format!("{owner}.{:x}", self.name)
    }

    /// The owner and the name.
    pub fn parse_key(key: &str) -> Option<(TaskId, u64)> {
        let (owner, name) = key.split_once('.')?;
        Some((owner.parse().ok()?, u64::from_str_radix(name, 16).ok()?))
    }
}

pub struct Shelf {
    pub room: Bounded,
    recent: Arc<RecentChunks>,
}

impl Shelf {
    pub fn new(store: Store) -> Self {
        Self { room: Bounded::new(store), recent: Arc::default() }
    }

    pub fn store(&self) -> &Store {
        &self.room.store
    }

    /// Returns the blob with `bytes` added. It may be repeated after a failure: readers skip what they have had.
    pub async fn append(&self, owner: TaskId, blob: Blob, bytes: &Bytes) -> Result<Blob, BusError> {
        self.append_at(owner, blob, bytes).await.map(|(longer, _)| longer)
    }

    /// As [`Self::append`]. It also says from which revision on `bytes` lie, so that a reader can start there.
    pub async fn append_at(&self, owner: TaskId, blob: Blob, bytes: &Bytes) -> Result<(Blob, u64), BusError> {
        let (key, size) = (blob.key(owner), LARGEST_CHUNK.min(self.store().bus().max_payload() - 8));
        let write = |start: usize| {
            let piece = &bytes[start..bytes.len().min(start + size)];
            let mut chunk = Vec::with_capacity(8 + piece.len());
            chunk.put_u64(blob.length + start as u64);
            chunk.put_slice(piece);
            self.room.note_growth(chunk.len());
            self.store().put(&key, chunk.into())
        };
        // The first alone, which creates the store if need be; the others then go out in order.
        let revision = write(0).await?;
        let rest = stream::iter((size..bytes.len()).step_by(size)).map(write).buffered(CHUNKS_UNDER_WAY);
        rest.try_for_each(|_| std::future::ready(Ok(()))).await?;
        let first_revision = if blob.length == 0 { revision } else { blob.first_revision };
        Ok((Blob { first_revision, length: blob.length + bytes.len() as u64, ..blob }, revision))
    }

    /// The blob with the length that it has in the store.
    pub async fn measure(&self, owner: TaskId, blob: &Blob) -> Result<Blob, BusError> {
        let last = self.store().get(&blob.key(owner)).await?.map(|last| last.value);
        let length = last.and_then(|mut chunk| Some(chunk.try_get_u64().ok()? + chunk.len() as u64));
        Ok(Blob { length: length.unwrap_or(0), ..*blob })
    }

    pub fn reader(&self, owner: TaskId, blob: &Blob, offset: u64) -> Reader {
        let (store, key) = (self.store().clone(), blob.key(owner));
        Reader { store, key, from: blob.first_revision, offset, feed: None, recent: None }
    }

    pub fn open(&self, owner: TaskId, blob: &Blob) -> Body {
        self.reader(owner, blob, 0).into_body(blob.length)
    }

    /// One of many parts of a blob. Small ones share their chunks, which are kept for the reader of the next.
    pub fn open_part(&self, owner: TaskId, blob: &Blob, Range { start, end }: Range<u64>) -> Body {
        let recent = (end - start < 4 * LARGEST_CHUNK as u64).then(|| self.recent.clone());
        Reader { recent, ..self.reader(owner, blob, start) }.into_body(end)
    }

    pub async fn read(&self, owner: TaskId, blob: &Blob, budget: &'static Budget) -> Result<Bytes> {
        self.open(owner, blob).whole(budget).await
    }
}

fn damaged() -> reach_schemas::Error {
    ErrorCode::ResultLost
        .because("Part of the stored data is gone from NATS. Send the request again with a new request_id.")
        .delivered(Delivered::Unknown)
}

pub struct Reader {
    store: Store,
    key: String,
    from: u64,
    offset: u64,
    feed: Option<Feed>,
    recent: Option<Arc<RecentChunks>>,
}

impl Reader {
    /// The next bytes, however long it takes until they are written. After an outage it can be asked again.
    pub async fn next(&mut self) -> Result<Bytes> {
        loop {
            let feed = match &mut self.feed {
                Some(feed) => feed,
                None => self.feed.insert(self.store.feed(&self.key, self.from).await?),
            };
            let entry = feed.next().await.inspect_err(|_| self.feed = None)?;
            if let Some(unread) = self.unread_part(entry.value, entry.revision) {
                return Ok(unread);
            }
        }
    }

    /// The next bytes before `length`, all of which are stored, or `None` at that point.
    pub async fn next_within(&mut self, length: u64) -> Result<Option<Bytes>> {
        self.feed = None;
        while self.offset < length {
            let (chunk, revision) = match &self.recent {
                Some(recent) => recent.get_or_load((self.key.clone(), self.from), self.fetch()).await?,
                None => self.fetch().await?,
            };
            let wanted = length - self.offset;
            if let Some(mut unread) = self.unread_part(chunk, revision) {
                unread.truncate(wanted as usize);
                return Ok(Some(unread));
            }
        }
        Ok(None)
    }

    fn fetch(&self) -> impl Future<Output = Result<(Bytes, u64)>> {
        let (store, key, from) = (&self.store, &self.key, self.from);
        async move {
            let _turn = CHUNK_READS.acquire().await;
            store.next_value(from, key).await?.ok_or_else(damaged)
        }
    }

    fn into_body(self, end: u64) -> Body {
        let length = end - self.offset;
        let chunks = stream::try_unfold(self, move |mut reader| async move {
            Ok(reader.next_within(end).await?.map(|chunk| (chunk, reader)))
        });
        Body::streamed(Some(length), chunks)
    }

    fn unread_part(&mut self, mut chunk: Bytes, revision: u64) -> Option<Bytes> {
        self.from = revision + 1;
        // A chunk from further on is left over from a write that failed halfway. Its repeat follows.
        let had = self.offset.checked_sub(chunk.try_get_u64().ok()?).filter(|had| *had < chunk.len() as u64)?;
        chunk.advance(had as usize);
        self.offset += chunk.len() as u64;
        Some(chunk)
    }
}
