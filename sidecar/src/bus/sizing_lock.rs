//! Letting one process at a time change the stores' sizes.
//!
//! A server that gets the same change twice at once reserves the room twice, and is then full until its restart.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Bus, BusError, Store, StoreName};

const KEY: &str = "sizing";

/// A holder that has not let go by then has died.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

pub struct SizingLock(Store);

impl SizingLock {
    pub async fn take(bus: &Bus) -> Result<Self, BusError> {
        let store = Store::new(bus, StoreName::Duties);
        let (mut last_seen, mut since) = (0, Instant::now());
        loop {
            let taking = async {
                let (revision, is_free) =
                    store.get(KEY).await?.map_or((0, true), |found| (found.revision, found.value.is_empty()));
                if revision != last_seen {
                    (last_seen, since) = (revision, Instant::now());
                }
                if !is_free && since.elapsed() < LONGEST_HOLD {
                    return Err(BusError::Conflict);
                }
                store.replace(KEY, revision, "held".into()).await
            };
            match taking.await {
                Err(BusError::Conflict) => sleep(Duration::from_millis(10)).await,
                // A full server stores no lock, and a new size may be just what it needs.
                Ok(_) | Err(BusError::Full | BusError::DiskFull) => return Ok(Self(store)),
                Err(error) => return Err(error),
            }
        }
    }

    /// If this fails, the next process takes it over.
    pub async fn release(self) {
        let _ = self.0.delete(KEY).await;
    }
}
