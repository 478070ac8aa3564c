//! Tasks in their bucket. A record is both the state of a call and what makes its repeats harmless.

use std::time::Duration;

use reach_schemas::{ErrorCode, Result, TaskId};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{Task, Tasks};
use crate::{
    bus::{BusError, Notices, ServerTime},
    retry::Backoff,
    stored,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub task: Task,
    pub revision: u64,
}

/// What became of an attempt to change a task.
pub enum Update {
    Changed(Record),
    /// The change does not apply to it as it stands.
    Unchanged(Record),
    Gone,
}

impl Update {
    pub fn record(self) -> Option<Record> {
        match self {
            Self::Changed(record) | Self::Unchanged(record) => Some(record),
            Self::Gone => None,
        }
    }
}

pub fn not_found() -> reach_schemas::Error {
    ErrorCode::NotFound
        .because("There is no such task, or it belongs to another caller. Settled tasks are kept for a limited time.")
}

impl Tasks {
    pub async fn load(&self, id: TaskId) -> Result<Option<Record>, BusError> {
        let Some(found) = self.records.store.get(&id.to_string()).await? else { return Ok(None) };
        // Never taken for absent, which would run the call again.
        let task =
            stored::unpack(&found.value).ok_or_else(|| BusError::Refused("a newer release wrote this task".into()))?;
        Ok(Some(Record { task, revision: found.revision }))
    }

    /// Stores `task` in place of `revision`, or with 0 as a new one. `None` if somebody else was first.
    pub(super) async fn write(&self, task: Task, revision: u64) -> Result<Option<Record>, BusError> {
        let packed = stored::pack(&task);
        self.records.note_growth(packed.len());
        match self.records.store.replace(&task.id().to_string(), revision, packed).await {
            Ok(revision) => Ok(Some(Record { task, revision })),
            Err(BusError::Conflict) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Decides and stores, and decides again if the record had changed. The follow-up is the caller's.
    pub(super) async fn store_change(
        &self,
        mut record: Record,
        step: impl Fn(Task, ServerTime) -> Option<Task>,
    ) -> Result<Update, BusError> {
        loop {
            let Some(next) = step(record.task.clone(), self.bus.now()) else { return Ok(Update::Unchanged(record)) };
            if let Some(stored) = self.write(next, record.revision).await? {
                return Ok(Update::Changed(stored));
            }
            let Some(current) = Box::pin(self.load(record.task.id())).await? else { return Ok(Update::Gone) };
            record = current;
        }
    }

    /// Changes a task, and does what follows from the change.
    pub async fn change(
        &self,
        record: Record,
        step: impl Fn(Task, ServerTime) -> Option<Task>,
    ) -> Result<Update, BusError> {
        let generation = record.task.generation;
        let update = self.store_change(record, step).await?;
        match &update {
            Update::Changed(record) if record.task.is_settled() => drop(self.conclude(&record.task, true).await?),
            Update::Changed(record) if record.task.generation != generation => drop(self.enqueue(record).await?),
            _ => {}
        }
        Ok(update)
    }

    /// The task as it stands. Reading one that is overdue expires it, so nobody sees it wait past its time.
    pub async fn current(&self, id: TaskId) -> Result<Option<Record>, BusError> {
        match self.load(id).await? {
            Some(record) if record.task.is_overdue(self.bus.now()) => {
                Ok(self.change(record, Task::expired).await?.record())
            }
            found => Ok(found),
        }
    }

    /// Start this before reading the record, so that no change falls in between.
    pub async fn watch(&self, id: TaskId) -> Result<Watch<'_>, BusError> {
        Ok(Watch {
            tasks: self,
            id,
            notices: self.bus.notices(&topic(id)).await?,
            pauses: Backoff::up_to(Duration::from_secs(2)),
        })
    }

    /// Tells those who wait for the task. A small record goes along, which spares them a read.
    pub(super) async fn announce(&self, task: &Task) {
        let packed = Some(stored::pack(task)).filter(|packed| packed.len() <= 4096);
        self.bus.announce(&topic(task.id()), packed.unwrap_or_default()).await;
    }
}

pub(super) fn topic(id: TaskId) -> String {
    format!("task.{id}")
}

pub struct Watch<'a> {
    tasks: &'a Tasks,
    id: TaskId,
    notices: Notices,
    pauses: Backoff,
}

impl Watch<'_> {
    /// Follows `task` until it has settled or `deadline` has come, through broker outages too.
    pub async fn until_settled(&mut self, mut task: Task, deadline: Instant) -> Result<Task> {
        while !task.is_settled() && Instant::now() < deadline {
            // It also looks for itself: a notice can be lost, and a quick sync call sends none.
            let notice = timeout_at(deadline.min(Instant::now() + self.pauses.next_delay()), self.notices.next()).await;
            if let Some(announced) = notice.ok().and_then(|packed| stored::unpack(&packed)) {
                task = announced;
            } else if let Ok(Ok(found)) =
                timeout_at(deadline + Duration::from_millis(100), self.tasks.current(self.id)).await
            {
                task = found.ok_or_else(not_found)?.task;
            }
        }
        Ok(task)
    }
}
