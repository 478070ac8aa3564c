//! Recorded calls at the agent's sidecar: claim, hand over, and store the result before anyone hears of it.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use reach_schemas::{Capability, Delivered, ErrorCode, Manifest, Result, Seconds};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};

use super::{Delivery, Parcel, Passage, Response, Visit, handover::Handover};
use crate::{
    call::{Answer, AnswerHead, Body},
    hosting::{Door, Resident, Setup, Slot},
    ranking::Seat,
    registry::InstanceId,
    tasks::{Claim, Ended, Ending, Outcome, Received, State, Submitted, Task, Terms, result_lost},
    work::detached,
};

const DEFAULT_RUN_TIMEOUT: Duration = Duration::from_secs(3600);

/// All that a run needs, gathered before its claim so that a claim is never wasted.
pub struct Run {
    pub instance: InstanceId,
    pub manifest: Arc<Manifest>,
    pub payload: Bytes,
    pub connection: Door,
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
        // This also reads the server's clock, if that is due.
        self.tasks.check_room(payload.len()).await?;
        let task =
            Task::new(terms.clone(), parcel.envelope.clone(), parcel.agent.clone(), name, self.tasks.bus().now());
        // A callback must outlive a crash right after the result is stored, which takes a pointer.
        let Some(slot) = setup.slots.try_take().filter(|_| !terms.callback) else {
            let tasks = self.tasks.clone();
            let submitted = detached(async move { tasks.submit(task, &payload).await }).await.map_err(unsure)?;
            return Ok(Response::Follow { is_repeat: matches!(submitted, Submitted::Repeat(_)) });
        };
        // Before the record, so that a refused connection leaves the key unused.
        let connection = connect(resident, setup, capability).await?;
        let run = Run {
            instance: resident.id,
            manifest: setup.manifest.clone(),
            payload,
            connection,
            slot,
            timeout: run_timeout(terms, setup, capability),
        };
        let (delivery, (respond, response)) = (self.clone(), oneshot::channel());
        // In a task of its own, since the run goes on if its caller leaves.
        self.in_flight.spawn(async move {
            let mut respond = Some(respond);
            let mut answer = |response| {
                respond.take().into_iter().zip([response]).for_each(|(to, response)| drop(to.send(response)))
            };
            let claim = match delivery.tasks.start(task, run.payload.clone()).await {
                Ok(Some(claim)) => claim,
                Ok(None) => {
                    run.connection.release();
                    return answer(Ok(Response::Follow { is_repeat: true }));
                }
                Err(unstored) => return answer(Err(unstored.into())),
            };
            let follow = || Ok(Response::Follow { is_repeat: false });
            let (ended, body) = delivery.run(claim, run, || answer(follow())).await;
            answer(match (ended.task.state, body) {
                (State::Settled { outcome: Outcome::Answered(head, _), .. }, Some(body)) => {
                    Ok(Response::Answer(Answer { head, body: Body::Whole(body) }))
                }
                _ => follow(),
            });
        });
        response.await.unwrap_or(Ok(Response::Follow { is_repeat: false }))
    }

    /// Returns the stored end of the run, and the agent's answer if that was stored in one piece.
    /// `on_stream` is called if it comes as a stream, once its start can be read.
    pub async fn run(self: &Arc<Self>, mut claim: Claim, run: Run, on_stream: impl FnOnce()) -> (Ended, Option<Bytes>) {
        let (task, token, deadline) = (claim.task(), claim.token(), Instant::now() + run.timeout);
        let (id, attempt) = (task.id(), task.attempts);
        let mut visit = Visit::new(
            self,
            Seat { agent: task.agent.clone(), instance: run.instance, capability: task.capability.clone() },
            &run.manifest,
        );
        let handover = Handover {
            envelope: &task.envelope,
            capability: task.capability.as_ref(),
            payload: &run.payload,
            attempt,
            task: Some(id),
            is_result: task.result_for.is_some(),
        };
        let begun = visit.begin(&handover, deadline);
        let working = async {
            let receiving = async {
                let (request, mut stop) = begun?;
                let answering = async {
                    let answer = super::handover::exchange(run.connection, request).await?;
                    visit.agent_status = Some(answer.head.status);
                    self.tasks.receive(id, token, answer, self.max_body, on_stream).await
                };
                tokio::select! {
                    biased;
                    received = answering => received,
                    cancelled = stop.requested() => Err(cancelled),
                    () = sleep_until(deadline) => Err(ran_too_long(run.timeout)),
                    () = self.hand_back.cancelled() => Err(ErrorCode::AgentUnreachable.because("its sidecar is stopping")),
                }
            };
            let received = receiving.await;
            drop(run.slot);
            visit.end(match &received {
                Ok(Received::Whole(head, _)) => head.failure(),
                Ok(Received::Streamed(_)) => None,
                Err(error) => Some(error.code),
            });
            match received {
                Ok(Received::Whole(head, body)) => {
                    let (delay, kept) = (asked_to_wait(&head), self.tasks.keep_answer(id, head, &body).await);
                    match delay {
                        Some(delay) => {
                            (Ending::CutShort { cause: ErrorCode::AgentError, delay, last_word: kept }, Some(body))
                        }
                        None => (Ending::Final(kept), Some(body)),
                    }
                }
                Ok(Received::Streamed(outcome)) => (Ending::Final(outcome), None),
                Err(error) if error.code == ErrorCode::AgentUnreachable && self.hand_back.is_cancelled() => {
                    (Ending::HandedBack, None)
                }
                Err(error) => (ending_after(error, attempt), None),
            }
        };
        // A claim that was lost ends nothing, whatever is passed.
        let (ending, body) = claim.hold(pin!(working)).await.unwrap_or((Ending::HandedBack, None));
        let ended = claim.end(ending).await;
        let is_ours = ended.task.attempts == attempt;
        (ended, body.filter(|_| is_ours))
    }
}

fn ran_too_long(limit: Duration) -> reach_schemas::Error {
    let message = format!("The run took longer than its run_timeout of {}. Retry it, or raise that.", Seconds(limit));
    ErrorCode::DeadlineExceeded.because(message).delivered(Delivered::Yes)
}

pub async fn connect(resident: &Resident, setup: &Setup, capability: Option<&Capability>) -> Result<Door> {
    let connection = setup.connect(capability).await;
    if setup.own_endpoint(capability).is_none() {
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

fn ending_after(error: reach_schemas::Error, attempt: u32) -> Ending {
    match error.code {
        ErrorCode::TooLarge => Ending::Final(result_lost(&error.message)),
        ErrorCode::Cancelled => Ending::Final(Outcome::Cancelled),
        ErrorCode::DeadlineExceeded | ErrorCode::AgentError | ErrorCode::NotFound => {
            Ending::Final(Outcome::failed(&error))
        }
        ErrorCode::AgentUnreachable if error.delivered == Delivered::No => {
            let message = format!("The agent could not be reached: {}. Check that it is running.", error.message);
            // An earlier attempt may have got through.
            let delivered = if attempt == 1 { Delivered::No } else { Delivered::Unknown };
            Ending::cut_short(&error.code.because(message).delivered(delivered))
        }
        _ => Ending::cut_short(&error),
    }
}
