//! Bodies too large for a record, as chunks under one key. Each chunk starts with its offset.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};
use reach_schemas::{Delivered, ErrorCode, Result, TaskId};
use tokio::time::timeout;

use super::{Blob, Content, Tasks, room::Purpose};
use crate::{
    bus::{BusError, Feed, Store},
    call::Body,
};

/// A payload is written again at each renewal, so less of it is kept in the record than of a result.
const LARGEST_INLINE_PAYLOAD: usize = 32 * 1024;
const LARGEST_INLINE_RESULT: usize = 256 * 1024;

/// Large, since a server that syncs every write takes as long for a small one.
const LARGEST_CHUNK: usize = 512 * 1024;
const CHUNKS_UNDER_WAY: usize = 4;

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
        let name = rand::random();
        let (key, size) = (blob_key(task, name), LARGEST_CHUNK.min(self.bus.max_payload() - 8));
        let write = |offset: usize| {
            let piece = &bytes[offset..bytes.len().min(offset + size)];
            let mut chunk = Vec::with_capacity(8 + piece.len());
            chunk.put_u64(offset as u64);
            chunk.put_slice(piece);
            self.blobs.note_growth(chunk.len());
            self.blobs.store.put(&key, chunk.into())
        };
        // The first alone, which creates the store if need be; the others then go out in order.
        let first_revision = write(0).await?;
        let rest = stream::iter((size..bytes.len()).step_by(size)).map(write).buffered(CHUNKS_UNDER_WAY);
        rest.try_for_each(|_| std::future::ready(Ok(()))).await?;
        Ok(Content::Blob(Blob { name, first_revision, length: bytes.len() as u64 }))
    }

    pub fn open(&self, task: TaskId, content: &Content) -> Body {
        let blob = match content {
            Content::Inline(bytes) => return Body::Whole(bytes.clone()),
            Content::Blob(blob) => *blob,
        };
        let reader =
            Reader { store: self.blobs.store.clone(), key: blob_key(task, blob.name), blob, offset: 0, feed: None };
        Body::streamed(
            Some(blob.length),
            stream::try_unfold(reader, async |mut reader| Ok(reader.next().await?.map(|chunk| (chunk, reader)))),
        )
    }

    pub async fn read(&self, task: TaskId, content: &Content) -> Result<Bytes> {
        self.open(task, content).collect(usize::MAX, damaged).await
    }
}

fn damaged() -> reach_schemas::Error {
    ErrorCode::ResultLost
        .because("Part of this task's stored data is gone from NATS. Send the call again with a new request_id.")
        .delivered(Delivered::Unknown)
}

struct Reader {
    store: Store,
    key: String,
    blob: Blob,
    offset: u64,
    feed: Option<Feed>,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        if self.offset >= self.blob.length {
            return Ok(None);
        }
        let feed = match &mut self.feed {
            Some(feed) => feed,
            None => self.feed.insert(self.store.feed(&self.key, self.blob.first_revision).await?),
        };
        let Ok(entry) = timeout(Duration::from_secs(5), feed.next()).await else {
            let is_there = self.store.get(&self.key).await?.is_some();
            return Err(if is_there { BusError::NoAnswer.into() } else { damaged() });
        };
        let mut chunk = entry?.value;
        if chunk.try_get_u64().ok() != Some(self.offset) {
            return Err(damaged());
        }
        self.offset += chunk.len() as u64;
        Ok(Some(chunk))
    }
}
