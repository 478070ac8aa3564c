//! Removing settled jobs with their files, and bundles that no open job needs.

use std::time::Duration;

use foldhash::HashSet;

use super::{
    Jobs,
    board::Summary,
    bundles::{ARCHIVE, USABLE_FOR},
};
use crate::{bus::BusError, ledger::Blob};

/// Far more than can pass between finding a bundle usable and storing the job that has it.
const SUBMISSION_TIME: Duration = Duration::from_secs(600);

impl Jobs {
    pub async fn remove_older_than(&self, retention: Duration) -> Result<(), BusError> {
        let (store, now) = (self.records.store(), self.bus.now());
        if store.info().await?.is_none() {
            return self.remove_bundles(HashSet::default()).await;
        }
        // A record's last write is its settlement, so those to remove lie at the start of the stream.
        let first_open = Summary::read(store).await?.0.first_open;
        let boundary = store.first_revision_since(now.before(retention)).await?.min(first_open);
        let mut with_files = Vec::new();
        self.scan(0..boundary, |_, job| {
            let has_files = |attempt: &super::Attempt| {
                attempt.log.length > 0
                    || job.attempts.len() > 1
                    || attempt.end.as_ref().is_none_or(|end| end.exit_code.is_none())
            };
            with_files.extend((job.artifacts.is_some() || job.attempts.iter().any(has_files)).then_some(job.id));
        })
        .await?;
        for job in with_files {
            self.remove_files(job).await?;
        }
        store.purge_below(boundary).await?;

        let mut in_use = HashSet::default();
        self.scan(first_open..u64::MAX, |_, job| {
            in_use.extend(job.sources.iter().filter(|_| job.is_open()).map(|source| source.bundle));
        })
        .await?;
        self.remove_bundles(in_use).await
    }

    async fn remove_bundles(&self, in_use: HashSet<reach_schemas::BundleId>) -> Result<(), BusError> {
        let store = self.files.store();
        let keys = store.counts(&format!("*.{ARCHIVE:x}")).await?;
        if keys.is_empty() {
            return Ok(());
        }
        let young_from = store.first_revision_since(self.bus.now().before(USABLE_FOR + SUBMISSION_TIME)).await?;
        for (key, _) in keys {
            if let Some((bundle, _)) = Blob::parse_key(&key).filter(|(bundle, _)| !in_use.contains(bundle))
                && store.get(&key).await?.is_some_and(|last| last.revision < young_from)
            {
                self.remove_files(bundle).await?;
            }
        }
        Ok(())
    }
}
