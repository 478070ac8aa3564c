//! Removing settled tasks and jobs once they are old enough.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Dispatcher;
use crate::{
    access::Tokens,
    bus::{BusError, Store, StoreName, log_retry},
    jobs::Jobs,
    stored,
};

const DAY: Duration = Duration::from_secs(86_400);

/// How long settled work is kept, where this sidecar's flags say so.
#[derive(Clone, Copy)]
pub struct Retention {
    pub tasks: Option<Duration>,
    pub jobs: Option<Duration>,
}

/// What a sidecar of the mesh was last told with a flag.
#[derive(Serialize, Deserialize)]
struct Chosen {
    keep_for: Duration,
}

impl Retention {
    /// For tasks and for jobs.
    async fn periods(self, store: &Store) -> Result<(Duration, Duration), BusError> {
        tokio::try_join!(
            period(store, "setting.retention", self.tasks, DAY),
            period(store, "setting.job-retention", self.jobs, DAY * 30)
        )
    }
}

/// A sidecar without the flag, such as one of `reach run`, must not remove what another was told to keep.
async fn period(store: &Store, key: &str, given: Option<Duration>, default: Duration) -> Result<Duration, BusError> {
    let found = store.get(key).await?;
    let chosen = found.and_then(|found| stored::decode::<Chosen>(&found.value)).map(|chosen| chosen.keep_for);
    let Some(keep_for) = given else { return Ok(chosen.unwrap_or_default().max(default)) };
    if chosen != given {
        store.put(key, stored::encode(&Chosen { keep_for })).await?;
    }
    Ok(keep_for)
}

impl Dispatcher {
    /// It begins at once: a shorter retention is how room is made, and a mesh may run for only minutes at a time.
    pub async fn remove_old_work(self: Arc<Self>, jobs: Arc<Jobs>, tokens: Arc<Tokens>, retention: Retention) {
        let settings = Store::new(&self.router.bus, StoreName::Duties);
        let mut interval = Duration::from_secs(1);
        loop {
            self.router.bus.until_connected().await;
            self.router.ranking.forget_the_departed();
            let cleaning = async {
                let (for_tasks, for_jobs) = retention.periods(&settings).await?;
                interval = (for_tasks.min(for_jobs) / 10).clamp(Duration::from_millis(200), Duration::from_secs(600));
                // The duty is named after the periods, so that one held under earlier settings does not delay these.
                let duty = format!("retention-{}-{}", for_tasks.as_millis(), for_jobs.as_millis());
                if !self.duties.take(&duty, interval * 2).await {
                    return Ok(());
                }
                let removals = [
                    self.router.tasks.remove_older_than(for_tasks).await,
                    jobs.remove_older_than(for_jobs).await,
                    self.router.ranking.remove_old_figures().await,
                    tokens.remove_expired().await,
                ];
                removals.into_iter().collect()
            };
            if let Err(error) = cleaning.await {
                log_retry("remove old tasks and jobs", &error);
                interval = interval.min(Duration::from_secs(10));
            }
            sleep(interval).await;
        }
    }
}
