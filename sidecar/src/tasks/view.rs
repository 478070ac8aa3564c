//! A task as its caller sees it.

use reach_schemas::{Delivered, Error, ErrorCode, Result, TaskType, TaskView};

use super::{Outcome, State, Task, Tasks};
use crate::{
    bus::ServerTime,
    call::{ANSWERS, Answer, agent_error, as_reply},
    telemetry::{Entry, Standing},
    work::sized_work,
};

impl Task {
    /// Without the agent's answer.
    pub fn summary(&self) -> TaskView {
        let (settled_at, error) = match &self.state {
            State::Settled { at, outcome } => (Some((*at).into()), self.failure(outcome)),
            _ => (None, None),
        };
        TaskView {
            kind: TaskType::Task,
            task_id: self.id(),
            status: self.status(),
            attempts: self.attempts,
            agent: self.agent.clone(),
            capability: self.capability.clone(),
            sender: self.owner().name().into(),
            request_id: self.envelope.request_id.clone(),
            trace_id: self.envelope.context.trace_id.clone(),
            created_at: self.created.into(),
            settled_at,
            setbacks: self.setbacks.clone(),
            reply: None,
            reply_encoding: None,
            error,
        }
    }

    fn failure(&self, outcome: &Outcome) -> Option<Error> {
        let mut error = match outcome {
            Outcome::Answered(head, _) => {
                head.failure()?;
                agent_error(&self.agent, head, &[]).with(|facts| facts.agent_reply = None)
            }
            Outcome::Failed(json) => serde_json::from_slice(json)
                .unwrap_or_else(|_| ErrorCode::ResultLost.because("The stored error cannot be read.")),
            Outcome::Cancelled => ErrorCode::Cancelled
                .because("The task was cancelled. Retry it to run it again.")
                .delivered(self.delivered()),
        };
        // The same request would only get this result again.
        error.retryable &= self.was_only_refused() && error.delivered == Delivered::No;
        Some(self.described(error))
    }

    /// For a task that has settled.
    pub(super) fn log_entry(&self, now: ServerTime) -> Entry {
        let (failure, agent_status) = match &self.state {
            State::Settled { outcome: Outcome::Answered(head, _), .. } => (head.failure(), Some(head.status)),
            State::Settled { outcome, .. } => (self.failure(outcome).map(|error| error.code), None),
            _ => (None, None),
        };
        Entry {
            took_micros: now.since(self.created).as_micros() as u64,
            agent: Some(self.agent.clone()),
            capability: self.capability.clone(),
            agent_status,
            task: Some(self.id()),
            setbacks: self.setbacks.clone(),
            ..self.envelope.log_entry(Standing::Settled(failure), self.created)
        }
    }

    /// Adds this task's facts to an error.
    pub fn described(&self, error: Error) -> Error {
        error.with(|facts| {
            (facts.task_id, facts.agent) = (Some(self.id()), Some(self.agent.clone()));
            (facts.attempts, facts.trace_id) = (Some(self.attempts), Some(self.envelope.context.trace_id.clone()));
        })
    }
}

impl Tasks {
    /// What a sync call gets from a task. `None` until it has settled.
    pub fn answer(&self, task: &Task) -> Option<Result<Answer>> {
        match &task.state {
            State::Settled { outcome: Outcome::Answered(head, body), .. } => {
                Some(Ok(Answer { head: head.clone(), body: self.open(task.id(), body) }))
            }
            State::Settled { outcome, .. } => task.failure(outcome).map(Err),
            _ => None,
        }
    }

    pub async fn view(&self, task: &Task) -> Result<TaskView> {
        let mut view = task.summary();
        let State::Settled { outcome: Outcome::Answered(head, body), .. } = &task.state else { return Ok(view) };
        let (head, body) = (head.clone(), self.read(task.id(), body, &ANSWERS).await?);
        let (reply, encoding) = sized_work(body.len(), move || {
            let (reply, encoding) = as_reply(&head, &body);
            (reply.into_owned(), encoding)
        })
        .await;
        match &mut view.error {
            Some(error) => (error.facts.agent_reply, error.facts.agent_reply_encoding) = (Some(reply), encoding),
            None => (view.reply, view.reply_encoding) = (Some(reply), encoding),
        }
        Ok(view)
    }
}
