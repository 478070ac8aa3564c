//! What kind of stream a store is, and creating it.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy};
use reach_schemas::MeshName;

use super::{BusError, Store, store::Info};

/// Below this, a store would be of no use.
const SMALLEST_CAPACITY: i64 = 256 * 1024;

pub struct StoreSpec {
    pub name: String,
    pub kind: Kind,
    /// Messages vanish, in silence, this long after they were written.
    pub retention: Option<Duration>,
    pub capacity: Capacity,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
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
pub enum Capacity {
    Unbounded,
    /// Less, if the server cannot reserve this much. A store that exists keeps its size.
    Preferably(u64),
    Exactly(u64),
}

impl StoreSpec {
    pub fn new(name: impl Into<String>, kind: Kind) -> Self {
        Self { name: name.into(), kind, retention: None, capacity: Capacity::Unbounded }
    }

    /// The stream's name, and what its subjects start with.
    pub(super) fn names(&self, mesh: &MeshName) -> (String, String) {
        let name = format!("reach-{mesh}-{}", self.name);
        match self.kind {
            Kind::Bucket | Kind::Cache => (format!("KV_{name}"), format!("$KV.{name}.")),
            _ => (name, format!("reach.{mesh}.{}.", self.name)),
        }
    }
}

impl Store {
    /// The stream's state and settings. It is created if the server does not have it.
    pub async fn open(&self) -> Result<Info, BusError> {
        let info: Info = match self.api("STREAM.INFO", &()).await {
            Err(BusError::Missing) => match self.create().await {
                // Another sidecar may have been creating it at the same moment.
                Err(refused @ BusError::Refused(_)) => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    self.api("STREAM.INFO", &()).await.map_err(|_| refused)?
                }
                created => created?,
            },
            found => found?,
        };
        let mut wanted = info.config.clone();
        wanted.num_replicas = self.bus().0.replicas.unwrap_or(wanted.num_replicas);
        if let Capacity::Exactly(bytes) = self.0.spec.capacity {
            // Below what it holds, the server would make room by dropping the oldest messages.
            wanted.max_bytes = bytes.max(info.state.bytes * 5 / 4) as i64;
            if info.capacity().is_some_and(|current| (bytes..=wanted.max_bytes as u64).contains(&current)) {
                wanted.max_bytes = info.config.max_bytes;
            }
        }
        if wanted == info.config { Ok(info) } else { self.api("STREAM.UPDATE", &wanted).await }
    }

    async fn create(&self) -> Result<Info, BusError> {
        let StoreSpec { kind, retention, capacity, .. } = self.0.spec;
        let mut config = Config {
            name: self.0.stream.clone(),
            subjects: vec![self.subject(">")],
            max_messages_per_subject: if matches!(kind, Kind::Bucket | Kind::Cache) { 1 } else { -1 },
            max_age: retention.unwrap_or_default(),
            // Newer servers allow only 1,000 unless told a number.
            max_consumers: 1_000_000,
            discard: if matches!(kind, Kind::Log | Kind::Cache) { DiscardPolicy::Old } else { DiscardPolicy::New },
            retention: if kind == Kind::Queue { RetentionPolicy::WorkQueue } else { RetentionPolicy::Limits },
            allow_direct: kind == Kind::Shelf,
            num_replicas: self.bus().0.replicas.unwrap_or(if self.bus().is_cluster() { 3 } else { 1 }),
            ..Default::default()
        };
        let preferred = match capacity {
            Capacity::Unbounded => -1,
            Capacity::Preferably(bytes) | Capacity::Exactly(bytes) => bytes as i64,
        };
        config.max_bytes = preferred;
        loop {
            match self.api("STREAM.CREATE", &config).await {
                Err(BusError::Full)
                    if matches!(capacity, Capacity::Preferably(_)) && config.max_bytes > SMALLEST_CAPACITY =>
                {
                    config.max_bytes /= 2;
                }
                // That was about all the server has, and the other stores need room too.
                Ok(_) if config.max_bytes < preferred => {
                    config.max_bytes /= if config.max_bytes > 4 << 30 { 2 } else { 4 };
                    return self.api("STREAM.UPDATE", &config).await;
                }
                outcome => return outcome,
            }
        }
    }
}
