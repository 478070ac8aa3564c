//! Trying a request to the broker again: with a backoff, a limit and a line in the log.

use std::{fmt::Display, sync::LazyLock, time::Duration};

use foldhash::HashMap;
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use reach_schemas::ErrorCode;
use tokio::time::{Instant, sleep};

use super::{Bus, BusError};
use crate::retry::Backoff;

const MAX_PAUSE: Duration = Duration::from_millis(500);

/// An outage is waited out. A server that is there and keeps refusing is given up after this long.
const REFUSAL_LIMIT: Duration = Duration::from_secs(15);

const START_PATIENCE: Duration = Duration::from_secs(15);

/// Thousands of calls can fail for one cause, so each activity is logged this often at most.
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Warns that `activity` has failed and will be tried again.
pub fn log_retry(activity: &'static str, error: &dyn Display) {
    static LAST_LOGGED: LazyLock<Mutex<HashMap<&str, Instant>>> = LazyLock::new(Mutex::default);
    let mut last_logged = LAST_LOGGED.lock();
    if last_logged.get(activity).is_none_or(|last| last.elapsed() >= LOG_INTERVAL) {
        last_logged.insert(activity, Instant::now());
        tracing::warn!(%error, "cannot {activity}; will try again");
    }
}

/// The failures of one piece of work so far.
pub struct Retries {
    activity: &'static str,
    /// Boxed and made late, since most work never fails.
    backoff: Option<Box<Backoff>>,
    refused_since: Option<Instant>,
}

impl Retries {
    /// `activity` completes "cannot …".
    pub fn to(activity: &'static str) -> Self {
        Self { activity, backoff: None, refused_since: None }
    }

    /// Pauses before the next try, or returns the error if there should be none.
    pub async fn after(&mut self, error: BusError) -> Result<(), BusError> {
        match error {
            BusError::Full | BusError::TooLarge(_) => return Err(error),
            BusError::Refused(_) => {
                if self.refused_since.get_or_insert_with(Instant::now).elapsed() > REFUSAL_LIMIT {
                    tracing::warn!(%error, "cannot {}; giving up", self.activity);
                    return Err(error);
                }
            }
            _ => self.refused_since = None,
        }
        self.pause(&error).await;
        Ok(())
    }

    /// For a read whose error no longer tells an outage from a refusal. While the link is up, it counts as a refusal.
    pub async fn after_read(&mut self, bus: &Bus, error: reach_schemas::Error) -> reach_schemas::Result<()> {
        if error.code != ErrorCode::BrokerUnavailable {
            return Err(error);
        }
        let cause = if bus.is_connected() { BusError::Refused(error.message.clone()) } else { BusError::Disconnected };
        self.after(cause).await.map_err(|_| error)
    }

    /// For work that is limited in another way, or that the process cannot do without.
    pub async fn pause(&mut self, error: &(dyn Display + Sync)) {
        log_retry(self.activity, error);
        sleep(self.backoff.get_or_insert_with(|| Box::new(Backoff::up_to(MAX_PAUSE))).next_delay()).await;
    }
}

/// Runs `request` until the broker has taken it or has refused it for good.
pub async fn insist<T, F>(activity: &'static str, request: impl Fn() -> F) -> Result<T, BusError>
where
    F: Future<Output = Result<T, BusError>>,
{
    let mut retries = Retries::to(activity);
    loop {
        match request().await {
            Err(error) => retries.after(error).await?,
            done => return done,
        }
    }
}

/// Runs `request` through the elections of a cluster that has just started.
pub async fn while_starting<T, F>(request: impl Fn() -> F) -> Result<T, BusError>
where
    F: Future<Output = Result<T, BusError>>,
{
    let (deadline, mut retries) = (Instant::now() + START_PATIENCE, Retries::to("open the mesh yet"));
    loop {
        match request().await {
            Err(error) if error.is_uncertain() && Instant::now() < deadline => retries.pause(&error).await,
            done => return done,
        }
    }
}

/// As [`while_starting`], once JetStream is known to be there. A cluster's new stream is silent until it has a leader.
pub async fn while_creating<T, F>(request: impl Fn() -> F) -> Result<T, BusError>
where
    F: Future<Output = Result<T, BusError>>,
{
    let as_election = |error| match error {
        BusError::NoJetStream | BusError::Missing => BusError::Unavailable("a new stream has no leader yet".into()),
        other => other,
    };
    while_starting(|| request().map_err(as_election)).await
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_waited_out_and_a_refusal_is_given_up_with_few_tries() {
        let (started, tries) = (Instant::now(), Cell::new(0));
        let through_outage = insist("write", || async {
            if started.elapsed() > REFUSAL_LIMIT * 10 { Ok(()) } else { Err(BusError::Disconnected) }
        });
        assert!(through_outage.await.is_ok());

        let refused = insist("write", || async {
            tries.set(tries.get() + 1);
            Err::<(), _>(BusError::Refused("the stream is sealed".into()))
        });
        assert!(matches!(refused.await, Err(BusError::Refused(_))));
        assert!((2..100).contains(&tries.get()));
    }
}
