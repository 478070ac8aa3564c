//! A worker's chores: keeping its offer in force, and clearing up after runs that it did not see to their end.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    Worker,
    execution::is_cut_short,
    home::remove_tree,
    outputs::{KEEP, Outputs},
};
use crate::{
    bus::{BusError, Retries},
    jobs::{Attempt, Job, Record},
    ledger::Work,
    work::blocking,
};

/// Changes of the offer are gathered for this long.
const OFFER_DELAY: Duration = Duration::from_millis(50);
const CLEANING_INTERVAL: Duration = Duration::from_secs(3600);

impl Worker {
    pub(super) async fn keep_offering(&self) {
        let (mut published, mut due) = (None, Instant::now());
        let mut retries = Retries::to("publish this worker's state");
        loop {
            let offer = Some(self.offer());
            if offer != published || due <= Instant::now() {
                if let Err(error) = self.jobs.publish_offer(self.home.id, offer.as_ref()).await {
                    retries.pause(&error).await;
                    continue;
                }
                (published, due) = (offer, Instant::now() + self.settings.lease / 4);
            }
            sleep(OFFER_DELAY).await;
            let _ = timeout_at(due, self.has_news.notified()).await;
        }
    }

    /// Those runs are known to be dead, so their jobs need not wait for the lease to end.
    pub(super) async fn disown_earlier_runs(&self) -> Result<(), BusError> {
        let is_ours = |job: &&Record| {
            job.pulse().is_some() && job.attempts.last().is_some_and(|attempt| attempt.holder.worker_id == self.home.id)
        };
        let earlier: Vec<_> = self.board.read().open.values().filter(is_ours).cloned().collect();
        for job in earlier {
            self.jobs.declare_lost(job, "its worker was restarted").await?;
        }
        Ok(())
    }

    /// An open job's folder stays for its next attempt, and one with unstored files for as long as the job is kept.
    pub(super) async fn remove_old_folders(self: Arc<Self>) {
        loop {
            for id in self.home.jobs_with_folders() {
                let Ok(job) = self.jobs.load(id).await else { continue };
                if job.as_ref().is_some_and(|job| !job.is_settled()) || self.state.lock().running.contains_key(&id) {
                    continue;
                }
                let folder = self.home.folder_of(id);
                if let Some(job) = job
                    && (self.salvage(job, &folder).await.is_err() || folder.join(KEEP).exists())
                {
                    continue;
                }
                for (_, sandbox) in self.machines.iter().flat_map(|machine| &machine.sandboxes) {
                    sandbox.remove(id).await;
                }
                let _ = blocking(move || remove_tree(&folder)).await;
            }
            sleep(CLEANING_INTERVAL).await;
        }
    }

    /// Stores the outputs of a job whose last run was cut short here, and which never ran again.
    async fn salvage(&self, job: Record, folder: &Path) -> anyhow::Result<()> {
        let is_ours = |attempt: &&Attempt| {
            attempt.holder.worker_id == self.home.id
                && attempt.end.as_ref().is_some_and(|end| is_cut_short(end.outcome))
        };
        let Some(attempt) = job.attempts.last().filter(is_ours).filter(|_| job.artifacts.is_none()) else {
            return Ok(());
        };
        // Which files it came with is no longer known, so of the working folder only those that it names count.
        let (owned, globs) = (folder.to_owned(), job.request.outputs.clone().unwrap_or_default());
        let outputs = blocking(move || Outputs::before(&owned, Some(&globs))).await?;
        let machine =
            self.machines.iter().find(|machine| machine.host() == attempt.holder.host).context("its host is gone")?;
        let left = machine.sandboxes[0].1.fetch(job.id, folder, &outputs, &Default::default()).await;
        let artifacts = outputs.store(self.jobs.artifact_writer(job.id), &self.home.name, folder, left).await;
        self.jobs.change(job, |job, _| artifacts.map(|_| Job { artifacts, ..job })).await?;
        Ok(())
    }
}
