//! Which instance gets a call next.

use std::{sync::Arc, time::Duration};

use reach_schemas::{
    AgentId, AgentState, CallerPattern, Capability, CapabilityName, Error, ErrorCode, strict::nearest,
};

use super::Router;
use crate::{
    call::{Call, DEFAULT_TIMEOUT, Envelope, Payload},
    delivery::screen,
    ranking::{Pick, Seat},
    registry::{self, Directory, Instance, InstanceId},
    tasks::{Providers, Task},
};

/// Of more providers than this, only so many are considered for one call.
const SAMPLE: usize = 16;

/// Each costs a round trip, so after this many full instances a call is put in line.
const MOST_FULL: usize = 3;

/// A payload above this size is not sent on the chance that a slot is free.
const LARGEST_OFFERED: usize = 256 * 1024;

/// What there is to place.
#[derive(Clone, Copy)]
pub struct Ask<'a> {
    pub target: Option<&'a AgentId>,
    pub capability: Option<&'a CapabilityName>,
    pub providers: Option<&'a [CallerPattern]>,
    pub timeout: Option<Duration>,
    pub envelope: &'a Envelope,
    pub payload: &'a Payload,
    /// Also wait for agents whose leases have expired.
    pub even_expired: bool,
    /// Instances that could not take it, and those that only had no free slot.
    pub tried: &'a [InstanceId],
    pub full: &'a [InstanceId],
}

impl<'a> From<&'a Call> for Ask<'a> {
    fn from(Call { target, capability, providers, timeout, envelope, payload, .. }: &'a Call) -> Self {
        let (target, capability) = (target.as_ref(), capability.as_ref());
        Self {
            target,
            capability,
            providers: providers.as_deref(),
            timeout: *timeout,
            envelope,
            payload,
            even_expired: false,
            tried: &[],
            full: &[],
        }
    }
}

impl<'a> Ask<'a> {
    pub fn for_task(task: &'a Task, payload: &'a Payload) -> Self {
        let (target, capability) = ((!task.terms.may_move()).then_some(&task.agent), task.capability.as_ref());
        Self {
            target,
            capability,
            providers: if let Providers::Only(listed) = &task.terms.providers { Some(listed) } else { None },
            timeout: None,
            envelope: &task.envelope,
            payload,
            even_expired: false,
            tried: &[],
            full: &[],
        }
    }
}

#[derive(Clone)]
pub struct Candidate {
    pub instance: Arc<Instance>,
    pub capability: Option<CapabilityName>,
    pub timeout: Duration,
    pub only_if_free: bool,
}

pub enum Choice {
    Try(Candidate),
    /// Nothing untried can take the call now, but this one may soon.
    Wait(Candidate),
    Refuse(Error),
}

impl Candidate {
    fn new(ask: &Ask<'_>, (instance, capability): (&Arc<Instance>, Option<&Capability>), only_if_free: bool) -> Self {
        let own = capability.and_then(|capability| capability.timeout).or(instance.manifest().agent.timeout);
        let timeout = ask.timeout.or(own.map(|seconds| seconds.0)).unwrap_or(DEFAULT_TIMEOUT);
        Self {
            instance: instance.clone(),
            capability: capability.map(|capability| capability.name.clone()),
            timeout,
            only_if_free,
        }
    }

    pub fn seat(&self) -> Seat {
        Seat { agent: self.instance.agent().clone(), instance: self.instance.id, capability: self.capability.clone() }
    }
}

impl Router {
    pub fn choose(&self, ask: &Ask<'_>) -> Choice {
        let (directory, now) = (self.registry.directory(), self.registry.now());
        let by_target = ask.target.iter().map(|target| directory.instances_of(target));
        let wanted = ask.capability.filter(|_| ask.target.is_none());
        let is_reserved = wanted.is_some_and(|name| self.registry.is_reserved(&directory, name));
        let by_capability =
            wanted.into_iter().flat_map(|name| directory.providers(name, rand::random::<u32>() as usize));

        let (mut live, mut last_resort, mut awaited, mut refusal) = (Vec::new(), None, None, None::<Error>);
        for instance in by_target.chain(by_capability).flatten() {
            let is_unlisted = |listed: &[CallerPattern]| !listed.iter().any(|each| each.matches(instance.agent()));
            if ask.providers.is_some_and(is_unlisted) || (is_reserved && !instance.lease.is_verified()) {
                continue;
            }
            let state = if self.registry.is_ousted(instance) { AgentState::Expired } else { instance.state(now) };
            if state == AgentState::Expired && !ask.even_expired {
                continue;
            }
            let is_away = ask.tried.contains(&instance.id)
                || state == AgentState::Expired
                || !instance.lease.presence.may_take_calls();
            match screen(instance.manifest(), ask.capability, ask.envelope, ask.payload) {
                // Any other refusal says more than that one instance lacks the capability.
                Err(error) if refusal.is_some() && error.code == ErrorCode::NoProvider => {}
                Err(error) => refusal = Some(error.with(|facts| facts.agent = Some(instance.agent().clone()))),
                Ok(capability) if is_away => awaited = Some((instance, capability)),
                Ok(capability) if state == AgentState::Live => live.push((instance, capability)),
                Ok(capability) => last_resort = Some((instance, capability)),
            }
            if live.len() >= SAMPLE && ask.target.is_none() {
                break;
            }
        }
        if live.len() > 1 {
            let seats =
                live.iter().map(|(instance, capability)| (&***instance, capability.map(|capability| &capability.name)));
            let Pick { index, only_if_free } = self.ranking.pick(seats, ask.full);
            let is_worth_asking = ask.full.len() < MOST_FULL && ask.payload.bytes.len() <= LARGEST_OFFERED;
            return Choice::Try(Candidate::new(ask, live[index], only_if_free && is_worth_asking));
        }
        match (live.pop().or(last_resort), awaited) {
            (Some(next), _) => Choice::Try(Candidate::new(ask, next, false)),
            (None, Some(awaited)) => Choice::Wait(Candidate::new(ask, awaited, false)),
            (None, None) => Choice::Refuse(refusal.unwrap_or_else(|| nobody(&directory, ask, is_reserved))),
        }
    }
}

fn nobody(directory: &Directory, call: &Ask<'_>, is_reserved: bool) -> Error {
    let is_listed = |agent| call.providers.is_none_or(|listed| listed.iter().any(|each| each.matches(agent)));
    match (call.target, call.capability) {
        (Some(target), _) if !is_listed(target) => {
            ErrorCode::BadRequest.because(format!("The target \"{target}\" is not among `providers`."))
        }
        (None, Some(wanted)) if is_reserved || call.providers.is_some() => {
            let among = if call.providers.is_some() { " among `providers`" } else { "" };
            let others = " A protected agent has offered it, so one without a token is called only as a `target`.";
            let others = if is_reserved { others } else { "" };
            ErrorCode::NoProvider.because(format!("No live agent{among} offers \"{wanted}\".{others}"))
        }
        (Some(target), _) => registry::absent(directory, target),
        (None, Some(wanted)) => {
            let others = directory
                .offers()
                .map(|(name, _)| name)
                .filter(|name| *name != wanted)
                .map(CapabilityName::as_str)
                .take(2000);
            let close =
                nearest(wanted.as_str(), others).filter(|name| strsim::jaro_winkler(name, wanted.as_str()) > 0.85);
            let hint = close.map(|name| format!(" Did you mean \"{name}\"?")).unwrap_or_default();
            ErrorCode::NoProvider
                .because(format!("No live agent offers \"{wanted}\".{hint} GET /v1/discover lists what is on offer."))
        }
        (None, None) => ErrorCode::BadRequest.because("Say whom to call: give `target`, `capability`, or both."),
    }
}
