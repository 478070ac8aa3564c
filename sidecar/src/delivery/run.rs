//! Recorded calls at the agent's sidecar: claim, hand over, and store the result before anyone hears of it.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use reach_schemas::{Capability, Delivered, ErrorCode, Result, Seconds};
use tokio::time::{Instant, timeout_at};

use super::{Delivery, Parcel, Passage, Response, Visit, handover::Handover};
use crate::{
    call::{Answer, AnswerHead, Body},
    hosting::{Connection, Resident, Setup, Slot},
    tasks::{Claim, Ended, Ending, Outcome, State, Submitted, Task, Terms, result_lost},
    work::detached,
};

const DEFAULT_RUN_TIMEOUT: Duration = Duration::from_secs(3600);

/// All that a run needs, gathered before its claim so that a claim is never wasted.
pub struct Run {
    pub payload: Bytes,
    pub connection: Connection,
    pub slot: Slot,
    pub timeout: Duration,
}

pub fn run_timeout(terms: &Terms, setup: &Setup, capability: Option<&Capability>) -> Duration {
    let own = capability.and_then(|capability| capability.run_timeout).or(setup.manifest.agent.run_timeout);
    terms.run_timeout.or(own.map(|seconds| seconds.0)).unwrap_or(DEFAULT_RUN_TIMEOUT)
}

impl Delivery {
    /// Runs an admitted sync call at once if it can, and otherwise leaves it in the queue.
    pub(super) async fn record(
        self: &Arc<Self>,
        parcel: &Parcel<'_>,
        terms: &Terms,
        passage: Passage<'_>,
    ) -> Result<Response> {
        let Passage { resident, setup, capability } = passage;
        let payload = parcel.payload.bytes.clone();
        let name = capability.map(|capability| capability.name.clone());
        let task =
            Task::new(terms.clone(), parcel.envelope.clone(), parcel.agent.clone(), name, self.tasks.bus().now());
        self.tasks.check_room(payload.len()).await?;
        // A callback must outlive a crash right after the result is stored, which takes a pointer.
        let Some(slot) = setup.slots.try_take().filter(|_| !terms.callback) else {
            let tasks = self.tasks.clone();
            let submitted = detached(async move { tasks.submit(task, &payload).await }).await.map_err(unsure)?;
            return Ok(Response::Follow { is_repeat: matches!(submitted, Submitted::Repeat(_)) });
        };
        // Before the record, so that a refused connection leaves the key unused.
        let connection = connect(resident, setup, capability).await?;
        let run = Run { payload, connection, slot, timeout: run_timeout(terms, setup, capability) };
        let (delivery, in_flight) = (self.clone(), self.in_flight.token());
        detached(async move {
            let _in_flight = in_flight;
            let Some(claim) = delivery.tasks.start(task, run.payload.clone()).await.map_err(unsure)? else {
                run.connection.release();
                return Ok(Response::Follow { is_repeat: true });
            };
            Ok(match delivery.run(claim, run).await {
                (
                    Ended {
                        task: Task { state: State::Settled { outcome: Outcome::Answered(head, _), .. }, .. }, ..
                    },
                    Some(body),
                ) => Response::Answer(Answer { head, body: Body::Whole(body) }),
                _ => Response::Follow { is_repeat: false },
            })
        })
        .await
    }

    /// Returns the stored end of the run, and the agent's answer if that is what was stored.
    pub async fn run(self: &Arc<Self>, mut claim: Claim, run: Run) -> (Ended, Option<Bytes>) {
        let task = claim.task();
        let (id, agent, attempt) = (task.id(), task.agent.clone(), task.attempts);
        let mut visit = Visit::new(self, &agent, task.capability.clone());
        let handover = Handover {
            envelope: &task.envelope,
            capability: task.capability.as_ref(),
            payload: &run.payload,
            attempt,
            task: Some(id),
            is_result: task.result_for.is_some(),
        };
        let request = visit.begin(&handover);
        let deadline = Instant::now() + run.timeout;
        let late = move || {
            let message = format!(
                "The run took longer than its run_timeout of {}. Retry it, or raise that.",
                Seconds(run.timeout)
            );
            ErrorCode::DeadlineExceeded.because(message).delivered(Delivered::Yes)
        };
        let answering = async {
            let Answer { head, body } = super::handover::exchange(run.connection, request).await?;
            Ok((head, body.collect(self.max_body, || ErrorCode::TooLarge.because("")).await?))
        };
        let working = async {
            let answered = self.hand_back.run_until_cancelled(timeout_at(deadline, pin!(answering))).await;
            drop(run.slot);
            let Some(answered) = answered else { return (Ending::HandedBack, None) };
            let answered: Result<(AnswerHead, Bytes)> = answered.unwrap_or_else(|_| Err(late()));
            visit.end(answered.as_ref().map_or_else(|error| Some(error.code), |(head, _)| head.failure()));
            match answered {
                Ok((head, body)) => {
                    let delay = asked_to_wait(&head);
                    let kept = self.tasks.keep_answer(id, head, &body).await;
                    match delay {
                        Some(delay) => {
                            (Ending::CutShort { cause: ErrorCode::AgentError, delay, last_word: kept }, Some(body))
                        }
                        None => (Ending::Final(kept), Some(body)),
                    }
                }
                Err(error) => (ending_after(&error, self.max_body), None),
            }
        };
        // A claim that was lost ends nothing, whatever is passed.
        let (ending, body) = claim.hold(pin!(working)).await.unwrap_or((Ending::HandedBack, None));
        let ended = claim.end(ending).await;
        let is_ours = ended.task.attempts == attempt;
        (ended, body.filter(|_| is_ours))
    }
}

pub async fn connect(resident: &Resident, setup: &Setup, capability: Option<&Capability>) -> Result<Connection> {
    let endpoint = setup.endpoint_for(capability);
    let connection = endpoint.connect().await;
    if Arc::ptr_eq(endpoint, &setup.endpoint) {
        resident.note_connection(connection.is_ok());
    }
    connection
}

/// A write that got no answer may have been stored, and then the call will run.
fn unsure(error: crate::bus::BusError) -> reach_schemas::Error {
    let error = reach_schemas::Error::from(error);
    if error.code == ErrorCode::BrokerUnavailable { error.delivered(Delivered::Unknown) } else { error }
}

/// 429 or 503 with `Retry-After` is the one answer that is not final. A date there means the usual backoff.
fn asked_to_wait(head: &AnswerHead) -> Option<Option<Duration>> {
    let wait = head.retry_after.as_ref().filter(|_| matches!(head.status, 429 | 503))?;
    Some(wait.parse::<Seconds>().ok().map(|seconds| seconds.0))
}

fn ending_after(error: &reach_schemas::Error, max_body: usize) -> Ending {
    match error.code {
        ErrorCode::TooLarge => {
            Ending::Final(result_lost(format_args!("it is larger than the limit of {max_body} bytes")))
        }
        ErrorCode::DeadlineExceeded => Ending::Final(Outcome::failed(error)),
        _ if error.delivered == Delivered::No => Ending::HandedBack,
        _ => Ending::cut_short(error),
    }
}
