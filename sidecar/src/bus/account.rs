//! What the NATS account allows.

use std::{collections::HashMap, time::Duration};

use async_nats::{HeaderMap, header::NATS_EXPECTED_STREAM};
use futures_util::future::try_join_all;
use serde::Deserialize;
use tokio::time::timeout;

use super::{Bus, BusError, Store, StoreName};

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// Zero or less stands for no limit.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct AccountLimits {
    pub max_streams: i64,
    pub max_consumers: i64,
    pub storage_max_stream_bytes: i64,
    pub max_bytes_required: bool,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Tier {
    pub streams: usize,
    pub limits: AccountLimits,
}

impl Bus {
    pub(super) async fn account(&self) -> Result<Tier, BusError> {
        #[derive(Deserialize)]
        struct Account {
            #[serde(flatten)]
            whole: Tier,
            /// Some accounts have their limits by the number of replicas, under `R1`, `R3` and so on.
            #[serde(default)]
            tiers: HashMap<String, Tier>,
        }

        let Account { whole, tiers } = self.api("INFO".into(), &()).await?;
        let replicas = self.0.replicas.unwrap_or(3);
        Ok(tiers.get(&format!("R{replicas}")).or(tiers.get("R1")).copied().unwrap_or(whole))
    }

    /// Joined domains share their subjects, so two meshes of one name would store each other's messages.
    async fn check_domain(&self) -> Result<(), BusError> {
        let blobs = Store::new(self, StoreName::Blobs);
        if blobs.info().await?.is_some() {
            return Ok(());
        }
        // A stream that hears this answers that it is not the one meant, and stores nothing.
        let mut headers = HeaderMap::new();
        headers.insert(NATS_EXPECTED_STREAM, "none");
        let answer =
            timeout(PROBE_TIMEOUT, self.request(blobs.subject("probe"), Some(headers), Default::default())).await;
        if matches!(answer, Ok(Ok(_))) && blobs.info().await?.is_none() {
            return Err(BusError::Refused(format!(
                "another JetStream domain has the mesh \"{}\". Join it with --nats-domain, or choose another --mesh",
                self.mesh()
            )));
        }
        Ok(())
    }

    /// Most streams are created when first needed. An account that cannot hold them all had better say so now.
    pub async fn check_account(&self) -> Result<(), BusError> {
        self.check_domain().await?;
        let Tier { streams, limits } = self.account().await?;
        let Some(allowed) = usize::try_from(limits.max_streams).ok().filter(|allowed| *allowed > 0) else {
            return Ok(());
        };
        let stores: Vec<_> = StoreName::all().map(|name| Store::new(self, name)).collect();
        let existing = try_join_all(stores.iter().map(Store::info)).await?.into_iter().flatten().count();
        let needed = streams.saturating_sub(existing) + stores.len();
        if allowed < needed {
            return Err(BusError::Refused(format!(
                "the account's max_streams is {allowed}, and a mesh needs {}. Raise it to {needed} or more",
                stores.len()
            )));
        }
        Ok(())
    }
}
