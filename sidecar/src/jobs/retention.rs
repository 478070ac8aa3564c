//! Removing settled jobs with their files, and bundles that no open job needs.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::{
    Attempt, Job, Jobs,
    board::Summary,
    bundles::{ARCHIVE, USABLE_FOR},
};
use crate::{
    bus::{BusError, Entry},
    ledger::{Blob, Work},
};

/// Far more than can pass between finding a bundle usable and storing the job that has it.
const SUBMISSION_TIME: Duration = Duration::from_secs(600);

/// Asking the server to remove none costs as much as removing some.
fn may_have_files(job: &Job) -> bool {
    let is_silent = |attempt: &Attempt| {
        attempt.log.length == 0
            && attempt.diff.is_none()
            && attempt.end.as_ref().is_some_and(|end| end.exit_code.is_some())
    };
    job.artifacts.is_some() || !job.attempts.iter().all(is_silent)
}

impl Jobs {
    pub async fn remove_older_than(&self, retention: Duration) -> Result<(), BusError> {
        let (store, now) = (self.records.store(), self.bus.now());
        if store.info().await?.is_none() {
            return self.remove_bundles(HashSet::default()).await;
        }
        // A record's last write is its settlement, so those to remove lie at the start of the stream.
        let first_open = Summary::read(store).await?.0.first_open;
        let mut boundary = store.first_revision_since(now.before(retention)).await?.min(first_open);
        let mut old = Vec::new();
        self.scan(0..boundary, |revision, job| {
            old.push((revision, job.id, job.member.as_ref().map(|member| member.parent), may_have_files(&job)))
        })
        .await?;
        // A sweep's jobs stay for as long as it does. It ended after them, so going backwards meets it first.
        let mut revisions = HashMap::default();
        for (revision, id, parent, _) in old.iter().rev() {
            if let Some(parent) = parent {
                if !revisions.contains_key(parent) {
                    revisions.insert(*parent, self.records.load(*parent).await?.map_or(0, |sweep| sweep.revision));
                }
                boundary = if revisions[parent] >= boundary { *revision } else { boundary };
            } else {
                revisions.insert(*id, *revision);
            }
        }
        for (_, id, ..) in old.iter().filter(|(revision, .., has_files)| *revision < boundary && *has_files) {
            self.remove_files(*id).await?;
        }
        store.purge_below(boundary).await?;

        let (mut in_use, mut is_any_unreadable) = (HashSet::default(), false);
        let note_bundles = |entry: Entry| {
            if entry.key().parse::<reach_schemas::JobId>().is_err() {
                return;
            }
            match Job::decode(&entry.value) {
                Some(job) => in_use.extend(job.sources.iter().filter(|_| job.is_open()).map(|source| source.bundle)),
                None => is_any_unreadable = true,
            }
        };
        store.scan(">", first_open..u64::MAX, note_bundles).await?;
        // A job that a newer release wrote may need any of them.
        if is_any_unreadable { Ok(()) } else { self.remove_bundles(in_use).await }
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
