//! Payloads and results: in the record if they are small, and otherwise as blobs.

use bytes::Bytes;
use reach_schemas::{Result, TaskId};

use super::{Content, Tasks};
use crate::{
    bus::BusError,
    call::{Body, Budget},
    ledger::{Blob, Purpose},
};

/// A payload is written again at each renewal, so less of it is kept in the record than of a result.
const LARGEST_INLINE_PAYLOAD: usize = 32 * 1024;
const LARGEST_INLINE_RESULT: usize = 256 * 1024;

/// Room in a message for what is not the body.
const RECORD_SIZE: usize = 16 * 1024;

impl Tasks {
    fn is_inline(&self, length: usize, largest: usize) -> bool {
        length <= largest.min(self.bus.max_payload().saturating_sub(RECORD_SIZE) / 2)
    }

    /// Whether a new task with a payload of this size can be taken. Any answer may need either store.
    pub async fn check_room(&self, payload: usize) -> Result<(), BusError> {
        let is_inline = self.is_inline(payload, LARGEST_INLINE_PAYLOAD);
        let (in_record, in_blob) = if is_inline { (payload, 0) } else { (0, payload) };
        self.records.room.check_room(in_record, Purpose::NewWork).await?;
        self.blobs.room.check_room(in_blob, Purpose::NewWork).await
    }

    /// Whether there is room left for results.
    pub async fn may_start_runs(&self) -> Result<(), BusError> {
        self.records.room.check_room(0, Purpose::Run).await?;
        self.blobs.room.check_room(0, Purpose::Run).await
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
                .room
                .check_room(result.len(), Purpose::Result)
                .await
                .map(|()| Content::Inline(result.clone()));
        }
        self.blobs.room.check_room(result.len(), Purpose::Result).await?;
        Box::pin(self.store_blob(task, result)).await
    }

    async fn store_blob(&self, task: TaskId, bytes: &Bytes) -> Result<Content, BusError> {
        self.blobs.append(task, Blob::fresh(), bytes).await.map(Content::Blob)
    }

    pub fn open(&self, task: TaskId, content: &Content) -> Body {
        match content {
            Content::Inline(bytes) => Body::Whole(bytes.clone()),
            Content::Blob(blob) => self.blobs.open(task, blob),
        }
    }

    pub async fn read(&self, task: TaskId, content: &Content, budget: &'static Budget) -> Result<Bytes> {
        match content {
            Content::Inline(bytes) => Ok(bytes.clone()),
            Content::Blob(blob) => Box::pin(self.blobs.read(task, blob, budget)).await,
        }
    }
}
