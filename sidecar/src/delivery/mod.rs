//! The agent's side of a call: admit it, then hand it over.

mod handover;
mod inbound;
mod run;
mod screen;
mod visit;
pub mod wire;

use std::sync::Arc;

use foldhash::HashMap;
use handover::Handover;
use parking_lot::Mutex;
use reach_schemas::{AgentId, Capability, CapabilityName, Delivered, Error, ErrorCode, Result, TraceId};
pub use run::{Run, connect, run_timeout};
pub use screen::screen;
use tokio::time::{Instant, timeout_at};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};
use visit::{Serving, Visit};

use crate::{
    call::{Answer, Context, Envelope, Payload},
    hosting::{Hosting, Resident, Setup},
    ranking::{Ranking, Seat},
    registry::{InstanceId, Presence},
    tasks::{Tasks, Terms},
    telemetry::{CallLog, Metrics},
    trees::Trees,
};

/// A call addressed to one instance.
pub struct Parcel<'a> {
    pub agent: &'a AgentId,
    pub instance: InstanceId,
    pub capability: Option<&'a CapabilityName>,
    pub envelope: &'a Envelope,
    pub payload: &'a Payload,
    /// For a recorded call.
    pub terms: Option<&'a Terms>,
    pub deadline: Instant,
    /// Refuse it rather than put it in line.
    pub only_if_free: bool,
}

impl Parcel<'_> {
    fn seat(&self, capability: Option<&CapabilityName>) -> Seat {
        Seat { agent: self.agent.clone(), instance: self.instance, capability: capability.cloned() }
    }
}

pub enum Response {
    Answer(Answer),
    /// The call has a record, which will have its result.
    Follow {
        is_repeat: bool,
    },
}

pub struct Delivery {
    hosting: Arc<Hosting>,
    tasks: Arc<Tasks>,
    ranking: Arc<Ranking>,
    trees: Arc<Trees>,
    metrics: Arc<Metrics>,
    log: Arc<CallLog>,
    max_body: usize,
    /// By the span in each one's `traceparent`.
    serving: Mutex<HashMap<u64, Serving>>,
    /// Everything that a shutdown waits for.
    in_flight: TaskTracker,
    hand_back: CancellationToken,
}

/// Where a call that has passed the screen is going.
#[derive(Clone, Copy)]
pub struct Passage<'a> {
    pub resident: &'a Resident,
    pub setup: &'a Setup,
    pub capability: Option<&'a Capability>,
}

/// How far a delivery got, which decides what its timeout means.
#[derive(Clone, Copy)]
enum Stage {
    Checking,
    InLine,
    Connecting,
    Sent,
}

impl Passage<'_> {
    /// The checks that only the agent's own sidecar can make.
    pub async fn admit(&self, envelope: &Envelope, payload: &Payload) -> Result<()> {
        if let Some(throttle) = &self.setup.throttle {
            // Retries at an agent that is down must not use up their caller's allowance.
            if self.resident.presence() == Presence::Down {
                Box::pin(connect(self.resident, self.setup, self.capability)).await?.release();
            }
            throttle.check(&self.resident.agent, &envelope.sender)?;
        }
        let mut others: Vec<_> = screen::also_named(&self.setup.manifest, self.capability, payload).collect();
        // A payload can name one many times, and each check reads all of it.
        others.sort_by_key(|other| &other.name);
        others.dedup_by_key(|other| &other.name);
        for other in others {
            self.check_schema(Some(other), payload).await.map_err(|error| {
                ErrorCode::CallerNotAllowed.because(format!("payload.task names \"{}\". {}", other.name, error.message))
            })?;
        }
        self.check_schema(self.capability, payload).await
    }

    async fn check_schema(&self, capability: Option<&Capability>, payload: &Payload) -> Result<()> {
        match self.setup.schema_for(capability) {
            Some(schema) => schema.check(&payload.bytes).await,
            None => Ok(()),
        }
    }
}

impl Delivery {
    pub fn new(
        hosting: Arc<Hosting>,
        tasks: Arc<Tasks>,
        ranking: Arc<Ranking>,
        trees: Arc<Trees>,
        metrics: Arc<Metrics>,
        log: Arc<CallLog>,
        max_body: usize,
    ) -> Arc<Self> {
        let (serving, in_flight, hand_back) = Default::default();
        Arc::new(Self { hosting, tasks, ranking, trees, metrics, log, max_body, serving, in_flight, hand_back })
    }

    /// The context of the call that was delivered with this span, while its agent still serves it.
    pub fn context_of(&self, span: u64) -> Option<Context> {
        self.serving.lock().get(&span).map(|call| call.context.clone())
    }

    /// The context of a call in that trace which `agent` is serving, unless several callers have chosen its id.
    pub fn context_in_trace(&self, agent: &AgentId, trace: &TraceId) -> Option<Context> {
        if self.hosting.residents_of(agent).is_empty() {
            return None;
        }
        let serving = self.serving.lock();
        let contexts = serving.values().map(|call| &call.context);
        let mut found = contexts.filter(|context| context.trace_id == *trace && context.chain.last() == Some(agent));
        let first = found.next()?;
        found.all(|other| other.owner() == first.owner()).then(|| first.clone())
    }

    /// Makes a shutdown wait for as long as the token lives.
    pub fn busy(&self) -> TaskTrackerToken {
        self.in_flight.token()
    }

    pub async fn until_idle(&self) {
        self.in_flight.close();
        self.in_flight.wait().await;
    }

    /// Ends the recorded runs and puts them back in their queues, at no cost to their attempts.
    pub fn hand_back(&self) {
        self.hand_back.cancel();
    }

    pub async fn deliver(self: &Arc<Self>, parcel: &Parcel<'_>) -> Result<Response> {
        let resident = self.resident(parcel)?;
        let setup = resident.setup();
        if parcel.only_if_free && setup.slots.in_use() >= setup.slots.limit {
            return Err(ErrorCode::Overloaded.because("The agent has no free slot."));
        }
        let mut capability = None;
        let admitting = async {
            capability = screen(&setup.manifest, parcel.capability, parcel.envelope, parcel.payload)?;
            let passage = Passage { resident: &resident, setup: &setup, capability };
            let checked = timeout_at(parcel.deadline, passage.admit(parcel.envelope, parcel.payload)).await;
            checked.unwrap_or_else(|_| Err(too_late(parcel.agent, Stage::Checking))).map(|()| passage)
        };
        match (admitting.await, parcel.terms) {
            (Ok(passage), None) => self.hand_over(parcel, passage).await.map(Response::Answer),
            (Ok(passage), Some(terms)) => self.record(parcel, terms, passage).await,
            (Err(refusal), _) => {
                Visit::new(self, parcel.seat(capability.map(|capability| &capability.name)), &setup.manifest)
                    .end(Some(refusal.code));
                Err(refusal)
            }
        }
    }

    fn resident(&self, parcel: &Parcel<'_>) -> Result<Arc<Resident>> {
        let is_nested = parcel.envelope.context.is_nested();
        let takes_it = |resident: &Arc<Resident>| match resident.presence() {
            Presence::Draining => is_nested,
            presence => presence.may_take_calls(),
        };
        let resident = self.hosting.resident(parcel.agent, parcel.instance).filter(takes_it);
        resident
            .filter(|resident| !self.hosting.is_ousted(resident))
            .ok_or_else(|| ErrorCode::AgentUnreachable.because("it has left its sidecar, or that sidecar is stopping"))
    }

    /// Delivers a plain call, at most once.
    async fn hand_over(self: &Arc<Self>, parcel: &Parcel<'_>, passage: Passage<'_>) -> Result<Answer> {
        let Passage { resident, setup, capability } = passage;
        let name = capability.map(|capability| &capability.name);
        let (mut visit, mut stage) = (Visit::new(self, parcel.seat(name), &setup.manifest), Stage::InLine);
        let delivering = async {
            let (arrived, slot) = (Instant::now(), setup.slots.take(parcel.agent, parcel.deadline).await?);
            // A call that has spent most of its time in line has not shown that the endpoint is slow.
            if arrived.elapsed() < parcel.deadline.saturating_duration_since(arrived) / 2 {
                stage = Stage::Connecting;
            }
            let connection = connect(resident, setup, capability).await?;
            stage = Stage::Sent;
            let (envelope, payload) = (parcel.envelope, &parcel.payload.bytes);
            let handover = Handover { envelope, capability: name, payload, attempt: 1, task: None, is_result: false };
            let (request, mut stop) = visit.begin(&handover, parcel.deadline)?;
            let answer = tokio::select! {
                biased;
                answer = handover::exchange(connection, request) => answer?,
                cancelled = stop.requested() => return Err(cancelled),
            };
            visit.agent_status = Some(answer.head.status);
            Ok((answer.finally(move |_| drop(slot)), stop))
        };
        match timeout_at(parcel.deadline, delivering).await.unwrap_or_else(|_| Err(too_late(parcel.agent, stage))) {
            Ok((answer, mut stop)) => {
                let (Answer { head, body }, agent) =
                    (answer.finally(move |failure| visit.end(failure)), parcel.agent.clone());
                let deadline = parcel.deadline;
                let interruption = async move {
                    timeout_at(deadline, stop.requested()).await.unwrap_or_else(|_| too_late(&agent, Stage::Sent))
                };
                Ok(Answer { head, body: body.until(interruption) })
            }
            Err(error) => {
                visit.end(Some(error.code));
                Err(error)
            }
        }
    }
}

fn too_late(agent: &AgentId, stage: Stage) -> Error {
    let timed_out = |what| {
        ErrorCode::DeadlineExceeded.because(format!("Agent \"{agent}\" {what}. Raise `timeout` to wait longer."))
    };
    match stage {
        Stage::Checking => timed_out("never got the call: its input_schema takes too long to check"),
        Stage::InLine => timed_out("had no free slot in time, so it never got the call"),
        Stage::Connecting => ErrorCode::AgentUnreachable.because("its endpoint accepted no connection in time"),
        Stage::Sent => timed_out("got the call but did not finish before the timeout").delivered(Delivered::Yes),
    }
}
