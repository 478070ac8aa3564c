//! Refusing new work while there is still room for the results of what was accepted.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::bus::{BusError, Store};

const READING_LASTS: Duration = Duration::from_secs(1);

/// What the server adds to each message, about.
const OVERHEAD: u64 = 160;

/// The managed server's disk counts as full with less than this free, or than a fifth of a small disk.
const DISK_RESERVE: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub enum Purpose {
    NewWork,
    /// Starting an accepted task. It had better wait than run and lose its result.
    Run,
    Result,
}

/// A store of bounded size, and how full it is.
pub struct Bounded {
    pub store: Store,
    gauge: Mutex<Gauge>,
}

#[derive(Clone, Copy, Default)]
struct Gauge {
    read_at: Option<Instant>,
    used: u64,
    capacity: u64,
    /// Written by this sidecar since the reading. Much of it replaces what was there.
    growth: u64,
    disk_free: u64,
    disk_reserve: u64,
}

impl Bounded {
    pub fn new(store: Store) -> Self {
        Self { store, gauge: Mutex::default() }
    }

    pub fn note_growth(&self, bytes: usize) {
        self.gauge.lock().growth += bytes as u64 + OVERHEAD;
    }

    /// From 0 to 1.
    pub async fn fill(&self) -> f64 {
        let info = self.store.info().await.ok().flatten();
        info.and_then(|info| Some(info.state.bytes as f64 / info.capacity()? as f64)).unwrap_or(0.0)
    }

    pub async fn check_room(&self, bytes: usize, purpose: Purpose) -> Result<(), BusError> {
        if self.needs_reading() {
            Box::pin(self.read_gauge()).await?;
        }
        let Gauge { used, capacity, growth, disk_free, disk_reserve, .. } = *self.gauge.lock();
        let (percent, disk_reserve) = match purpose {
            Purpose::NewWork => (80, disk_reserve),
            Purpose::Run => (90, disk_reserve / 2),
            // The rest is for the small records that say a result was lost.
            Purpose::Result => (97, 0),
        };
        let coming = growth + bytes as u64;
        // A result is not given up for a disk that is full only for now: its write is tried until it goes through.
        let fits_on_disk = matches!(purpose, Purpose::Result) || coming + disk_reserve <= disk_free;
        let fits = fits_on_disk && used + coming <= capacity / 100 * percent;
        if fits { Ok(()) } else { Err(BusError::Full) }
    }

    /// One caller takes the reading; the others go on with the last.
    fn needs_reading(&self) -> bool {
        let mut gauge = self.gauge.lock();
        let Some(read_at) = gauge.read_at else { return true };
        let is_stale = read_at.elapsed() > READING_LASTS || gauge.growth > gauge.capacity.min(gauge.disk_free) / 50;
        if is_stale {
            (gauge.read_at, gauge.growth) = (Some(Instant::now()), 0);
        }
        is_stale
    }

    async fn read_gauge(&self) -> Result<(), BusError> {
        let disk = self.store.bus().disk().and_then(|folder| rustix::fs::statvfs(folder).ok());
        let (disk_free, disk_reserve) = disk.map_or((u64::MAX, 0), |disk| {
            (disk.f_bavail * disk.f_frsize, DISK_RESERVE.min(disk.f_blocks * disk.f_frsize / 5))
        });
        let info =
            self.store.open().await.map_err(|error| if disk_free < disk_reserve { BusError::Full } else { error })?;
        let (used, capacity) = (info.state.bytes, info.capacity().unwrap_or(u64::MAX));
        *self.gauge.lock() =
            Gauge { read_at: Some(Instant::now()), used, capacity, growth: 0, disk_free, disk_reserve };
        Ok(())
    }
}
