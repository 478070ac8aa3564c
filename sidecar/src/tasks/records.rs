//! Tasks in their bucket. A record is both the state of a call and what makes its repeats harmless.

use std::{sync::Arc, time::Duration};

use reach_schemas::{ErrorCode, Result, TaskId};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Task, Tasks};
use crate::{
    bus::{BusError, Notices, Retries, ServerTime, insist},
    ledger,
    retry::Backoff,
    stored,
};

const STRAGGLER_TIME: Duration = Duration::from_secs(10);

pub type Record = ledger::Record<Task>;
pub type Update = ledger::Update<Task>;

pub fn not_found() -> reach_schemas::Error {
    ErrorCode::NotFound
        .because("There is no such task, or it belongs to another caller. Settled tasks are kept for a limited time.")
}

impl Tasks {
    pub async fn load(&self, id: TaskId) -> Result<Option<Record>, BusError> {
        self.records.load(id).await
    }

    /// A change from which nothing follows.
    pub async fn store_change(
        &self,
        record: Record,
        step: impl Fn(Task, ServerTime) -> Option<Task>,
    ) -> Result<Update, BusError> {
        self.records.change(record, step).await
    }

    /// Changes a task, and does what follows from the change.
    pub async fn change(
        &self,
        record: Record,
        step: impl Fn(Task, ServerTime) -> Option<Task>,
    ) -> Result<Update, BusError> {
        let id = record.id();
        self.change_now(record, step).await.inspect_err(|error| {
            if error.is_uncertain() {
                self.finish_later(id);
            }
        })
    }

    /// For a write that may be stored although it seemed to fail: does what follows from it, once the broker is back.
    pub(super) fn finish_later(&self, id: TaskId) {
        let Some(tasks) = self.this.upgrade() else { return };
        tokio::spawn(async move {
            // A write from a connection that has broken can still arrive after one from its successor.
            for pause in [Duration::ZERO, STRAGGLER_TIME] {
                sleep(pause).await;
                let _logged = insist("finish a write that was answered late", || tasks.finish(id)).await;
            }
        });
    }

    async fn finish(&self, id: TaskId) -> Result<(), BusError> {
        self.records.barrier().await?;
        match self.load(id).await? {
            Some(record) if record.is_settled() => self.follow_up(&record.value).await.map(drop),
            Some(record) if record.payload.is_some() => self.secure(record, None).await.map(drop),
            _ => Ok(()),
        }
    }

    async fn change_now(
        &self,
        record: Record,
        step: impl Fn(Task, ServerTime) -> Option<Task>,
    ) -> Result<Update, BusError> {
        let generation = record.generation;
        let update = self.store_change(record, step).await?;
        match &update {
            Update::Changed(record) if record.is_settled() => drop(self.conclude(&record.value, true).await?),
            Update::Changed(record) if record.generation != generation => {
                // Whatever the cause, the record now needs a pointer.
                self.enqueue(record).await.map_err(|error| BusError::Unavailable(error.to_string()))?;
            }
            _ => {}
        }
        Ok(update)
    }

    /// The task as it stands. Reading one that is overdue expires it, so nobody sees it wait past its time.
    pub async fn current(&self, id: TaskId) -> Result<Option<Record>, BusError> {
        match self.records.load_for_sure(id).await? {
            Some(record) if record.is_overdue(self.bus.now()) => Ok(self.change(record, Task::expired).await?.record()),
            found => Ok(found),
        }
    }

    /// Start this before reading the record, so that no change falls in between.
    pub async fn watch(self: &Arc<Self>, id: TaskId) -> Result<Watch, BusError> {
        Ok(Watch {
            tasks: self.clone(),
            attempts: 0,
            id,
            notices: self.records.notices(id).await?,
            pauses: Backoff::up_to(Duration::from_secs(2)),
        })
    }

    /// Tells those who wait for the task. A small record goes along, which spares them a read.
    pub(super) async fn announce(&self, task: &Task) {
        let packed = Some(stored::pack(task)).filter(|packed| packed.len() <= 4096);
        self.records.announce(task.id(), packed.unwrap_or_default()).await;
    }
}

pub struct Watch {
    tasks: Arc<Tasks>,
    id: TaskId,
    /// The most seen so far, which tells a notice that was overtaken by a read.
    attempts: u32,
    notices: Notices,
    pauses: Backoff,
}

impl Watch {
    /// The task after a change, or at the next look for one. It waits through broker outages.
    pub async fn next(&mut self) -> Result<Task> {
        let mut retries = Retries::to("read a task that is awaited");
        loop {
            // It also looks for itself: a notice can be lost, and a quick sync call sends none.
            let notice = timeout(self.pauses.next_delay(), self.notices.next()).await;
            let task: Task = match notice.ok().and_then(|packed| stored::unpack(&packed)) {
                Some(announced) => announced,
                None => match Box::pin(self.tasks.current(self.id)).await {
                    Ok(found) => found.ok_or_else(not_found)?.value,
                    Err(error) => {
                        retries.after(error).await?;
                        continue;
                    }
                },
            };
            if task.attempts >= self.attempts {
                self.attempts = task.attempts;
                return Ok(task);
            }
        }
    }

    /// Follows `task` until it is what was `wanted`, or `deadline` has come.
    pub async fn until(&mut self, mut task: Task, deadline: Instant, wanted: impl Fn(&Task) -> bool) -> Result<Task> {
        while !wanted(&task) {
            let Ok(next) = timeout_at(deadline, self.next()).await else {
                let last_look = timeout(Duration::from_millis(100), Box::pin(self.tasks.current(self.id))).await;
                return Ok(last_look.ok().and_then(Result::ok).flatten().map_or(task, |record| record.value));
            };
            task = next?;
        }
        Ok(task)
    }
}
