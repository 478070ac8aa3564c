//! Pages of jobs, read from the end of their bucket, where each change puts a record.

use std::ops::Range;

use reach_schemas::{AgentId, Name, TaskStatus};

use super::{Job, Jobs, board::Summary};
use crate::{bus::BusError, ledger::Work};

/// A page ends early rather than look at more than about this many revisions.
const MOST_EXAMINED: u64 = 100_000;

pub struct Selection<'a> {
    /// `None` for everyone's.
    pub owner: Option<&'a AgentId>,
    pub status: Option<TaskStatus>,
    pub queue: Option<Name>,
    pub limit: usize,
}

impl Selection<'_> {
    fn admits(&self, job: &Job) -> bool {
        self.owner.is_none_or(|owner| job.envelope.sender.id.as_ref() == Some(owner))
            && self.status.is_none_or(|status| status == job.status())
            && self.queue.as_ref().is_none_or(|queue| *queue == job.request.queue())
    }
}

impl Jobs {
    /// The jobs below revision `before`, and where the next page starts.
    pub async fn list(&self, wanted: &Selection<'_>, before: Option<u64>) -> Result<(Vec<Job>, Option<u64>), BusError> {
        let state = self.records.store().state().await?;
        let mut floor = state.first_seq.max(1);
        if wanted.status.is_some_and(|status| !status.is_settled()) {
            floor = floor.max(Summary::read(self.records.store()).await?.0.first_open);
        }
        let (mut page, mut width, mut examined) = (Vec::<(u64, Job)>::new(), 4 * wanted.limit as u64, 0);
        let mut end = before.unwrap_or(u64::MAX).min(state.last_seq + 1);
        while end > floor && page.len() < wanted.limit && examined < MOST_EXAMINED {
            let (start, mut found) = (end.saturating_sub(width).max(floor), std::collections::VecDeque::new());
            // The first window is open at the top, so that a job which changes just now is not missed.
            let top = if before.is_none() && examined == 0 { u64::MAX } else { end };
            self.scan(start..top, |revision, job| {
                examined += 1;
                if wanted.admits(&job) {
                    found.retain(|(_, older): &(u64, Job)| revision < end || older.id != job.id);
                    found.push_front((revision, job));
                    found.truncate(wanted.limit - page.len());
                }
            })
            .await?;
            page.extend(found);
            end = page.last().filter(|_| page.len() == wanted.limit).map_or(start, |(revision, _)| *revision);
            (width, examined) = (width.saturating_mul(4), examined + 1);
        }
        Ok((page.into_iter().map(|(_, job)| job).collect(), (end > floor).then_some(end)))
    }

    /// Visits the records at these revisions, oldest first.
    pub(super) async fn scan(&self, revisions: Range<u64>, mut visit: impl FnMut(u64, Job)) -> Result<(), BusError> {
        self.records
            .store()
            .scan(">", revisions, |entry| {
                if entry.key().parse::<reach_schemas::JobId>().is_ok() {
                    Job::decode(&entry.value).into_iter().for_each(|job| visit(entry.revision, job));
                }
            })
            .await
    }
}
