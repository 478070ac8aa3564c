//! Bodies too large for a record, as chunks under one key. Each chunk starts with its offset.

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
use reach_schemas::{Delivered, ErrorCode, Result, TaskId};
use tokio::sync::Semaphore;

use super::{Blob, Content, Tasks, room::Purpose};
use crate::{
    bus::{BusError, Feed, Store},
    call::{Body, Room},
};

/// A payload is written again at each renewal, so less of it is kept in the record than of a result.
const LARGEST_INLINE_PAYLOAD: usize = 32 * 1024;
const LARGEST_INLINE_RESULT: usize = 256 * 1024;

/// Large, since a server that syncs every write takes as long for a small one.
const LARGEST_CHUNK: usize = 512 * 1024;
const CHUNKS_UNDER_WAY: usize = 4;

/// The server drops a client that has more than 64 MiB waiting for it, so chunks are fetched a few at a time.
static CHUNK_READS: Semaphore = Semaphore::const_new(8);

/// Room in a message for what is not the body.
const RECORD_SIZE: usize = 16 * 1024;

pub(super) fn blob_key(task: TaskId, name: u64) -> String {
    format!("{task}.{name:x}")
}

pub(super) fn parse_blob_key(key: &str) -> Option<(TaskId, u64)> {
    let (task, name) = key.split_once('.')?;
    Some((task.parse().ok()?, u64::from_str_radix(name, 16).ok()?))
}

impl Tasks {
    fn is_inline(&self, length: usize, largest: usize) -> bool {
        length <= largest.min(self.bus.max_payload().saturating_sub(RECORD_SIZE) / 2)
    }

    /// Whether a new task with a payload of this size can be taken.
    pub async fn check_room(&self, payload: usize) -> Result<(), BusError> {
        if self.is_inline(payload, LARGEST_INLINE_PAYLOAD) {
            return self.records.check_room(payload, Purpose::NewWork).await;
        }
        self.records.check_room(0, Purpose::NewWork).await?;
        self.blobs.check_room(payload, Purpose::NewWork).await
    }

    /// Whether there is room left for results.
    pub async fn may_start_runs(&self) -> Result<(), BusError> {
        self.records.check_room(0, Purpose::Run).await
    }

    pub(super) async fn store_payload(&self, task: TaskId, payload: &Bytes) -> Result<Content, BusError> {
        if self.is_inline(payload.len(), LARGEST_INLINE_PAYLOAD) {
            return Ok(Content::Inline(payload.clone()));
        }
        Box::pin(self.store_blob(task, payload)).await
    }

    pub(super) async fn store_result(&self, task: TaskId, result: &Bytes) -> Result<Content, BusError> {
        if self.is_inline(result.len(), LARGEST_INLINE_RESULT) {
            return self
                .records
                .check_room(result.len(), Purpose::Result)
                .await
                .map(|()| Content::Inline(result.clone()));
        }
        self.blobs.check_room(result.len(), Purpose::Result).await?;
        Box::pin(self.store_blob(task, result)).await
    }

    async fn store_blob(&self, task: TaskId, bytes: &Bytes) -> Result<Content, BusError> {
        self.append(task, Blob { name: rand::random(), first_revision: 0, length: 0 }, bytes).await.map(Content::Blob)
    }

    /// Returns the blob with `bytes` added. It may be repeated after a failure: readers skip what they have had.
    pub(super) async fn append(&self, task: TaskId, blob: Blob, bytes: &Bytes) -> Result<Blob, BusError> {
        let (key, size) = (blob_key(task, blob.name), LARGEST_CHUNK.min(self.bus.max_payload() - 8));
        let write = |start: usize| {
            let piece = &bytes[start..bytes.len().min(start + size)];
            let mut chunk = Vec::with_capacity(8 + piece.len());
            chunk.put_u64(blob.length + start as u64);
            chunk.put_slice(piece);
            self.blobs.note_growth(chunk.len());
            self.blobs.store.put(&key, chunk.into())
        };
        // The first alone, which creates the store if need be; the others then go out in order.
        let revision = write(0).await?;
        let rest = stream::iter((size..bytes.len()).step_by(size)).map(write).buffered(CHUNKS_UNDER_WAY);
        rest.try_for_each(|_| std::future::ready(Ok(()))).await?;
        let first_revision = if blob.length == 0 { revision } else { blob.first_revision };
        Ok(Blob { first_revision, length: blob.length + bytes.len() as u64, ..blob })
    }

    /// The blob with the length that it has in the store.
    pub(super) async fn measure(&self, task: TaskId, blob: &Blob) -> Result<Blob, BusError> {
        let last = self.blobs.store.get(&blob_key(task, blob.name)).await?.map(|last| last.value);
        let length = last.and_then(|mut chunk| Some(chunk.try_get_u64().ok()? + chunk.len() as u64));
        Ok(Blob { length: length.unwrap_or(0), ..*blob })
    }

    pub(super) fn reader(&self, task: TaskId, blob: &Blob, offset: u64) -> Reader {
        Reader {
            store: self.blobs.store.clone(),
            key: blob_key(task, blob.name),
            from: blob.first_revision,
            offset,
            feed: None,
        }
    }

    pub fn open(&self, task: TaskId, content: &Content) -> Body {
        let (reader, length) = match content {
            Content::Inline(bytes) => return Body::Whole(bytes.clone()),
            Content::Blob(blob) => (self.reader(task, blob, 0), blob.length),
        };
        let chunks = stream::try_unfold(reader, move |mut reader| async move {
            Ok(reader.next_within(length).await?.map(|chunk| (chunk, reader)))
        });
        Body::streamed(Some(length), chunks)
    }

    pub async fn read(&self, task: TaskId, content: &Content) -> Result<Bytes> {
        match content {
            Content::Inline(bytes) => Ok(bytes.clone()),
            Content::Blob(blob) => {
                let room = Box::pin(Room::for_payload(blob.length as usize)).await?;
                Ok(room.holding(self.open(task, content).collect(usize::MAX, damaged).await?))
            }
        }
    }
}

fn damaged() -> reach_schemas::Error {
    ErrorCode::ResultLost
        .because("Part of this task's stored data is gone from NATS. Send the call again with a new request_id.")
        .delivered(Delivered::Unknown)
}

pub(super) struct Reader {
    store: Store,
    key: String,
    from: u64,
    offset: u64,
    feed: Option<Feed>,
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

    /// The next bytes of a blob that is complete, or `None` at its end.
    pub async fn next_within(&mut self, length: u64) -> Result<Option<Bytes>> {
        self.feed = None;
        while self.offset < length {
            let _turn = CHUNK_READS.acquire().await;
            let (chunk, revision) = self.store.next_value(self.from, &self.key).await?.ok_or_else(damaged)?;
            if let Some(unread) = self.unread_part(chunk, revision) {
                return Ok(Some(unread));
            }
        }
        Ok(None)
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
