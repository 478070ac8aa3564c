//! Room for large payloads, counted in bytes over the whole process.

use std::time::Duration;

use bytes::Bytes;
use reach_schemas::{ErrorCode, Result, Seconds};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

const BUDGET_KIB: u32 = 512 * 1024;

/// Smaller payloads are bounded well enough by the number of calls.
const COUNTED_FROM: usize = 256 * 1024;

const PATIENCE: Duration = Duration::from_secs(3);

static FREE_KIB: Semaphore = Semaphore::const_new(BUDGET_KIB as usize);

/// A share of the budget, held until the bytes that it was taken for are dropped.
pub struct Room(Option<SemaphorePermit<'static>>);

impl Room {
    pub async fn for_payload(size: usize) -> Result<Self> {
        if size < COUNTED_FROM {
            return Ok(Self(None));
        }
        let share = timeout(PATIENCE, FREE_KIB.acquire_many(BUDGET_KIB.min((size / 1024) as u32))).await;
        share.ok().and_then(Result::ok).map(|share| Self(Some(share))).ok_or_else(|| {
            let message = format!(
                "A sidecar on the way already holds {} MiB of large payloads. Try again later.",
                BUDGET_KIB / 1024
            );
            ErrorCode::Overloaded.because(message).with(|facts| facts.retry_after = Some(Seconds::new(1)))
        })
    }

    pub fn holding(self, bytes: Bytes) -> Bytes {
        struct Held {
            bytes: Bytes,
            _share: SemaphorePermit<'static>,
        }

        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }

        let Some(share) = self.0 else { return bytes };
        Bytes::from_owner(Held { bytes, _share: share })
    }
}
