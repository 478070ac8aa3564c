//! Creating a store's stream, and changing its settings.

use std::time::Duration;

use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    BusError, Store,
    account::AccountLimits,
    layout::{Capacity, Kind},
    store::Info,
};

/// Newer servers allow only 1,000 unless told a number.
const MAX_CONSUMERS: i64 = 1_000_000;

impl Store {
    /// The stream's state and settings. It is created if the server does not have it.
    pub async fn open(&self) -> Result<Info, BusError> {
        let info = match self.info().await? {
            Some(info) => info,
            None => Box::pin(self.create_missing()).await?,
        };
        match self.bus().0.replicas {
            Some(replicas) if info.config["num_replicas"] != replicas => {
                self.update(&info, json!({"num_replicas": replicas})).await
            }
            _ => Ok(info),
        }
    }

    async fn create_missing(&self) -> Result<Info, BusError> {
        let limits = self.bus().account().await?.limits;
        if !limits.max_bytes_required && matches!(self.0.spec.capacity, Capacity::Unbounded(_)) {
            return self.create(&limits, json!({})).await;
        }
        Box::pin(self.bus().size_stores()).await?;
        self.info().await?.ok_or(BusError::Missing)
    }

    /// `settings` are laid over the store's usual ones.
    pub(super) async fn create(&self, limits: &AccountLimits, settings: Value) -> Result<Info, BusError> {
        let kind = self.0.spec.kind;
        let mut config = json!(Config {
            name: self.0.stream.clone(),
            subjects: vec![self.subject(">")],
            max_messages_per_subject: if matches!(kind, Kind::Bucket | Kind::Cache) { 1 } else { -1 },
            max_age: self.0.spec.retention.unwrap_or_default(),
            max_bytes: -1,
            max_consumers: (if limits.max_consumers > 0 { limits.max_consumers } else { MAX_CONSUMERS }) as i32,
            discard: if matches!(kind, Kind::Log | Kind::Cache) { DiscardPolicy::Old } else { DiscardPolicy::New },
            retention: if kind == Kind::Queue { RetentionPolicy::WorkQueue } else { RetentionPolicy::Limits },
            allow_direct: kind == Kind::Shelf,
            ..Default::default()
        });
        merge(&mut config, settings);
        // A client cannot see how many servers keep streams, so it asks for three and then for fewer.
        let chosen = self.bus().0.replicas;
        let mut replicas = chosen.unwrap_or(3);
        loop {
            config["num_replicas"] = replicas.into();
            match self.api("STREAM.CREATE", &config).await {
                Err(BusError::TooFewServers(_)) if chosen.is_none() && replicas > 1 => replicas -= 1,
                Err(BusError::TooFewServers(cause)) => {
                    return Err(BusError::Refused(format!("{cause}: lower --replicas")));
                }
                // Another process may have been creating it at the same moment.
                Err(refused @ BusError::Refused(_)) => {
                    sleep(Duration::from_millis(100)).await;
                    return self.info().await?.ok_or(refused);
                }
                created => return created,
            }
        }
    }

    /// Changes only these settings. The others go back as the server gave them, known to this release or not.
    pub(super) async fn update(&self, info: &Info, settings: Value) -> Result<Info, BusError> {
        let mut config = info.config.clone();
        merge(&mut config, settings);
        self.api("STREAM.UPDATE", &config).await
    }
}

fn merge(config: &mut Value, settings: Value) {
    match settings {
        Value::Object(fields) => fields.into_iter().for_each(|(name, value)| merge(&mut config[name], value)),
        value => *config = value,
    }
}
