//! Recorded calls at the caller's sidecar: submitting one, and following one to its result.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use reach_schemas::{Delivered, Error, ErrorCode, ErrorType, Result, TaskStatus};
use tokio::time::{Instant, sleep_until};

use super::{Ask, Candidate, Choice, Journey, LAST_WORD_TIME, Routed, Router, by_deadline};
use crate::{
    access::Sender,
    bus::{BusError, Retries},
    call::{Answer, Call},
    registry,
    tasks::{Record, Submitted, Task, Terms, not_found},
    work::detached,
};

/// By then a living claim has stored its payload and published its pointer itself.
const SECURED_WITHIN: Duration = Duration::from_millis(1500);

const MIN_READING_TIME: Duration = Duration::from_millis(500);

impl Router {
    /// An async call. Returns its task once that is stored, and whether an earlier call made it.
    pub async fn submit(self: &Arc<Self>, call: &Call, terms: &Terms) -> Result<(Task, bool)> {
        let mut journey = Journey::new(self, call, Some(terms));
        // A parent's deadline does not bind it, so this is the caller's own timeout.
        let deadline = journey.deadline();
        let submitting = async {
            let found = match by_deadline(deadline, self.admit(call, deadline)).await {
                Ok(candidate) => {
                    journey.address(&candidate);
                    let Candidate { instance, capability, .. } = candidate;
                    let task = Task::new(
                        terms.clone(),
                        call.envelope.clone(),
                        instance.agent().clone(),
                        capability,
                        self.bus.now(),
                    );
                    let (tasks, payload) = (self.tasks.clone(), call.payload.bytes.clone());
                    // A caller who hangs up must not leave a record without its pointer.
                    let storing = detached(async move { tasks.submit(task, &payload).await });
                    storing.await.map_err(|error| unsure_if_outage(error, terms))?
                }
                // What was accepted before stays accepted.
                Err(refusal) => Submitted::Repeat(
                    Box::pin(self.tasks.current(terms.id))
                        .await
                        .ok()
                        .flatten()
                        .filter(|record| !record.was_only_refused())
                        .ok_or(refusal)?,
                ),
            };
            match found {
                Submitted::New(record) => Ok((record.value, false)),
                Submitted::Repeat(record) => {
                    let record = Box::pin(self.join(record, terms, true)).await?;
                    Ok((
                        Box::pin(self.tasks.secure(record, Some(&call.payload.bytes)))
                            .await?
                            .ok_or_else(not_found)?
                            .value,
                        true,
                    ))
                }
            }
        };
        match within(deadline, terms, submitting).await {
            Ok(submitted) => {
                journey.end_submission(submitted.1);
                Ok(submitted)
            }
            Err(error) => Err(journey.fail(error)),
        }
    }

    /// Checks now what would refuse the task later, so that its caller hears of it.
    async fn admit(&self, call: &Call, deadline: Instant) -> Result<Candidate> {
        if self.concerns_its_tree(call) {
            Box::pin(self.count_in_tree(call)).await?;
        }
        let ask = Ask::from(call);
        let choice = match self.choose_for_sure(&ask, deadline).await {
            Ok(Choice::Refuse(error)) | Err(super::Impasse { error, .. }) if error.kind == ErrorType::Reachable => {
                if error.code == ErrorCode::BrokerUnavailable {
                    return Err(error);
                }
                // A task waits for an agent even when its lease has expired.
                self.choose(&Ask { even_expired: true, ..ask })
            }
            choice => choice.map_err(|impasse| impasse.error)?,
        };
        let candidate = match choice {
            Choice::Try(candidate) | Choice::Wait(candidate) => candidate,
            Choice::Refuse(error) => return Err(error),
        };
        if call.target.is_none() {
            self.ranking.note_queued(&candidate.seat(), candidate.instance.manifest().agent.max_concurrency.get());
        }
        if let Some(capability) = &candidate.capability {
            candidate.instance.check_payload(capability, &call.payload.bytes).await?;
        }
        self.tasks.check_room(call.payload.bytes.len()).await?;
        Ok(candidate)
    }

    /// A callback needs an agent to go to.
    pub async fn check_callback(&self, sender: &Sender) -> Result<()> {
        let Some(sender) = &sender.id else {
            return Err(ErrorCode::BadRequest
                .because("A callback goes to the sender's own endpoint: set `sender`, or use its token."));
        };
        let is_known = || !self.registry.directory().instances_of(sender).is_empty();
        if is_known() || self.registry.catch_up().await.map(|()| is_known())? {
            return Ok(());
        }
        let unknown = registry::absent(&self.registry.directory(), sender);
        Err(ErrorCode::BadRequest.because(format!("A callback goes to the sender's own endpoint. {}", unknown.message)))
    }

    async fn join(&self, record: Record, terms: &Terms, is_repeat: bool) -> Result<Record> {
        if !is_repeat && record.terms.fingerprint == terms.fingerprint {
            return Ok(record);
        }
        self.tasks.repeat(record, terms).await.inspect(|_| self.metrics.count_deduplicated())
    }

    /// Waits for the result of a sync call that has a record.
    pub(super) async fn follow(
        &self,
        call: &Call,
        terms: &Terms,
        is_repeat: bool,
        journey: &mut Journey,
    ) -> Result<Routed> {
        let deadline = journey.deadline();
        within(deadline, terms, self.follow_until(deadline, call, terms, is_repeat, journey.may_have_run)).await
    }

    async fn follow_until(
        &self,
        deadline: Instant,
        call: &Call,
        terms: &Terms,
        is_repeat: bool,
        may_have_run: bool,
    ) -> Result<Routed> {
        let mut watch = self.tasks.watch(terms.id).await?;
        let mut retries = Retries::to("read a call's record");
        let record = loop {
            match self.tasks.current(terms.id).await {
                Ok(Some(record)) => break record,
                // The write that it collided with was itself lost in an election.
                Ok(None) => return Err(unsure(BusError::Missing.into(), Some(terms))),
                Err(error) => retries.after(error).await.map_err(|error| unsure(error.into(), Some(terms)))?,
            }
        };
        let is_replay = is_repeat && !record.was_only_refused();
        let mut task = self.join(record, terms, is_repeat).await?.value;
        let has_answer = |task: &Task| {
            task.is_settled() || (call.takes_stream && task.status() == TaskStatus::Running && task.output.is_some())
        };
        let soon = || deadline.min(Instant::now() + SECURED_WITHIN);
        task = watch.until(task, soon(), has_answer).await?;
        // The sidecar that stored this task may have died before queueing it, unless it has told us otherwise.
        let may_be_unqueued = is_repeat || may_have_run;
        while may_be_unqueued && !task.is_settled() {
            let securing = async {
                let record = self.tasks.load(terms.id).await?.ok_or(BusError::Missing)?;
                self.tasks.secure(record, Some(&call.payload.bytes)).await
            };
            let Err(error) = securing.await else { break };
            retries.pause(&error).await;
            task = watch.until(task, soon(), Task::is_settled).await?;
        }
        task = watch.until(task, deadline, has_answer).await?;

        let replay_of = is_replay.then(|| task.envelope.context.trace_id.clone());
        let streaming = || {
            let (Answer { head, body }, late) =
                (self.tasks.follower(watch, task.clone(), Default::default()).into_answer()?, still_going(&task));
            Some(Ok(Answer { head, body: body.until(sleep_until(deadline).map(|()| late)) }))
        };
        // A large result is read from the broker, piece by piece.
        let reading_ends = sleep_until(deadline.max(Instant::now() + MIN_READING_TIME));
        let unread =
            unsure(ErrorCode::DeadlineExceeded.because("The stored result was not read in time."), Some(terms));
        let bounded = |Answer { head, body }| Answer { head, body: body.until(reading_ends.map(|()| unread)) };
        let answer = self
            .tasks
            .answer(&task)
            .map(|answer| answer.map(bounded))
            .or_else(|| has_answer(&task).then(streaming).flatten());
        match answer.unwrap_or_else(|| Err(still_going(&task))) {
            Ok(answer) => Ok(Routed { agent: task.agent, answer, replay_of }),
            Err(error) => Err(error.with(|facts| facts.replayed = (is_replay && task.is_settled()).then_some(true))),
        }
    }
}

/// Ends a step of a recorded call at its deadline, whatever the broker does.
async fn within<T>(deadline: Instant, terms: &Terms, step: impl Future<Output = Result<T>>) -> Result<T> {
    let ended = by_deadline(deadline + LAST_WORD_TIME, step.map(Ok)).await;
    ended.map_err(|late| unsure(late, Some(terms)))?
}

fn still_going(task: &Task) -> Error {
    let message = format!(
        "The call is still {} after the timeout, and goes on. Ask with GET /v1/tasks/{}?wait=30, or repeat it with the same request_id.",
        task.status().as_str(),
        task.id()
    );
    let mut error = task.described(ErrorCode::DeadlineExceeded.because(message));
    error.delivered = if task.has_reached_agent() { Delivered::Yes } else { Delivered::Unknown };
    error
}

/// For a recorded call that may or may not have been stored. Repeating it is safe either way.
pub(super) fn unsure(mut error: Error, terms: Option<&Terms>) -> Error {
    (error.delivered, error.retryable) = (Delivered::Unknown, true);
    error.message.push_str(" Repeat the call with the same request_id: it will not run twice.");
    error.with(|facts| facts.task_id = terms.map(|terms| terms.id))
}

fn unsure_if_outage(error: BusError, terms: &Terms) -> Error {
    let error = Error::from(error);
    if error.code == ErrorCode::BrokerUnavailable { unsure(error, Some(terms)) } else { error }
}
