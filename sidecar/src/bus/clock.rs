//! Time that all sidecars agree on, whatever their hosts' clocks say.

use std::{
    ops::Add,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::sleep};

use super::{Bus, Store, StoreName};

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

/// A reading that is older than this is taken again when the clock is used.
const READING_LASTS: Duration = Duration::from_secs(1);

/// A moment on a local clock that nobody sets, and that runs on while the machine is suspended.
#[derive(Clone, Copy)]
pub(super) struct Uptime(Duration);

impl Uptime {
    pub fn now() -> Self {
        #[cfg(target_os = "linux")]
        let clock = ClockId::Boottime;
        #[cfg(not(target_os = "linux"))]
        let clock = ClockId::Monotonic;
        Self(clock_gettime(clock).try_into().unwrap_or_default())
    }
}

/// The last reading of the server's clock, carried forward on the local one.
#[derive(Default)]
pub(super) struct Clock {
    /// It is first set when the first store is opened, before anything reads it.
    reading: Mutex<Option<Reading>>,
    pub is_stale: Notify,
}

#[derive(Clone, Copy)]
struct Reading {
    taken: Uptime,
    /// Since 1970.
    time: Duration,
}

impl Reading {
    fn age(self, now: Uptime) -> Duration {
        now.0.saturating_sub(self.taken.0)
    }

    /// The server stamped its answer with `stamp`, between `asked` and `now`. An estimate that fits is kept, so an
    /// answer that was held up cannot set the clock back.
    fn corrected(known: Option<Self>, stamp: Duration, asked: Uptime, now: Uptime) -> Self {
        let estimate = known.map_or(stamp, |known| known.time + known.age(now));
        Self { taken: now, time: estimate.clamp(stamp, stamp + now.0.saturating_sub(asked.0)) }
    }
}

impl Clock {
    pub fn correct(&self, stamp: SystemTime, asked: Uptime) {
        let stamp = stamp.duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut reading = self.reading.lock();
        *reading = Some(Reading::corrected(*reading, stamp, asked, Uptime::now()));
    }

    pub fn now(&self) -> ServerTime {
        let Some(reading) = *self.reading.lock() else { return ServerTime::default() };
        let age = reading.age(Uptime::now());
        if age > READING_LASTS {
            self.is_stale.notify_one();
        }
        ServerTime((reading.time + age).as_millis() as u64)
    }
}

impl Bus {
    /// Follows the server's clock when that jumps, as when its machine wakes. An idle process asks nothing.
    pub async fn follow_clock(self) {
        let any_store = Store::new(&self, StoreName::Access);
        loop {
            self.0.clock.is_stale.notified().await;
            let _corrects_the_clock = any_store.info().await;
            sleep(READING_LASTS / 2).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_follows_a_jump_either_way_but_not_an_answer_that_was_held_up() {
        let seconds = Duration::from_secs;
        let known = Some(Reading { taken: Uptime(seconds(0)), time: seconds(1000) });
        let corrected =
            |stamp, asked| Reading::corrected(known, seconds(stamp), Uptime(seconds(asked)), Uptime(seconds(10))).time;
        assert_eq!(corrected(5000, 10), seconds(5000));
        assert_eq!(corrected(200, 10), seconds(200));
        assert_eq!(corrected(1006, 6), seconds(1010));
    }
}
