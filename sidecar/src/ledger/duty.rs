//! Chores that one sidecar does for the whole mesh. Two doing one at once is wasteful, never wrong.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    bus::{Bus, BusError, ServerTime, Store, StoreName, log_retry},
    stored,
};

pub struct Duties {
    store: Store,
    holder: u64,
}

#[derive(Serialize, Deserialize)]
struct Term {
    holder: u64,
    until: ServerTime,
}

impl Duties {
    pub fn new(bus: &Bus) -> Self {
        Self { store: Store::new(bus, StoreName::Duties), holder: rand::random() }
    }

    /// Takes or keeps the duty for `term`, unless another sidecar has it.
    pub async fn take(&self, duty: &str, term: Duration) -> bool {
        let taking = async {
            let (found, now) = (self.store.get(duty).await?, self.store.bus().now());
            match found.as_ref().and_then(|found| stored::decode::<Term>(&found.value)) {
                Some(Term { holder, until }) if holder != self.holder && until > now => Err(BusError::Conflict),
                Some(Term { until, .. }) if until > now + term / 2 => Ok(0),
                _ => {
                    let ours = stored::encode(&Term { holder: self.holder, until: now + term });
                    self.store.replace(duty, found.map_or(0, |found| found.revision), ours).await
                }
            }
        };
        match taking.await {
            Ok(_) => true,
            Err(BusError::Conflict) => false,
            Err(error) => {
                log_retry("take a duty", &error);
                false
            }
        }
    }
}
