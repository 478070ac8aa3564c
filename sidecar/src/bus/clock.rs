//! Time that all sidecars agree on, whatever their hosts' clocks say.

use std::{
    ops::Add,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// Milliseconds since 1970 on the broker's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ServerTime(pub u64);

impl ServerTime {
    pub(super) fn from_nanos(nanos: i128) -> Self {
        Self((nanos / 1_000_000) as u64)
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis() as u64))
    }
}

impl Add<Duration> for ServerTime {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64))
    }
}

impl From<ServerTime> for reach_schemas::Timestamp {
    fn from(time: ServerTime) -> Self {
        let time: SystemTime = UNIX_EPOCH + Duration::from_millis(time.0);
        time.into()
    }
}

/// The last reading of the server's clock, carried forward on the local monotonic one.
pub(super) struct Clock(Mutex<(Instant, ServerTime)>);

impl Clock {
    /// It is set when the first mirror is built, before anything reads it.
    pub fn unset() -> Self {
        Self(Mutex::new((Instant::now(), ServerTime::default())))
    }

    pub fn set(&self, time: ServerTime) {
        *self.0.lock() = (Instant::now(), time);
    }

    pub fn now(&self) -> ServerTime {
        let (read_at, reading) = *self.0.lock();
        reading + read_at.elapsed()
    }
}
