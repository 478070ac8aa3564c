//! Keeping an agent's answer: in one piece if it comes at once, and otherwise chunk by chunk as it is written.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use reach_schemas::{Delivered, ErrorCode, Result, TaskId};
use tokio::time::{Instant, timeout_at};

use super::{Content, Outcome, State, Task, Tasks};
use crate::{
    bus::{BusError, insist},
    call::{ANSWERS, Answer, AnswerHead, Body, RESULTS},
    ledger::{Blob, Purpose},
};

/// Many servers send even a short answer without a length. One that is complete by then is not a stream.
const STREAM_AFTER: Duration = Duration::from_millis(10);

pub enum Received {
    Whole(AnswerHead, Bytes),
    /// Stored already, or lost.
    Streamed(Outcome),
}

pub fn result_lost(cause: impl std::fmt::Display) -> Outcome {
    let message = format!("The agent's answer could not be stored: {cause}. The call is not run again by itself.");
    Outcome::failed(&ErrorCode::ResultLost.because(message).delivered(Delivered::Yes))
}

impl Tasks {
    /// Reads the answer of the run that holds `claim`. `on_stream` is called once followers can read its start.
    pub async fn receive(
        &self,
        id: TaskId,
        claim: u64,
        Answer { head, body }: Answer,
        limit: usize,
        on_stream: impl FnOnce(),
    ) -> Result<Received> {
        let too_large = || ErrorCode::TooLarge.because(format!("it is larger than the limit of {limit} bytes"));
        let is_open_ended = body.length().is_none() && head.failure().is_none();
        let mut chunks = match body {
            Body::Streamed(chunks) if is_open_ended => chunks,
            body => return Ok(Received::Whole(head, body.collect(&RESULTS, limit, too_large).await?)),
        };
        let (mut early, mut size) = (Vec::<Bytes>::new(), 0);
        let mut until = None;
        while size <= limit.min(256 * 1024) {
            let next = match until {
                Some(until) => timeout_at(until, chunks.next()).await,
                None => Ok(chunks.next().await),
            };
            let Ok(next) = next else { break };
            let Some(chunk) = next.transpose()? else { return Ok(Received::Whole(head, early.concat().into())) };
            size += chunk.len();
            early.push(chunk);
            until.get_or_insert(Instant::now() + STREAM_AFTER);
        }
        let all = stream::iter(early).map(Ok).chain(chunks);
        Box::pin(self.keep_stream(id, claim, head, all, limit, on_stream)).await.map(Received::Streamed)
    }

    async fn keep_stream(
        &self,
        id: TaskId,
        claim: u64,
        head: AnswerHead,
        mut chunks: impl Stream<Item = Result<Bytes>> + Unpin,
        limit: usize,
        on_stream: impl FnOnce(),
    ) -> Result<Outcome> {
        let (mut blob, mut on_stream) = (Blob::fresh(), Some(on_stream));
        while let Some(chunk) = chunks.next().await.transpose()? {
            if blob.length as usize + chunk.len() > limit {
                return Ok(result_lost(format_args!("it is larger than the limit of {limit} bytes")));
            }
            let writing = || async {
                self.blobs.room.check_room(chunk.len(), Purpose::Result).await?;
                self.blobs.append(id, blob, &chunk).await
            };
            match insist("store a stream", writing).await {
                Ok(longer) => blob = longer,
                Err(cause) => return Ok(result_lost(cause)),
            }
            if let Some(on_stream) = on_stream.take() {
                let _ = insist("store a stream", || self.show_output(id, claim, &head, blob)).await;
                on_stream();
            }
        }
        Ok(Outcome::Answered(head, Content::Blob(blob)))
    }

    async fn show_output(&self, id: TaskId, claim: u64, head: &AnswerHead, blob: Blob) -> Result<(), BusError> {
        let Some(record) = self.load(id).await? else { return Ok(()) };
        let showing = |task: Task, _| {
            task.is_held_by(claim).then(|| Task { output: Some(Box::new((head.clone(), blob))), ..task })
        };
        if let Some(record) = self.store_change(record, showing).await?.record() {
            self.announce(&record.value).await;
        }
        Ok(())
    }

    /// The latest attempt's answer, as far as it has come.
    pub async fn output_so_far(&self, task: &Task) -> Result<Bytes> {
        match (&task.state, task.output.as_deref()) {
            (State::Settled { outcome: Outcome::Answered(_, body), .. }, _) => {
                self.read(task.id(), body, &ANSWERS).await
            }
            (_, Some((_, blob))) => {
                self.read(task.id(), &Content::Blob(self.blobs.measure(task.id(), blob).await?), &ANSWERS).await
            }
            _ => Ok(Bytes::new()),
        }
    }

    /// The outcome that keeps a whole answer, or that says it could not be kept.
    pub async fn keep_answer(&self, id: TaskId, head: AnswerHead, body: &Bytes) -> Outcome {
        match insist("store a result", || self.store_result(id, body)).await {
            Ok(content) => Outcome::Answered(head, content),
            Err(cause) => result_lost(cause),
        }
    }
}
