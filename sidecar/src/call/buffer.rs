//! Room for bodies in memory, counted in bytes over the whole process.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use reach_schemas::{Delivered, Error, ErrorCode, Result, Seconds};
use tokio::{sync::Notify, time::timeout};

use super::HTTP_BUFFER;
use crate::host;

const MIB: usize = 1 << 20;

/// A body below this size may use the reserve, so that large ones cannot crowd it out.
const MODEST: usize = MIB;
const RESERVE: usize = 64 * MIB;

/// Enough for all budgets at once, and for the copies made while bodies grow. Under a lower cap they shrink with it.
const AMPLE_MEMORY: u64 = 3 << 30;

static SHARE: LazyLock<f64> =
    LazyLock::new(|| host::memory_cap().map_or(1.0, |cap| cap.min(AMPLE_MEMORY) as f64 / AMPLE_MEMORY as f64));

fn within_cap(size: usize) -> usize {
    (size as f64 * *SHARE) as usize
}

/// A payload that finds no room is refused soon, while that is still harmless.
pub static PAYLOADS: Budget = Budget::new("payloads", 512 * MIB, Duration::from_secs(3), Delivered::No);

/// Apart from the payloads, which are held until their answers have come.
pub static ANSWERS: Budget = Budget::new("answers", 256 * MIB, Duration::from_secs(60), Delivered::Yes);

/// Answers on their way into a record. Giving up on one would run its task again, so only the run's timeout ends the wait.
pub static RESULTS: Budget = Budget::new("results", 256 * MIB, Duration::MAX, Delivered::Yes);

pub struct Budget {
    contents: &'static str,
    limit: usize,
    patience: Duration,
    /// What a refusal says of the call.
    delivered: Delivered,
    held: AtomicUsize,
    freed: Notify,
}

/// A share of a budget, given back when it is dropped.
pub struct Room {
    budget: &'static Budget,
    size: usize,
}

pub fn overloaded(message: String) -> Error {
    ErrorCode::Overloaded.because(message).with(|facts| facts.retry_after = Some(Seconds::new(1)))
}

impl Budget {
    const fn new(contents: &'static str, limit: usize, patience: Duration, delivered: Delivered) -> Self {
        Self { contents, limit, patience, delivered, held: AtomicUsize::new(0), freed: Notify::const_new() }
    }

    pub async fn room_for(&'static self, size: usize) -> Result<Room> {
        let mut room = Room { budget: self, size: 0 };
        room.grow_to(size).await.map(|()| room)
    }

    /// Counts bytes that are in memory already, whatever the limit.
    pub fn charge(&'static self, size: usize) -> Room {
        self.held.fetch_add(size, Relaxed);
        Room { budget: self, size }
    }
}

impl Room {
    pub async fn grow_to(&mut self, size: usize) -> Result<()> {
        // Any connection may hold as much as its buffer.
        if size <= self.size.max(HTTP_BUFFER) || self.try_grow_to(size) {
            return Ok(());
        }
        let Budget { contents, limit, patience, delivered, freed, .. } = self.budget;
        let waiting = async {
            loop {
                let freed = freed.notified();
                if self.try_grow_to(size) {
                    return;
                }
                freed.await;
            }
        };
        Box::pin(timeout(*patience, waiting)).await.map_err(|_| {
            let mebibytes = within_cap(*limit) / MIB;
            let message =
                format!("A sidecar on the way has filled its {mebibytes} MiB for {contents}. Try again later.");
            overloaded(message).delivered(*delivered)
        })
    }

    /// A body's own share does not count against it. So the largest of several that grow can always finish.
    fn try_grow_to(&mut self, size: usize) -> bool {
        let (more, limit) = (size - self.size, within_cap(self.budget.limit + if size < MODEST { RESERVE } else { 0 }));
        let grown = |held: usize| (held - self.size + more <= limit.max(more)).then_some(held + more);
        let fits = self.budget.held.fetch_update(Relaxed, Relaxed, grown).is_ok();
        if fits {
            self.size = size;
        }
        fits
    }

    pub fn shrink_to(&mut self, size: usize) {
        if size < self.size {
            self.budget.held.fetch_sub(std::mem::replace(&mut self.size, size) - size, Relaxed);
            self.budget.freed.notify_waiters();
        }
    }

    /// Keeps the room for as long as any part of `bytes` is in use.
    pub fn holding(self, bytes: Vec<u8>) -> Bytes {
        struct Held {
            bytes: Vec<u8>,
            _room: Room,
        }

        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }

        if self.size == 0 { bytes.into() } else { Bytes::from_owner(Held { bytes, _room: self }) }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
