//! The agent's side of a call: admit it, then hand it over.

mod handover;
mod inbound;
mod screen;
pub mod wire;

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use reach_schemas::{AgentId, Capability, CapabilityName, Delivered, Error, ErrorCode, Result};
pub use screen::screen;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use crate::{
    call::{Answer, Context, Envelope, Payload},
    hosting::{Hosting, Resident, Setup},
    registry::{InstanceId, Presence},
    telemetry::Metrics,
};

/// A call addressed to one instance.
pub struct Parcel<'a> {
    pub agent: &'a AgentId,
    pub instance: InstanceId,
    pub capability: Option<&'a CapabilityName>,
    pub envelope: &'a Envelope,
    pub payload: &'a Payload,
    pub deadline: Instant,
}

pub struct Delivery {
    hosting: Arc<Hosting>,
    metrics: Arc<Metrics>,
    /// The context of each call that an agent is serving, by the span in its `traceparent`.
    serving: Mutex<HashMap<u64, Context>>,
    in_flight: TaskTracker,
    /// Lines from other sidecars, which stay open until the answer has been passed on.
    lines: TaskTracker,
}

/// How far a delivery got, which decides what its timeout means.
#[derive(Clone, Copy)]
enum Stage {
    InLine,
    Connecting,
    Sent,
}

/// One call's stay at this sidecar. Dropping it counts the call, however it ended.
struct Visit {
    delivery: Arc<Delivery>,
    agent: AgentId,
    capability: Option<CapabilityName>,
    span: u64,
    failure: Option<ErrorCode>,
    _in_flight: TaskTrackerToken,
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.delivery.serving.lock().remove(&self.span);
        let capability = self.capability.as_ref().map_or("", CapabilityName::as_str);
        self.delivery.metrics.count_delivery(self.agent.as_str(), capability, self.failure);
    }
}

impl Delivery {
    pub fn new(hosting: Arc<Hosting>, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self {
            hosting,
            metrics,
            serving: Mutex::default(),
            in_flight: TaskTracker::new(),
            lines: TaskTracker::new(),
        })
    }

    /// The context of the call that was delivered with this span, while its agent still serves it.
    pub fn context_of(&self, span: u64) -> Option<Context> {
        self.serving.lock().get(&span).cloned()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub async fn until_idle(&self) {
        for tracker in [&self.in_flight, &self.lines] {
            tracker.close();
            tracker.wait().await;
        }
    }

    pub async fn deliver(self: &Arc<Self>, parcel: &Parcel<'_>) -> Result<Answer> {
        let resident = self.resident(parcel)?;
        let setup = resident.setup();
        let screened = screen(&setup.manifest, parcel.capability, parcel.envelope, parcel.payload);
        let mut visit = Visit {
            delivery: self.clone(),
            agent: resident.agent.clone(),
            capability: screened.as_ref().ok().copied().flatten().map(|capability| capability.name.clone()),
            span: rand::random::<u64>().max(1),
            failure: Some(ErrorCode::Cancelled),
            _in_flight: self.in_flight.token(),
        };
        let mut stage = Stage::InLine;
        let delivering = async { self.hand_over(parcel, &resident, &setup, screened?, visit.span, &mut stage).await };
        match timeout_at(parcel.deadline, delivering).await.unwrap_or_else(|_| Err(too_late(parcel.agent, stage))) {
            Ok(answer) => Ok(answer.finally(move |failure| visit.end(failure))),
            Err(error) => {
                visit.failure = Some(error.code);
                Err(error)
            }
        }
    }

    fn resident(&self, parcel: &Parcel<'_>) -> Result<Arc<Resident>> {
        let is_nested = parcel.envelope.context.hops > 0;
        let takes_it = |resident: &Arc<Resident>| match resident.presence() {
            Presence::Draining => is_nested,
            presence => presence.may_take_calls(),
        };
        let resident = self.hosting.resident(parcel.agent, parcel.instance).filter(takes_it);
        resident
            .ok_or_else(|| ErrorCode::AgentUnreachable.because("it has left its sidecar, or that sidecar is stopping"))
    }

    async fn hand_over(
        &self,
        parcel: &Parcel<'_>,
        resident: &Resident,
        setup: &Setup,
        capability: Option<&Capability>,
        span: u64,
        stage: &mut Stage,
    ) -> Result<Answer> {
        if let Some(throttle) = &setup.throttle {
            throttle.check(parcel.agent, &parcel.envelope.sender)?;
        }
        if let Some(schema) = setup.schema_for(capability) {
            schema.check(&parcel.payload.bytes).await?;
        }
        let slot = setup.slots.take(parcel.agent).await?;

        *stage = Stage::Connecting;
        let endpoint = setup.endpoint_for(capability);
        let connection = endpoint.connect().await;
        if Arc::ptr_eq(endpoint, &setup.endpoint) {
            resident.note_connection(connection.is_ok());
        }
        let connection = connection?;

        *stage = Stage::Sent;
        let context = parcel.envelope.context.entering(parcel.agent);
        let request = handover::request(parcel, capability, &context, span);
        self.serving.lock().insert(span, context);
        let agent = parcel.agent.clone();
        let answer =
            handover::exchange(connection, request, parcel.deadline, move || too_late(&agent, Stage::Sent)).await?;
        Ok(answer.finally(move |_| drop(slot)))
    }
}

impl Visit {
    fn end(mut self, failure: Option<ErrorCode>) {
        self.failure = failure;
    }
}

fn too_late(agent: &AgentId, stage: Stage) -> Error {
    let timed_out = |what| {
        ErrorCode::DeadlineExceeded.because(format!("Agent \"{agent}\" {what}. Raise `timeout` to wait longer."))
    };
    match stage {
        Stage::InLine => timed_out("had no free slot before the timeout, so it never got the call"),
        Stage::Connecting => ErrorCode::AgentUnreachable.because("its endpoint accepted no connection in time"),
        Stage::Sent => timed_out("got the call but did not finish before the timeout").delivered(Delivered::Yes),
    }
}
