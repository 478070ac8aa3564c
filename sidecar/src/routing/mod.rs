//! The caller's side of a call: choose an instance, and try again only while no agent can have got it.

mod choose;
mod remote;

use std::{sync::Arc, time::Duration};

use choose::{Candidate, Choice, choose};
use reach_schemas::{AgentId, CapabilityName, Delivered, Error, ErrorCode, ErrorType, Result, Seconds};
use tokio::time::{Instant, sleep_until};

use crate::{
    bus::{Bus, Switchboard},
    busy_poll::BusyPoll,
    call::{Answer, Call},
    delivery::{Delivery, Parcel},
    registry::{Presence, Registry},
    retry::Backoff,
    telemetry::Metrics,
};

const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Calls ride out a broker restart this long. Later in an outage they fail at once.
const BROKER_GRACE: Duration = Duration::from_secs(2);

/// An attempt with less time than this could only turn "unreachable" into "timed out".
const SHORTEST_ATTEMPT: Duration = Duration::from_millis(25);

pub struct Router {
    pub bus: Bus,
    pub switchboard: Arc<Switchboard>,
    pub registry: Arc<Registry>,
    pub delivery: Arc<Delivery>,
    pub metrics: Arc<Metrics>,
    pub busy_poll: Arc<BusyPoll>,
}

/// One call's way through the router. Dropping it counts the call, however it ended.
struct Journey {
    router: Arc<Router>,
    started: Instant,
    agent: Option<AgentId>,
    capability: Option<CapabilityName>,
    attempts: u32,
    /// When the attempt that is under way began.
    attempt_started: Option<Instant>,
    failure: Option<ErrorCode>,
}

impl Router {
    /// Returns the agent that answered, and its answer.
    pub async fn call(self: &Arc<Self>, call: &Call) -> Result<(AgentId, Answer)> {
        let mut journey = Journey {
            router: self.clone(),
            started: Instant::now(),
            agent: None,
            capability: None,
            attempts: 0,
            attempt_started: None,
            failure: Some(ErrorCode::Cancelled),
        };
        match self.travel(call, &mut journey).await {
            Ok((agent, answer)) => Ok((agent, answer.finally(move |failure| journey.end(failure)))),
            Err(mut error) => {
                journey.agent = error.facts.agent.take().or(journey.agent.take());
                error.facts.agent = journey.agent.clone();
                error.facts.attempts = Some(journey.attempts).filter(|attempts| *attempts > 0);
                journey.end(Some(error.code));
                Err(error)
            }
        }
    }

    async fn travel(&self, call: &Call, journey: &mut Journey) -> Result<(AgentId, Answer)> {
        let mut tried = Vec::new();
        let mut setback: Option<Error> = None;
        let mut backoff = None;
        let mut has_caught_up = false;
        loop {
            let choice = choose(&self.registry.directory(), call, &tried, self.registry.now());
            let (error, patience, timeout) = match choice {
                Choice::Try(candidate) if journey.has_time_for(&candidate) => {
                    journey.begin_attempt(&candidate, setback.as_ref());
                    match self.attempt(call, &candidate, journey.started + candidate.timeout).await {
                        Ok(answer) => return Ok((candidate.instance.agent().clone(), answer)),
                        Err(error) if !can_go_elsewhere(&error) => return Err(error),
                        Err(error) => {
                            journey.end_attempt(Some(error.code));
                            tried.push(candidate.instance.id);
                            // A busy agent is there, which says more than that another is not.
                            setback = setback.filter(|earlier| earlier.kind == ErrorType::Busy).or(Some(error));
                            continue;
                        }
                    }
                }
                Choice::Try(candidate) | Choice::Wait(candidate) => {
                    let error =
                        setback.clone().unwrap_or_else(|| ErrorCode::AgentUnreachable.because("it is restarting"));
                    let grace = candidate.instance.manifest().agent.restart_grace.0;
                    journey.address(&candidate);
                    (
                        error,
                        if setback.as_ref().is_some_and(|busy| busy.kind == ErrorType::Busy) {
                            Duration::ZERO
                        } else {
                            grace
                        },
                        Some(candidate.timeout),
                    )
                }
                // The registration may be a moment old.
                Choice::Refuse(error) if error.kind == ErrorType::Reachable => match has_caught_up {
                    false => match Box::pin(self.registry.catch_up()).await {
                        Ok(()) => {
                            has_caught_up = true;
                            continue;
                        }
                        Err(outage) => (outage.into(), BROKER_GRACE, call.timeout),
                    },
                    true if self.registry.is_settling() => (error, Duration::MAX, call.timeout),
                    true => return Err(error),
                },
                Choice::Refuse(error) => return Err(error),
            };
            let (link, now) = (self.bus.link(), Instant::now());
            let mut left =
                timeout.map_or(patience, |timeout| patience.min(timeout.saturating_sub(SHORTEST_ATTEMPT * 2)));
            left = left.saturating_sub(now - journey.started);
            if error.code == ErrorCode::BrokerUnavailable && !link.connected {
                left = left.min(BROKER_GRACE.saturating_sub(now - link.since));
            }
            if left.is_zero() {
                return Err(journey.give_up(error));
            }
            sleep_until(now + left.min(backoff.get_or_insert_with(|| Backoff::up_to(LONGEST_PAUSE)).next_delay()))
                .await;
            tried.clear();
        }
    }

    async fn attempt(&self, call: &Call, candidate: &Candidate, deadline: Instant) -> Result<Answer> {
        let instance = &candidate.instance;
        let parcel = Parcel {
            agent: instance.agent(),
            instance: instance.id,
            capability: candidate.capability.as_ref(),
            envelope: &call.envelope,
            payload: &call.payload,
            deadline,
        };
        if instance.lease.sidecar == self.switchboard.id() {
            return Box::pin(self.delivery.deliver(&parcel)).await;
        }
        remote::call(self.switchboard.dial(instance.lease.sidecar), &parcel).await.map_err(|failure| {
            if failure.sidecar_is_down && instance.lease.presence == Presence::Live && !self.registry.is_settling() {
                let (registry, instance) = (self.registry.clone(), instance.clone());
                tokio::spawn(async move { registry.report_down(&instance).await });
            }
            failure.error
        })
    }
}

/// Whether it is certain that no agent got the call, and another instance or a later try might take it.
fn can_go_elsewhere(error: &Error) -> bool {
    error.delivered == Delivered::No && matches!(error.kind, ErrorType::Reachable | ErrorType::Busy)
}

impl Journey {
    fn has_time_for(&self, candidate: &Candidate) -> bool {
        self.attempts == 0 || self.started.elapsed() + SHORTEST_ATTEMPT < candidate.timeout
    }

    fn address(&mut self, candidate: &Candidate) {
        (self.agent, self.capability) = (Some(candidate.instance.agent().clone()), candidate.capability.clone());
    }

    fn begin_attempt(&mut self, candidate: &Candidate, after: Option<&Error>) {
        if let (Some(setback), Some(agent)) = (after, &self.agent) {
            self.router.metrics.count_retry(agent.as_str(), setback.code);
        }
        self.address(candidate);
        self.attempts += 1;
        self.attempt_started = Some(Instant::now());
        self.router.registry.tallies.start(candidate.instance.agent(), candidate.capability.as_ref());
    }

    fn end_attempt(&mut self, failure: Option<ErrorCode>) {
        if let (Some(started), Some(agent)) = (self.attempt_started.take(), &self.agent) {
            let succeeded = match failure {
                None => Some(true),
                Some(ErrorCode::AgentError | ErrorCode::ConnectionLost | ErrorCode::DeadlineExceeded) => Some(false),
                Some(_) => None,
            };
            self.router.registry.tallies.end(agent, self.capability.as_ref(), succeeded, started.elapsed());
        }
    }

    /// Inner layers say only why an agent was unreachable. This makes that a whole message.
    fn give_up(&self, mut error: Error) -> Error {
        if let (ErrorCode::AgentUnreachable, Some(agent)) = (error.code, &self.agent) {
            error.message = format!(
                "Agent \"{agent}\" could not be reached for {}: {}. It did not get the call; check that it is running.",
                Seconds::rounded(self.started.elapsed()),
                error.message
            );
        }
        error
    }

    fn end(mut self, failure: Option<ErrorCode>) {
        self.failure = failure;
    }
}

impl Drop for Journey {
    fn drop(&mut self) {
        self.end_attempt(self.failure);
        let agent = self.agent.as_ref().map_or("", AgentId::as_str);
        let capability = self.capability.as_ref().map_or("", CapabilityName::as_str);
        let now = Instant::now();
        self.router.metrics.count_call(agent, capability, self.failure, now - self.started);
        self.router.busy_poll.note_call(self.started, now);
    }
}
