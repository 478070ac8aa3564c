//! Following a task: its states, and its output from any point on.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use reach_schemas::{Delivered, ErrorCode, Result, TaskStatus};

use super::{Content, Outcome, State, Task, Tasks, records::Watch};
use crate::{
    bus::Retries,
    call::{Answer, Body},
    ledger::Reader,
};

/// How far a follower has come. Each attempt has its own output, which starts at 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    pub attempt: u32,
    pub offset: u64,
    /// The last state that it was told of.
    pub status: Option<TaskStatus>,
}

pub enum Event {
    State,
    Output(Bytes),
}

pub struct Follower {
    tasks: Arc<Tasks>,
    watch: Watch,
    pub task: Task,
    pub position: Position,
    reader: Option<Reader>,
}

impl Tasks {
    pub fn follower(self: &Arc<Self>, watch: Watch, task: Task, position: Position) -> Follower {
        Follower { tasks: self.clone(), watch, task, position, reader: None }
    }
}

impl Follower {
    /// `None` after the state in which the task settled. It can be dropped halfway without losing an event.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        loop {
            if self.position.attempt != self.task.attempts {
                (self.position, self.reader) = (Position { attempt: self.task.attempts, ..Default::default() }, None);
            }
            let is_told = self.position.status == Some(self.task.status());
            let output = match (self.task.is_settled(), is_told) {
                (true, true) => return Ok(None),
                (true, false) => self.rest_of_output().await?,
                (false, true) => match self.next_output_or_change().await? {
                    Some(output) => Some(output),
                    None => continue,
                },
                (false, false) => None,
            };
            return Ok(Some(match output {
                Some(output) => {
                    self.position.offset += output.len() as u64;
                    Event::Output(output)
                }
                None => {
                    self.position.status = Some(self.task.status());
                    Event::State
                }
            }));
        }
    }

    async fn next_output_or_change(&mut self) -> Result<Option<Bytes>> {
        let (tasks, id, offset) = (&self.tasks, self.task.id(), self.position.offset);
        let reading = async {
            let Some((_, blob)) = self.task.output.as_deref() else { return std::future::pending().await };
            let reader = self.reader.get_or_insert_with(|| tasks.blobs.reader(id, blob, offset));
            let mut retries = Retries::to("read a task's output");
            loop {
                match reader.next().await {
                    Err(error) => retries.after_read(&tasks.bus, error).await?,
                    read => return read,
                }
            }
        };
        let changed = tokio::select! {
            output = reading => return output.map(Some),
            changed = self.watch.next() => changed?,
        };
        self.task = changed;
        Ok(None)
    }

    async fn rest_of_output(&mut self) -> Result<Option<Bytes>> {
        let (id, offset) = (self.task.id(), self.position.offset);
        let blob = match (&self.task.state, self.task.output.as_deref()) {
            (State::Settled { outcome: Outcome::Answered(_, Content::Inline(whole)), .. }, _) => {
                return Ok((offset < whole.len() as u64).then(|| whole.slice(offset as usize..)));
            }
            (State::Settled { outcome: Outcome::Answered(_, Content::Blob(blob)), .. }, _) => *blob,
            (_, Some((_, broken_off))) => self.tasks.blobs.measure(id, broken_off).await?,
            _ => return Ok(None),
        };
        self.reader.get_or_insert_with(|| self.tasks.blobs.reader(id, &blob, offset)).next_within(blob.length).await
    }

    /// The answer that the running attempt is streaming. It ends cleanly only once it is the task's stored result.
    pub fn into_answer(mut self) -> Option<Answer> {
        let (head, attempt) = (self.task.output.as_ref()?.0.clone(), self.task.attempts);
        self.position = Position { attempt, offset: 0, status: Some(TaskStatus::Running) };
        let chunks = stream::try_unfold(self, move |mut follower| async move {
            let event = follower.next().await?;
            match (event, follower.task.attempts == attempt) {
                (Some(Event::Output(chunk)), true) => Ok(Some((chunk, follower))),
                (_, true) if follower.task.status() == TaskStatus::Succeeded => Ok(None),
                _ => {
                    let message =
                        "The run ended before its answer was complete. Repeat the call with the same request_id.";
                    Err(ErrorCode::ConnectionLost.because(message).delivered(Delivered::Yes))
                }
            }
        });
        Some(Answer { head, body: Body::streamed(None, chunks) })
    }
}
