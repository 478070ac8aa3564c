//! The streams of a mesh: their names, kinds and sizes.

use std::time::Duration;

use reach_schemas::MeshName;

/// Each consumer slows every publish to its stream, so agents' queues are spread over several.
pub const SHARDS: usize = 16;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const DAY: Duration = Duration::from_secs(86_400);
const WEEK: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Copy, PartialEq)]
pub enum StoreName {
    Leases,
    Access,
    Ranking,
    Duties,
    Budgets,
    Cancelled,
    Tasks,
    Blobs,
    Queue(usize),
    Settled,
    Jobs,
    Files,
    Workers,
    Calls,
    Failures,
}

pub(super) struct StoreSpec {
    pub name: String,
    pub kind: Kind,
    /// Messages vanish, in silence, this long after they were written.
    pub retention: Option<Duration>,
    pub capacity: Capacity,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// One value for each key.
    Bucket,
    /// As a bucket, but when full it drops its oldest.
    Cache,
    /// Any number of messages for each key. When full, it refuses more.
    Shelf,
    /// As a shelf, but when full it drops its oldest.
    Log,
    /// A message stays until it is acknowledged.
    Queue,
}

#[derive(Clone, Copy)]
pub(super) enum Capacity {
    /// This many bytes, or its share if the server has less.
    Bounded(u64),
    /// No limit, unless the account requires one of every stream. Then as the above.
    Unbounded(u64),
}

/// The sizes that an operator has chosen.
#[derive(Clone, Copy, Default)]
pub struct StorageLimits {
    /// Half for records and half for blobs.
    pub tasks: Option<u64>,
    pub job_files: Option<u64>,
}

impl StorageLimits {
    /// The size, and the flag that gave it.
    pub(super) fn of(self, store: StoreName) -> Option<(u64, &'static str)> {
        match store {
            StoreName::Tasks | StoreName::Blobs => Some((self.tasks? / 2, "--max-storage")),
            StoreName::Files => Some((self.job_files?, "--max-job-storage")),
            _ => None,
        }
    }
}

impl StoreName {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        use StoreName::*;
        let bounded = [Files, Tasks, Blobs, Jobs, Calls, Failures, Budgets];
        let others = [Leases, Access, Ranking, Duties, Cancelled, Settled, Workers];
        bounded.into_iter().chain(others).chain((0..SHARDS).map(Queue))
    }

    pub(super) fn spec(self) -> StoreSpec {
        use Capacity::*;
        let spec = |name: &str, kind, retention, capacity| StoreSpec { name: name.into(), kind, retention, capacity };
        match self {
            // For that long an agent whose lease ran out is "expired" and not "unknown".
            Self::Leases => spec("leases", Kind::Bucket, Some(WEEK), Unbounded(256 * MIB)),
            Self::Access => spec("access", Kind::Bucket, None, Unbounded(64 * MIB)),
            Self::Ranking => spec("ranking", Kind::Bucket, None, Unbounded(64 * MIB)),
            Self::Duties => spec("duties", Kind::Bucket, None, Unbounded(MIB)),
            // These two last as long as any task of a tree can live.
            Self::Budgets => spec("budgets", Kind::Cache, Some(WEEK), Bounded(256 * MIB)),
            Self::Cancelled => spec("cancelled", Kind::Bucket, Some(WEEK), Unbounded(64 * MIB)),
            Self::Tasks => spec("tasks", Kind::Bucket, None, Bounded(4 * GIB)),
            Self::Blobs => spec("blobs", Kind::Shelf, None, Bounded(4 * GIB)),
            Self::Queue(shard) => spec(&format!("queue{shard}"), Kind::Queue, None, Unbounded(512 * MIB)),
            Self::Settled => spec("settled", Kind::Shelf, None, Unbounded(512 * MIB)),
            Self::Jobs => spec("jobs", Kind::Bucket, None, Bounded(GIB)),
            Self::Files => spec("files", Kind::Shelf, None, Bounded(32 * GIB)),
            Self::Workers => spec("workers", Kind::Bucket, Some(DAY), Unbounded(64 * MIB)),
            Self::Calls => spec("calls", Kind::Log, Some(WEEK), Bounded(GIB)),
            Self::Failures => spec("failures", Kind::Log, Some(WEEK), Bounded(256 * MIB)),
        }
    }
}

impl StoreSpec {
    /// The stream's name, and what its subjects start with.
    pub fn names(&self, mesh: &MeshName) -> (String, String) {
        let name = format!("reach-{mesh}-{}", self.name);
        match self.kind {
            Kind::Bucket | Kind::Cache => (format!("KV_{name}"), format!("$KV.{name}.")),
            _ => (name, format!("reach.{mesh}.{}.", self.name)),
        }
    }
}
