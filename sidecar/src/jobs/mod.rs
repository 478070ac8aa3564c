//! Jobs as the mesh keeps them: their records, files and workers. Running them is `worker`'s part.

pub mod archive;
mod artifacts;
mod board;
mod bundles;
mod fit;
mod fleet;
mod job;
mod listing;
mod logs;
mod retention;
mod steward;
mod submit;
mod view;

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

pub use artifacts::{ArtifactWriter, patterns};
pub use board::Board;
pub use fit::{Demand, misfit};
pub use fleet::{Offer, Tally};
use futures_util::{StreamExt, TryStreamExt, stream};
pub use job::*;
pub use listing::Selection;
use reach_schemas::{Error, ErrorCode, JobId, Result};
pub use submit::Submission;
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout_at},
};

use crate::{
    access::{Principal, Sender},
    bus::{Bus, BusError, Mirror, Notices, Retries, ServerTime, Store, StoreName},
    ledger::{self, Blob, Ledger, Shelf},
    recent::Recent,
    retry::Backoff,
    tasks::Tasks,
    telemetry::{CallLog, Metrics},
    trees::Trees,
};

pub type Record = ledger::Record<Job>;
pub type Update = ledger::Update<Job>;

/// How many records are read or written at a time for one request.
const AT_ONCE: usize = 16;

pub struct Jobs {
    bus: Bus,
    tasks: Arc<Tasks>,
    trees: Arc<Trees>,
    metrics: Arc<Metrics>,
    log: Arc<CallLog>,
    records: Ledger<Job>,
    /// Bundles, logs, diffs and artifacts.
    pub files: Shelf,
    /// Opened when first needed: most sidecars never see a job.
    fleet: OnceCell<Arc<Mirror<fleet::Fleet>>>,
    last_order: AtomicU64,
    /// The lists of artifacts that were read last. Whoever fetches one file is about to fetch the others.
    last_indexes: Recent<Blob, Arc<artifacts::Index>, 4>,
}

pub fn not_found() -> Error {
    ErrorCode::NotFound
        .because("There is no such job, or it belongs to another caller. Jobs are kept for a limited time.")
}

/// Whether a job or bundle of `owner` is the caller's to see and change.
fn belongs_to(owner: &Sender, caller: &Principal) -> bool {
    *caller == Principal::Operator || matches!(caller, Principal::Agent(id) if owner.id.as_ref() == Some(id))
}

impl Jobs {
    pub fn new(tasks: Arc<Tasks>, trees: Arc<Trees>, metrics: Arc<Metrics>, log: Arc<CallLog>) -> Arc<Self> {
        let bus = tasks.bus().clone();
        let (fleet, last_order, last_indexes) = Default::default();
        Arc::new(Self {
            records: Ledger::new(Store::new(&bus, StoreName::Jobs)),
            files: Shelf::new(Store::new(&bus, StoreName::Files)),
            bus,
            tasks,
            trees,
            metrics,
            log,
            fleet,
            last_order,
            last_indexes,
        })
    }

    pub async fn load(&self, id: JobId) -> Result<Option<Record>, BusError> {
        self.records.load_for_sure(id).await
    }

    /// Another caller's job looks like none at all.
    pub async fn load_for(&self, caller: &Principal, id: JobId) -> Result<Record> {
        self.load(id).await?.filter(|job| belongs_to(&job.envelope.sender, caller)).ok_or_else(not_found)
    }

    /// The jobs of a sweep, in order. One that is not stored is `None`.
    async fn members(&self, parent: &Job) -> Result<Vec<Option<Record>>, BusError> {
        stream::iter(parent.member_ids()).map(|id| self.records.load(id)).buffered(AT_ONCE).try_collect().await
    }

    /// Changes a job, and tells those who wait for it.
    pub async fn change(
        &self,
        record: Record,
        step: impl Fn(Job, ServerTime) -> Option<Job>,
    ) -> Result<Update, BusError> {
        let before = (record.status(), record.attempt_number());
        let attempts_ended =
            record.attempts.iter().rfind(|attempt| attempt.end.is_some()).map_or(0, |attempt| attempt.number);
        let update = self.records.change(record, step).await?;
        if let Update::Changed(job) = &update
            && (job.status(), job.attempt_number()) != before
        {
            self.records.announce(job.id, Default::default()).await;
            self.log.record(&job.log_entry());
            job.record_spans(attempts_ended);
            if job.is_settled() && job.attempts.is_empty() && !job.is_sweep() {
                self.metrics.jobs.count_unstarted(job.end().map_or("", |end| end.outcome.into()));
            }
        }
        Ok(update)
    }

    /// A running job ends only when its worker has stopped it, and a sweep when the steward has stopped its jobs.
    pub async fn cancel(&self, record: Record) -> Result<Record> {
        self.change(record, Job::cancelled).await.map_err(BusError::after_write)?.record().ok_or_else(not_found)
    }

    pub async fn watch(self: &Arc<Self>, id: JobId) -> Result<Watch, BusError> {
        let (notices, pauses) = (self.records.notices(id).await?, Backoff::up_to(Duration::from_secs(2)));
        Ok(Watch { jobs: self.clone(), id, notices, pauses })
    }

    /// The job once it is what was `wanted`, or as it stands at `deadline`.
    pub async fn until(
        self: &Arc<Self>,
        job: Record,
        deadline: Instant,
        wanted: impl Fn(&Job) -> bool,
    ) -> Result<Record> {
        if wanted(&job) {
            return Ok(job);
        }
        let mut watch = self.watch(job.id).await?;
        let mut job = self.load(job.id).await?.ok_or_else(not_found)?;
        while !wanted(&job) {
            let Ok(next) = timeout_at(deadline, watch.next()).await else { break };
            job = next?;
        }
        Ok(job)
    }
}

pub struct Watch {
    jobs: Arc<Jobs>,
    id: JobId,
    notices: Notices,
    pauses: Backoff,
}

impl Watch {
    /// The job after a change, or at the next look for one, since a notice can be lost. It waits through outages.
    async fn next(&mut self) -> Result<Record> {
        let mut retries = Retries::to("read a job that is awaited");
        loop {
            let _ = tokio::time::timeout(self.pauses.next_delay(), self.notices.next()).await;
            match self.jobs.load(self.id).await {
                Ok(found) => return found.ok_or_else(not_found),
                Err(error) => retries.after(error).await?,
            }
        }
    }
}
