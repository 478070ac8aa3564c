//! A worker's chores: keeping its offer in force, and clearing up after runs that it did not see to their end.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{Worker, home::remove_tree, outputs::KEEP};
use crate::{bus::BusError, ledger::Work, work::blocking};

/// Changes of the offer are gathered for this long.
const OFFER_DELAY: Duration = Duration::from_millis(50);
const CLEANING_INTERVAL: Duration = Duration::from_secs(3600);

impl Worker {
    pub(super) async fn keep_offering(&self) {
        let (mut published, mut due) = (None, Instant::now());
        loop {
            let offer = Some(self.offer());
            if (offer != published || due <= Instant::now())
                && self.jobs.publish_offer(self.home.id, offer.as_ref()).await.is_ok()
            {
                (published, due) = (offer, Instant::now() + self.settings.lease / 4);
            }
            sleep(OFFER_DELAY).await;
            let _ = timeout_at(due, self.has_news.notified()).await;
        }
    }

    /// Those runs are known to be dead, so their jobs need not wait for the lease to end.
    pub(super) async fn disown_earlier_runs(&self) -> Result<(), BusError> {
        let is_ours = |job: &&crate::jobs::Record| {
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
                let folder = self.home.folder_of(id);
                let is_needed = self
                    .jobs
                    .load(id)
                    .await
                    .map(|found| found.is_some_and(|job| !job.is_settled() || folder.join(KEEP).exists()));
                if is_needed.is_ok_and(|is_needed| !is_needed) && !self.state.lock().running.contains_key(&id) {
                    for (_, sandbox) in self.machines.iter().flat_map(|machine| &machine.sandboxes) {
                        sandbox.remove(id).await;
                    }
                    let _ = blocking(move || remove_tree(&folder)).await;
                }
            }
            sleep(CLEANING_INTERVAL).await;
        }
    }
}
