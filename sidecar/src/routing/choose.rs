//! Which instance gets a call next.

use std::{sync::Arc, time::Duration};

use reach_schemas::{AgentId, AgentState, Capability, CapabilityName, Error, ErrorCode, strict::nearest};
use tokio::time::Instant;

use crate::{
    call::{Call, Envelope, Payload},
    delivery::screen,
    registry::{self, Directory, Instance, InstanceId},
    tasks::Task,
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Of more providers than this, only so many are considered for one call.
const SAMPLE: usize = 16;

/// What there is to place.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub target: Option<&'a AgentId>,
    pub capability: Option<&'a CapabilityName>,
    pub timeout: Option<Duration>,
    pub envelope: &'a Envelope,
    pub payload: &'a Payload,
    /// Also wait for agents whose leases have expired.
    pub even_expired: bool,
}

impl<'a> From<&'a Call> for Ask<'a> {
    fn from(Call { target, capability, timeout, envelope, payload }: &'a Call) -> Self {
        Self {
            target: target.as_ref(),
            capability: capability.as_ref(),
            timeout: *timeout,
            envelope,
            payload,
            even_expired: false,
        }
    }
}

impl<'a> Ask<'a> {
    pub fn for_task(task: &'a Task, payload: &'a Payload) -> Self {
        let target = (!task.terms.may_move).then_some(&task.agent);
        Self {
            target,
            capability: task.capability.as_ref(),
            timeout: None,
            envelope: &task.envelope,
            payload,
            even_expired: false,
        }
    }
}

#[derive(Clone)]
pub struct Candidate {
    pub instance: Arc<Instance>,
    pub capability: Option<CapabilityName>,
    pub timeout: Duration,
}

pub enum Choice {
    Try(Candidate),
    /// Nothing untried can take the call now, but this one may soon.
    Wait(Candidate),
    Refuse(Error),
}

impl Candidate {
    fn new(call: &Ask<'_>, instance: &Arc<Instance>, capability: Option<&Capability>) -> Self {
        let own = capability.and_then(|capability| capability.timeout).or(instance.manifest().agent.timeout);
        let timeout = call.timeout.or(own.map(|seconds| seconds.0)).unwrap_or(DEFAULT_TIMEOUT);
        Self { instance: instance.clone(), capability: capability.map(|capability| capability.name.clone()), timeout }
    }
}

pub fn choose(directory: &Directory, call: &Ask<'_>, tried: &[InstanceId], now: Instant) -> Choice {
    let by_target = call.target.iter().map(|target| directory.instances_of(target));
    let by_capability = call.capability.iter().filter(|_| call.target.is_none());
    let by_capability = by_capability.flat_map(|name| directory.providers(name, rand::random::<u32>() as usize));

    let (mut live, mut last_resort, mut awaited, mut refusal) = (Vec::new(), None, None, None::<Error>);
    for instance in by_target.chain(by_capability).flatten() {
        let state = instance.state(now);
        if state == AgentState::Expired && !call.even_expired {
            continue;
        }
        match screen(instance.manifest(), call.capability, call.envelope, call.payload) {
            // Any other refusal says more than that one instance lacks the capability.
            Err(error) if refusal.is_some() && error.code == ErrorCode::NoProvider => {}
            Err(error) => refusal = Some(error.with(|facts| facts.agent = Some(instance.agent().clone()))),
            Ok(capability)
                if tried.contains(&instance.id)
                    || state == AgentState::Expired
                    || !instance.lease.presence.may_take_calls() =>
            {
                awaited = Some((instance, capability));
            }
            Ok(capability) if state == AgentState::Live => live.push((instance, capability)),
            Ok(capability) => last_resort = Some((instance, capability)),
        }
        if live.len() >= SAMPLE && call.target.is_none() {
            break;
        }
    }
    let candidate = |(instance, capability)| Candidate::new(call, instance, capability);
    let picked = (!live.is_empty()).then(|| live[rand::random_range(..live.len())]);
    match (picked.or(last_resort), awaited) {
        (Some(next), _) => Choice::Try(candidate(next)),
        (None, Some(awaited)) => Choice::Wait(candidate(awaited)),
        (None, None) => Choice::Refuse(refusal.unwrap_or_else(|| nobody(directory, call))),
    }
}

fn nobody(directory: &Directory, call: &Ask<'_>) -> Error {
    match (call.target, call.capability) {
        (Some(target), _) => registry::absent(directory, target),
        (None, Some(wanted)) => {
            let others = directory.capabilities().filter(|name| *name != wanted).map(CapabilityName::as_str).take(2000);
            let close =
                nearest(wanted.as_str(), others).filter(|name| strsim::jaro_winkler(name, wanted.as_str()) > 0.85);
            let hint = close.map(|name| format!(" Did you mean \"{name}\"?")).unwrap_or_default();
            ErrorCode::NoProvider
                .because(format!("No live agent offers \"{wanted}\".{hint} GET /v1/discover lists what is on offer."))
        }
        (None, None) => ErrorCode::BadRequest.because("Say whom to call: give `target`, `capability`, or both."),
    }
}
