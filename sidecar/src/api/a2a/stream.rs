//! A task's course as A2A's server-sent events: the task, then updates of its state and artifacts.

use std::collections::VecDeque;

use a2a::{StreamResponse, TaskState};
use bytes::Bytes;
use futures_util::stream;
use reach_schemas::{ErrorCode, Result, TaskId, TaskStatus};
use serde::Serialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{
    Refusal, Rpc,
    message::{Part, Sent},
    task::{Shown, Turn, file_artifact, is_passed_through, reply_artifact},
};
use crate::{
    api::{events::WholeCharacters, response::Response, tasks::Intent},
    stored::to_json,
    tasks::{Event, Follower, Position, Record},
};

struct Course {
    rpc: Rpc,
    id: TaskId,
    follower: Follower,
    ready: VecDeque<Bytes>,
    /// The attempt whose output has been sent in part.
    streamed: Option<u32>,
    characters: WholeCharacters,
    /// The start of an A2A agent's next event.
    line: Vec<u8>,
}

impl Rpc {
    pub(super) async fn stream(&self, Turn { id, record }: Turn) -> Result<Response, Refusal> {
        let watch = self.api.tasks.watch(record.id()).await?;
        let task = self.api.task_for(&self.caller, Intent::Read, record.id()).await?.value;
        let mut first = Shown::bare(id, &task);
        // The updates follow even if it has ended already.
        first.status.state = if task.is_settled() { TaskState::Working } else { first.status.state };
        let position = Position {
            attempt: task.attempts,
            offset: 0,
            status: Some(task.status()).filter(|status| !status.is_settled()),
        };
        let (ready, characters, line) = Default::default();
        let mut course = Course {
            rpc: self.clone(),
            id,
            follower: self.api.tasks.follower(watch, task, position),
            ready,
            streamed: None,
            characters,
            line,
        };
        course.send(Sent { task: first });
        Ok(self.api.event_stream(stream::try_unfold(course, async |mut course| {
            Ok(course.next().await?.map(|event| (event, course)))
        })))
    }
}

impl Course {
    fn send(&mut self, result: impl Serialize) {
        let json = to_json(&self.rpc.answered(result));
        let line = crate::api::events::on_one_line(&String::from_utf8_lossy(&json));
        self.ready.push_back(format!("data: {line}\n\n").into());
    }

    fn send_artifact(&mut self, artifact: &RawValue, append: bool, last_chunk: bool) {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Update<'a> {
            task_id: TaskId,
            context_id: &'a str,
            artifact: &'a RawValue,
            append: bool,
            last_chunk: bool,
        }

        let context = self.follower.task.envelope.context.trace_id.clone();
        let update = Update { task_id: self.id, context_id: context.as_str(), artifact, append, last_chunk };
        self.send(std::collections::BTreeMap::from([("artifactUpdate", update)]));
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        while self.ready.is_empty() {
            match self.follower.next().await? {
                None => return Ok(None),
                Some(Event::State) => self.tell_state().await?,
                Some(Event::Output(chunk)) if is_passed_through(&self.follower.task) => self.pass_on(&chunk),
                Some(Event::Output(chunk)) => self.tell_output(&chunk),
            }
        }
        Ok(self.ready.pop_front())
    }

    /// An answer that came in one piece goes out in one, with the last state.
    fn tell_output(&mut self, chunk: &[u8]) {
        let task = &self.follower.task;
        let (append, media_type) = (
            self.streamed == Some(task.attempts),
            task.output.as_ref().and_then(|output| output.0.content_type.clone()),
        );
        if task.is_settled() && !append {
            return;
        }
        if !append {
            (self.streamed, self.characters) = (Some(task.attempts), WholeCharacters::default());
        }
        let bytes = self.characters.take(chunk);
        let text = str::from_utf8(&bytes).ok().and_then(|text| to_raw_value(text).ok());
        let artifact = text.map_or_else(
            || file_artifact(&bytes, media_type),
            |text| reply_artifact(Part { text: Some(&text), ..Default::default() }),
        );
        self.send_artifact(&artifact, append, false);
    }

    /// An A2A agent's own events, under our ids. Its last state waits until that is stored.
    fn pass_on(&mut self, chunk: &[u8]) {
        if self.streamed.replace(self.follower.task.attempts) != Some(self.follower.task.attempts) {
            self.line.clear();
        }
        let ours = Shown::bare(self.id, &self.follower.task);
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(piece);
            let line = if piece.ends_with(b"\n") { std::mem::take(&mut self.line) } else { continue };
            let mut status = match serde_json::from_slice(&line) {
                Ok(StreamResponse::StatusUpdate(update)) => update.status,
                Ok(StreamResponse::ArtifactUpdate(update)) => {
                    self.send(ours.event("artifactUpdate", json!(update)));
                    continue;
                }
                Ok(StreamResponse::Task(task)) => {
                    task.artifacts
                        .iter()
                        .flatten()
                        .for_each(|artifact| self.send(ours.event("artifactUpdate", json!({"artifact": artifact}))));
                    task.status
                }
                _ => continue,
            };
            if status.state == TaskState::Working {
                status.message = status.message.map(|message| ours.adopt(message));
                self.send(ours.event("statusUpdate", json!({"status": status})));
            }
        }
    }

    async fn tell_state(&mut self) -> Result<()> {
        let task = self.follower.task.clone();
        let (has_streamed, has_succeeded) =
            (self.streamed == Some(task.attempts), task.status() == TaskStatus::Succeeded);
        let shown = match is_passed_through(&task) || !has_streamed || !has_succeeded {
            true if task.is_settled() => {
                let shown =
                    self.rpc.show(&Turn { id: self.id, record: Record { value: task.clone(), revision: 0 } }).await;
                shown.map_err(|Refusal(_, error)| ErrorCode::ResultLost.because(error.message))?
            }
            _ => Shown::bare(self.id, &task),
        };
        if has_succeeded && !is_passed_through(&task) {
            let rest = std::mem::take(&mut self.characters).held_back;
            let nothing = to_raw_value("").unwrap_or_default();
            let last = if rest.is_empty() {
                reply_artifact(Part { text: Some(&nothing), ..Default::default() })
            } else {
                file_artifact(&rest, None)
            };
            shown
                .artifacts
                .first()
                .or(has_streamed.then_some(&last))
                .inspect(|artifact| self.send_artifact(artifact, has_streamed, true));
        }
        let status: Value = json!({"status": shown.status});
        self.send(shown.event("statusUpdate", status));
        Ok(())
    }
}
