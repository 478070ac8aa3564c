//! The right to run a piece of work: taken by compare-and-set, renewed while it runs, and lost only by falling silent.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Ledger, Record, Work};
use crate::bus::{BusError, Retries, log_retry};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// It does not grow: a claim is lost a few seconds after the broker is back.
const RENEWAL_RETRY: Duration = Duration::from_millis(200);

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
        let mut retries = Retries::to("watch a claim");
        loop {
            let (link, was_told) = (bus.link(), timeout(LOOK_INTERVAL, changes.next()).await.is_ok());
            let asked = Instant::now();
            let found = match self.load(id).await {
                Ok(found) => found,
                Err(error) => {
                    if retries.after(error).await.is_err() {
                        return Vigil::Over;
                    }
                    silent_looks = 0;
                    continue;
                }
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
    match timeout(interval, renewal).await.unwrap_or(Err(BusError::NoAnswer)) {
        Ok(is_held) => is_held.then_some(interval),
        // An outage never ends a run: nobody can take the claim during one either.
        Err(error) => {
            log_retry("renew a claim", &error);
            Some(RENEWAL_RETRY.mul_f64(rand::random_range(0.5..1.5)))
        }
    }
}
