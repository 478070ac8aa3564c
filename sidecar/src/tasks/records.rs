//! Tasks in their bucket. A record is both the state of a call and what makes its repeats harmless.

use std::{sync::Arc, time::Duration};

use reach_schemas::{ErrorCode, Result, TaskId};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Task, Tasks};
use crate::{
    bus::{BusError, Notices, ServerTime},
    retry::Backoff,
    stored,
};

/// Ample for a deposed leader to hear of it.
const LEADER_CHANGE: Duration = Duration::from_millis(200);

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

pub(super) fn behind() -> BusError {
    BusError::Unavailable("its answer is behind a write that it has taken".into())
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

    /// For when acting on a wrong "there is none" would lose a task.
    ///
    /// In a cluster, a leader that has just been elected or deposed can answer from the past. A write goes through
    /// only once a leader is established, so one comes before the second look.
    async fn load_for_sure(&self, id: TaskId) -> Result<Option<Record>, BusError> {
        match self.load(id).await? {
            None if self.bus.is_cluster() => {
                self.records.store.put("barrier", Default::default()).await?;
                sleep(LEADER_CHANGE).await;
                self.load(id).await
            }
            found => Ok(found),
        }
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
    pub async fn store_change(
        &self,
        mut record: Record,
        step: impl Fn(Task, ServerTime) -> Option<Task>,
    ) -> Result<Update, BusError> {
        loop {
            let Some(next) = step(record.task.clone(), self.bus.now()) else { return Ok(Update::Unchanged(record)) };
            if let Some(stored) = self.write(next, record.revision).await? {
                return Ok(Update::Changed(stored));
            }
            match Box::pin(self.load_for_sure(record.task.id())).await? {
                Some(current) if current.revision > record.revision => record = current,
                Some(_) => return Err(behind()),
                None => return Ok(Update::Gone),
            }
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
        match self.load_for_sure(id).await? {
            Some(record) if record.task.is_overdue(self.bus.now()) => {
                Ok(self.change(record, Task::expired).await?.record())
            }
            found => Ok(found),
        }
    }

    /// Start this before reading the record, so that no change falls in between.
    pub async fn watch(self: &Arc<Self>, id: TaskId) -> Result<Watch, BusError> {
        Ok(Watch {
            tasks: self.clone(),
            attempts: 0,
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
        loop {
            // It also looks for itself: a notice can be lost, and a quick sync call sends none.
            let notice = timeout(self.pauses.next_delay(), self.notices.next()).await;
            let task: Task = match notice.ok().and_then(|packed| stored::unpack(&packed)) {
                Some(announced) => announced,
                None => match Box::pin(self.tasks.current(self.id)).await {
                    Ok(found) => found.ok_or_else(not_found)?.task,
                    Err(_) => continue,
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
                return Ok(last_look.ok().and_then(Result::ok).flatten().map_or(task, |record| record.task));
            };
            task = next?;
        }
        Ok(task)
    }
}
