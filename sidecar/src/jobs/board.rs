//! The open jobs, mirrored in memory by workers and by the steward.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use reach_schemas::{JobId, Name};
use serde::{Deserialize, Serialize};

use super::{Demand, Job, Jobs, Rank, Record, State};
use crate::{
    bus::{BusError, Entry, Mirror, Replica, ServerTime, Store},
    ledger::Work,
    stored,
};

/// The one key of the bucket that is not a job's id.
pub(super) const SUMMARY: &str = "summary";

/// What the steward last saw. It spares everyone else from reading a month of settled jobs.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Summary {
    /// Every open job lies at this revision or later, and always will: a change only moves a record to the end.
    pub first_open: u64,
    pub open: usize,
    pub running: usize,
    pub queues: BTreeMap<Name, Backlog>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Backlog {
    pub waiting: usize,
    pub oldest: ServerTime,
}

impl Summary {
    /// With its revision, which is 0 if there is none yet.
    pub async fn read(store: &Store) -> Result<(Self, u64), BusError> {
        let found = store.get(SUMMARY).await?;
        Ok(found.map(|found| (stored::decode(&found.value).unwrap_or_default(), found.revision)).unwrap_or_default())
    }
}

#[derive(Default)]
pub struct Board {
    pub open: HashMap<JobId, Record>,
    /// The queued jobs, in one line for each kind. Only the first of a line can be next.
    pub lines: HashMap<Demand, BTreeMap<Rank, JobId>>,
    /// Of records from a newer release, which may be open.
    unreadable: HashMap<JobId, u64>,
    position: u64,
    /// The revision of the last change to a job.
    pub(super) last_change: u64,
}

impl Replica for Board {
    async fn first_needed(store: &Store) -> Result<u64, BusError> {
        Ok(Summary::read(store).await?.0.first_open)
    }

    fn apply(&mut self, entry: &Entry) {
        self.position = entry.revision;
        let Ok(id) = entry.key().parse() else { return };
        self.last_change = entry.revision;
        self.unreadable.remove(&id);
        if let Some(job) = self.open.remove(&id).filter(|job| matches!(job.state, State::Queued { .. })) {
            let demand = Demand::of(&job);
            if self.lines.get_mut(&demand).is_some_and(|line| line.remove(&job.rank()).is_some() && line.is_empty()) {
                self.lines.remove(&demand);
            }
        }
        match Job::decode(&entry.value) {
            Some(job) if job.is_open() => {
                if let State::Queued { .. } = job.state {
                    self.lines.entry(Demand::of(&job)).or_default().insert(job.rank(), id);
                }
                self.open.insert(id, Record { value: job, revision: entry.revision });
            }
            Some(_) => {}
            None => drop(self.unreadable.insert(id, entry.revision)),
        }
    }
}

impl Board {
    pub(super) fn summary(&self) -> Summary {
        let revisions = self.open.values().map(|job| job.revision).chain(self.unreadable.values().copied());
        let mut summary = Summary {
            first_open: revisions.min().unwrap_or(self.position + 1),
            open: self.open.len(),
            ..Default::default()
        };
        for job in self.open.values() {
            let since = match job.state {
                State::Queued { since } => since,
                State::Blocked(_) => job.created,
                ref other => {
                    summary.running += usize::from(matches!(other, State::Running { .. }));
                    continue;
                }
            };
            let backlog = summary.queues.entry(job.request.queue()).or_insert(Backlog { waiting: 0, oldest: since });
            *backlog = Backlog { waiting: backlog.waiting + 1, oldest: backlog.oldest.min(since) };
        }
        summary
    }
}

impl Jobs {
    pub async fn board(&self) -> Result<Arc<Mirror<Board>>, BusError> {
        Mirror::start(self.records.store().clone()).await
    }
}
