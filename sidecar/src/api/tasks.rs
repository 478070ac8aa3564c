//! The routes of tasks.

use std::time::Duration;

use reach_schemas::{ErrorCode, Result, TaskId, TaskPage, TaskQuery, TaskStatus, TasksQuery};
use tokio::time::Instant;

use super::{
    Api,
    request::Request,
    response::{self, Response},
};
use crate::{
    access::Principal,
    bus::BusError,
    tasks::{Outcome, Record, Selection, Task, not_found},
    trees,
    work::{detached, sized_work},
};

const DEFAULT_PAGE: usize = 50;
const LARGEST_PAGE: usize = 1000;

/// What a caller wants to do with a task.
#[derive(PartialEq)]
pub enum Intent {
    Read,
    Change,
}

pub fn page_size(limit: Option<usize>) -> usize {
    limit.unwrap_or(DEFAULT_PAGE).clamp(1, LARGEST_PAGE)
}

fn may(caller: &Principal, intent: Intent, task: &Task) -> bool {
    match caller {
        Principal::Operator => true,
        // Its id, which nobody can guess, is all the proof there can be.
        _ if !task.owner().is_verified() => true,
        Principal::Agent(id) => task.owner().id.as_ref() == Some(id) || (intent == Intent::Read && task.agent == *id),
        Principal::Unverified | Principal::Viewer => false,
    }
}

impl Api {
    /// Another caller's task looks like none at all.
    pub(super) async fn task_for(&self, caller: &Principal, intent: Intent, id: TaskId) -> Result<Record> {
        self.tasks.current(id).await?.filter(|record| may(caller, intent, &record.value)).ok_or_else(not_found)
    }

    pub(super) async fn task_response(&self, task: &Task) -> Result<Response> {
        let view = self.tasks.view(task).await?;
        Ok(sized_work(view.reply.as_ref().map_or(0, |reply| reply.get().len()), move || response::json(&view)).await)
    }

    pub(super) async fn show_task(&self, id: TaskId, request: &mut Request, caller: &Principal) -> Result<Response> {
        let TaskQuery { wait } = request.query()?;
        let Some(wait) = wait.map(|wait| wait.0).filter(|wait| *wait > Duration::ZERO) else {
            return self.task_response(&self.task_for(caller, Intent::Read, id).await?.value).await;
        };
        let mut watch = self.tasks.watch(id).await?;
        let task = self.task_for(caller, Intent::Read, id).await?.value;
        // A stopping sidecar answers early, as if the time were up.
        let waited = self
            .closing
            .run_until_cancelled(Box::pin(watch.until(task.clone(), Instant::now() + wait, Task::is_settled)))
            .await;
        self.task_response(&waited.unwrap_or(Ok(task))?).await
    }

    pub(super) async fn cancel_task(&self, id: TaskId, caller: &Principal) -> Result<Response> {
        let record = self.task_for(caller, Intent::Change, id).await?;
        self.change_task(record, |task, now| task.settled(Outcome::Cancelled, now)).await
    }

    pub(super) async fn retry_task(&self, id: TaskId, caller: &Principal) -> Result<Response> {
        let record = self.task_for(caller, Intent::Change, id).await?;
        match (record.status(), &record.payload) {
            (TaskStatus::Succeeded, _) => {
                Err(ErrorCode::BadRequest.because("The task has succeeded. Make a new call to run it again."))
            }
            (TaskStatus::Running, _) => self.task_response(&record.value).await,
            _ if self.router.trees.is_cancelled(&record.envelope.context) => Err(trees::cancelled()),
            (_, None) => {
                Err(ErrorCode::BadRequest.because("The task ended before its payload was stored. Make a new call."))
            }
            // An earlier retry may have been cut off before it published its pointer.
            (TaskStatus::Queued, _) => {
                self.task_response(&self.tasks.secure(record, None).await?.ok_or_else(not_found)?.value).await
            }
            _ => self.change_task(record, Task::reopened).await,
        }
    }

    async fn change_task(
        &self,
        record: Record,
        step: fn(Task, crate::bus::ServerTime) -> Option<Task>,
    ) -> Result<Response> {
        let tasks = self.tasks.clone();
        let update = detached(async move { tasks.change(record, step).await }).await.map_err(BusError::after_write)?;
        self.task_response(&update.record().ok_or_else(not_found)?.value).await
    }

    pub(super) async fn list_tasks(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let TasksQuery { status, request_id, sender, limit, cursor } = request.query()?;
        let owner = match caller {
            Principal::Unverified | Principal::Viewer => {
                let message = "Listing tasks needs a token. Without one, ask for a task by its id.";
                return Err(ErrorCode::TokenRequired.because(message));
            }
            Principal::Agent(id) => Some(id),
            Principal::Operator => sender.as_ref(),
        };
        let (tasks, next) = match request_id {
            Some(key) => {
                let found = self.tasks.current(self.tasks.id_for(&caller.sender(sender.clone()), &key).await?).await?;
                (
                    Vec::from_iter(
                        found
                            .map(|record| record.value)
                            .filter(|task| status.is_none_or(|status| status == task.status())),
                    ),
                    None,
                )
            }
            None => {
                let wanted = Selection { owner, agent: None, status, limit: page_size(limit) };
                self.tasks.list(&wanted, cursor.map(|cursor| cursor.parse()).transpose()?).await?
            }
        };
        Ok(response::json(&TaskPage {
            tasks: tasks.iter().map(Task::summary).collect(),
            next_cursor: next.map(|cursor| cursor.to_string()),
        }))
    }
}
