//! The right to run a piece of work: taken by compare-and-set, renewed while it runs, and lost only by falling silent.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Ledger, Record, Work};
use crate::{bus::BusError, retry::Backoff};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// `beats` rises while the holder of `claim` lives.
#[derive(Clone, Copy, PartialEq)]
pub struct Pulse {
    pub claim: u64,
    pub beats: u32,
}

/// What watching a claim has shown.
pub enum Vigil<T> {
    Alive,
    /// The run has ended, or it cannot be watched just now.
    Over,
    /// End the run, unless its pulse has changed since this record.
    Dead(Record<T>),
}

impl<T: Work> Ledger<T> {
    /// Waits until the run that `record` shows is over, or with `until_alive` for its holder's first sign of life.
    ///
    /// A claim is dead once `looks` reads in a row, a second apart, were answered at once and showed no renewal.
    /// Counting looks and not time keeps an outage or a pause of the broker from passing for the holder's death.
    pub async fn keep_vigil(&self, record: &Record<T>, looks: u32, until_alive: bool) -> Vigil<T> {
        let (bus, id, mut silent_looks) = (self.store().bus(), record.id(), 0);
        let (Some(mut last), Ok(mut changes)) = (record.pulse(), self.notices(id).await) else { return Vigil::Over };
        loop {
            let (link, was_told) = (bus.link(), timeout(LOOK_INTERVAL, changes.next()).await.is_ok());
            let asked = Instant::now();
            let Ok(found) = self.load(id).await else {
                silent_looks = 0;
                continue;
            };
            let pulse = found.as_ref().and_then(|record| record.pulse()).filter(|pulse| pulse.claim == last.claim);
            let (Some(record), Some(pulse)) = (found, pulse) else { return Vigil::Over };
            if until_alive && pulse.beats > last.beats {
                return Vigil::Alive;
            }
            let was_clear =
                asked.elapsed() < LOOK_INTERVAL && link.connected && link.reconnects == bus.link().reconnects;
            silent_looks = if pulse == last && was_clear && !was_told { silent_looks + 1 } else { 0 };
            last = pulse;
            if silent_looks >= looks {
                return Vigil::Dead(record);
            }
        }
    }
}

/// How long to wait before the next renewal. `None` once `renewal` says that the claim is gone.
pub async fn pause_after_renewal(
    renewal: impl Future<Output = Result<bool, BusError>>,
    interval: Duration,
) -> Option<Duration> {
    match timeout(interval, renewal).await {
        Ok(Ok(is_held)) => is_held.then_some(interval),
        // An outage never ends a run: nobody can take the claim during one either.
        _ => Some(Duration::from_millis(200)),
    }
}

/// Runs `write` until the broker has taken it or has refused it for good.
pub async fn insist<T, F: Future<Output = Result<T, BusError>>>(write: impl Fn() -> F) -> Result<T, BusError> {
    let mut backoff = None;
    loop {
        match write().await {
            Err(final_refusal @ (BusError::Full | BusError::TooLarge(_))) => return Err(final_refusal),
            Err(_) => {
                sleep(backoff.get_or_insert_with(|| Backoff::up_to(Duration::from_millis(500))).next_delay()).await
            }
            done => return done,
        }
    }
}
