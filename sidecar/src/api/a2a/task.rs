//! One of our tasks as an A2A task.
//!
//! An agent that itself speaks A2A can stop to ask for more. Each answer is then a task of ours, whose key follows
//! from the task before it, and the client knows all these turns by the id of the first.

use a2a::{A2AError, Role, TaskState};
use base64::{Engine, prelude::BASE64_STANDARD};
use reach_schemas::{AgentId, ErrorCode, Result, TaskId, TaskStatus, Timestamp, TraceId};
use serde::Serialize;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{Refusal, Rpc, message::Part};
use crate::{
    api::{Api, tasks::Intent},
    bus::ServerTime,
    call::{
        ANSWERS, AnswerHead, PAYLOADS,
        a2a::{MESSAGE_TYPE, Progress},
        as_reply,
    },
    tasks::{Outcome, Record, State, Task},
    work::sized_work,
};

const LATER_TURN: &str = "a2a-after-";

pub struct Turn {
    /// Of the first turn.
    pub id: TaskId,
    pub record: Record,
}

/// As `a2a::Task`, with artifacts that are JSON already.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shown {
    id: TaskId,
    context_id: TraceId,
    pub status: a2a::TaskStatus,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Box<RawValue>>,
}

pub fn key_of_turn_after(task: TaskId) -> String {
    format!("{LATER_TURN}{task}")
}

pub fn is_later_turn(task: &Task) -> bool {
    task.envelope.request_id.as_str().starts_with(LATER_TURN)
}

pub fn is_passed_through(task: &Task) -> bool {
    task.envelope.content_type.as_deref() == Some(MESSAGE_TYPE)
}

fn status(state: TaskState, at: ServerTime) -> a2a::TaskStatus {
    a2a::TaskStatus { state, message: None, timestamp: Some(Timestamp::from(at).0.into()) }
}

/// The one artifact of an agent that does not speak A2A.
pub fn reply_artifact(part: Part<'_>) -> Box<RawValue> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Artifact<'a> {
        artifact_id: &'static str,
        parts: [Part<'a>; 1],
    }

    to_raw_value(&Artifact { artifact_id: "reply", parts: [part] }).unwrap_or_default()
}

pub fn file_artifact(bytes: &[u8], media_type: Option<String>) -> Box<RawValue> {
    reply_artifact(Part {
        raw: to_raw_value(&BASE64_STANDARD.encode(bytes)).ok().as_deref(),
        media_type,
        ..Default::default()
    })
}

impl Shown {
    pub fn completed(id: TaskId, context_id: TraceId, at: ServerTime, head: &AnswerHead, body: &[u8]) -> Self {
        let artifact = (!body.is_empty()).then(|| match as_reply(head, body) {
            (reply, Some(_base64)) => {
                reply_artifact(Part { raw: Some(&reply), media_type: head.content_type.clone(), ..Default::default() })
            }
            (reply, None) if reply.get().starts_with('"') => {
                reply_artifact(Part { text: Some(&reply), ..Default::default() })
            }
            (reply, None) => reply_artifact(Part { data: Some(&reply), ..Default::default() }),
        });
        Self { id, context_id, status: status(TaskState::Completed, at), artifacts: artifact.into_iter().collect() }
    }

    /// Without artifacts.
    pub fn bare(id: TaskId, task: &Task) -> Self {
        let state = match task.status() {
            TaskStatus::Queued => TaskState::Submitted,
            TaskStatus::Running => TaskState::Working,
            TaskStatus::Succeeded => TaskState::Completed,
            TaskStatus::Failed => TaskState::Failed,
            TaskStatus::Cancelled => TaskState::Canceled,
        };
        let at = if let State::Settled { at, .. } = task.state { at } else { task.created };
        Self {
            id,
            context_id: task.envelope.context.trace_id.clone(),
            status: status(state, at),
            artifacts: Vec::new(),
        }
    }

    pub fn adopt(&self, mut message: a2a::Message) -> a2a::Message {
        (message.task_id, message.context_id) = (Some(self.id.to_string()), Some(self.context_id.to_string()));
        message
    }

    /// An event of this task, such as `statusUpdate`.
    pub fn event(&self, kind: &str, mut fields: Value) -> Value {
        (fields["taskId"], fields["contextId"]) = (self.id.to_string().into(), self.context_id.as_str().into());
        serde_json::json!({kind: fields})
    }
}

impl Api {
    pub(super) async fn speaks_a2a(&self, agent: &AgentId) -> Result<bool> {
        let known = || {
            self.registry
                .directory()
                .instances_of(agent)
                .first()
                .map(|instance| instance.manifest().agent.a2a_card.is_some())
        };
        if known().is_none() {
            self.registry.catch_up().await?;
        }
        Ok(known().unwrap_or(false))
    }
}

impl Rpc {
    /// From the first on.
    async fn turns(&self, id: &str, intent: Intent) -> Result<Vec<Record>, Refusal> {
        let unknown = || A2AError::task_not_found(&reach_schemas::strict::quoted(id));
        let first = self.api.task_for(&self.caller, intent, id.parse().map_err(|_| unknown())?).await?;
        let mut turns = vec![Some(first).filter(|task| task.agent == self.agent).ok_or_else(unknown)?];
        while let Some(last) =
            turns.last().filter(|last| is_passed_through(last) && last.status() == TaskStatus::Succeeded)
        {
            let key = key_of_turn_after(last.id()).parse().map_err(A2AError::internal)?;
            let Some(next) = self.api.tasks.current(self.api.tasks.id_for(last.owner(), &key).await?).await? else {
                break;
            };
            turns.push(next);
        }
        Ok(turns)
    }

    pub(super) async fn latest_turn(&self, id: &str, intent: Intent) -> Result<Turn, Refusal> {
        let mut turns = self.turns(id, intent).await?;
        Ok(Turn { id: turns[0].id(), record: turns.remove(turns.len() - 1) })
    }

    /// The turn that a message with this id answers, and the agent's own task.
    pub(super) async fn turn_to_answer(&self, id: &str, message_id: &str) -> Result<(Turn, a2a::Task), Refusal> {
        let mut turns = self.turns(id, Intent::Change).await?;
        // A message that comes again answers the turn that it answered before, and so is found to be a repeat.
        if turns.len() > 1 && self.was_begun_by(&turns[turns.len() - 1], message_id).await? {
            turns.pop();
        }
        let turn = Turn { id: turns[0].id(), record: turns.remove(turns.len() - 1) };
        let unasked = || A2AError::unsupported_operation("The task waits for no message. Send one without a taskId.");
        let theirs = self.question_of(&turn).await?.ok_or_else(unasked)?;
        Ok((turn, theirs))
    }

    /// The agent's own task, if it waits for a message.
    pub(super) async fn question_of(&self, Turn { record, .. }: &Turn) -> Result<Option<a2a::Task>> {
        let progress = self.progress(record).await?;
        Ok(progress.filter(|progress| record.is_settled() && progress.is_interrupted()).map(|progress| progress.task))
    }

    async fn was_begun_by(&self, task: &Task, message_id: &str) -> Result<bool> {
        let said = match &task.payload {
            Some(payload) => self.api.tasks.read(task.id(), payload, &PAYLOADS).await?,
            None => self.api.tasks.output_so_far(task).await?,
        };
        Ok(memchr::memmem::find(&said, format!("\"messageId\":{}", Value::from(message_id)).as_bytes()).is_some())
    }

    /// Of an agent that speaks A2A.
    pub(super) async fn progress(&self, task: &Task) -> Result<Option<Progress>> {
        if !is_passed_through(task) {
            return Ok(None);
        }
        let lines = self.api.tasks.output_so_far(task).await?;
        Ok(Some(sized_work(lines.len(), move || Progress::of_lines(&lines)).await))
    }

    pub(super) async fn show(&self, Turn { id, record }: &Turn) -> Result<Shown, Refusal> {
        let mut shown = Shown::bare(*id, record);
        if let Some(progress) = self.progress(record).await? {
            let is_agents_to_say = !record.is_settled() && record.output.is_some()
                || record.status() == TaskStatus::Succeeded
                || progress.has_failed();
            shown.artifacts =
                progress.task.artifacts.iter().flatten().filter_map(|artifact| to_raw_value(artifact).ok()).collect();
            if is_agents_to_say {
                let a2a::TaskStatus { state, message, timestamp } = progress.task.status;
                // It is over only once that is stored.
                let state = if state.is_terminal() && !record.is_settled() { TaskState::Working } else { state };
                shown.status = a2a::TaskStatus {
                    state,
                    message: message.map(|message| shown.adopt(message)),
                    timestamp: timestamp.or(shown.status.timestamp),
                };
                return Ok(shown);
            }
        }
        match &record.state {
            State::Settled { at, outcome: Outcome::Answered(head, body) } if head.failure().is_none() => {
                let (id, at, head, body) =
                    (*id, *at, head.clone(), self.api.tasks.read(record.id(), body, &ANSWERS).await?);
                return Ok(
                    sized_work(body.len(), move || Shown::completed(id, shown.context_id, at, &head, &body)).await
                );
            }
            State::Settled { outcome: Outcome::Cancelled, .. } | State::Queued { .. } | State::Running { .. } => {
                return Ok(shown);
            }
            State::Settled { .. } => {}
        }
        let error = self
            .api
            .tasks
            .view(record)
            .await?
            .error
            .unwrap_or_else(|| ErrorCode::ResultLost.because("Its error is gone."));
        let details = serde_json::to_value(&error).unwrap_or_default();
        let mut parts = vec![a2a::Part::text(error.to_string()), a2a::Part::data(details.clone())];
        // An A2A agent that gave up at once left no events, only its state and words.
        if let (Ok(state), Some(text), true) = (
            serde_json::from_value(details["agent_reply"]["state"].clone()),
            details["agent_reply"]["text"].as_str(),
            is_passed_through(record),
        ) {
            (shown.status.state, parts) = (state, vec![a2a::Part::text(text)]);
        }
        shown.status.message = Some(shown.adopt(a2a::Message {
            message_id: format!("{}-error", record.id()),
            ..a2a::Message::new(Role::Agent, parts)
        }));
        Ok(shown)
    }
}
