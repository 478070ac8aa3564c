//! One call's way through the router, and all the bookkeeping that goes with it.

use std::{sync::Arc, time::Duration};

use reach_schemas::{AgentId, CapabilityName, Delivered, Error, ErrorCode, Seconds};
use tokio::time::Instant;

use super::{Candidate, Router, SHORTEST_ATTEMPT, choose::DEFAULT_TIMEOUT};
use crate::call::Call;

/// Dropping it counts the call, however it ended.
pub struct Journey {
    router: Arc<Router>,
    pub started: Instant,
    /// The caller's, else that of the agent last addressed.
    pub timeout: Duration,
    pub agent: Option<AgentId>,
    pub capability: Option<CapabilityName>,
    attempts: u32,
    /// When the attempt that is under way began.
    attempt_started: Option<Instant>,
    pub last_setback: Option<Error>,
    /// An attempt of this recorded call ended without word of what became of it.
    pub may_have_run: bool,
    failure: Option<ErrorCode>,
}

impl Journey {
    pub fn new(router: &Arc<Router>, call: &Call) -> Self {
        Self {
            router: router.clone(),
            started: Instant::now(),
            timeout: call.timeout.unwrap_or(DEFAULT_TIMEOUT),
            agent: None,
            capability: None,
            attempts: 0,
            attempt_started: None,
            last_setback: None,
            may_have_run: false,
            failure: Some(ErrorCode::Cancelled),
        }
    }

    pub fn deadline(&self) -> Instant {
        self.started + self.timeout
    }

    pub fn has_time_for(&self, candidate: &Candidate) -> bool {
        self.attempts == 0 || self.started.elapsed() + SHORTEST_ATTEMPT < candidate.timeout
    }

    pub fn address(&mut self, candidate: &Candidate) {
        (self.agent, self.capability) = (Some(candidate.instance.agent().clone()), candidate.capability.clone());
        self.timeout = candidate.timeout;
    }

    pub fn begin_attempt(&mut self, candidate: &Candidate) {
        if let (Some(setback), Some(agent)) = (&self.last_setback, &self.agent) {
            self.router.metrics.count_retry(agent.as_str(), setback.code);
        }
        self.address(candidate);
        self.attempts += 1;
        self.attempt_started = Some(Instant::now());
        self.router.registry.tallies.start(candidate.instance.agent(), candidate.capability.as_ref());
    }

    pub fn end_attempt(&mut self, error: &Error) {
        self.tally(Some(error.code));
        self.last_setback = Some(error.clone());
    }

    fn tally(&mut self, failure: Option<ErrorCode>) {
        if let (Some(started), Some(agent)) = (self.attempt_started.take(), &self.agent) {
            let succeeded = match failure {
                None => Some(true),
                Some(ErrorCode::AgentError | ErrorCode::ConnectionLost | ErrorCode::DeadlineExceeded) => Some(false),
                Some(_) => None,
            };
            self.router.registry.tallies.end(agent, self.capability.as_ref(), succeeded, started.elapsed());
        }
    }

    pub fn end(mut self, failure: Option<ErrorCode>) {
        self.failure = failure;
    }

    /// Completes the error that the call ends in.
    pub fn fail(mut self, mut error: Error) -> Error {
        self.agent = error.facts.agent.take().or(self.agent.take());
        error.facts.agent = self.agent.clone();
        error.facts.attempts = error.facts.attempts.or(Some(self.attempts).filter(|attempts| *attempts > 0));
        // Inner layers say only why an agent was unreachable.
        if let (ErrorCode::AgentUnreachable, Delivered::No, Some(agent)) = (error.code, error.delivered, &self.agent) {
            error.message = format!(
                "Agent \"{agent}\" could not be reached within {}: {}. It did not get the call; check that it is running.",
                Seconds::rounded(self.started.elapsed()),
                error.message
            );
        }
        self.failure = Some(error.code);
        error
    }
}

impl Drop for Journey {
    fn drop(&mut self) {
        self.tally(self.failure);
        let agent = self.agent.as_ref().map_or("", AgentId::as_str);
        let capability = self.capability.as_ref().map_or("", CapabilityName::as_str);
        let now = Instant::now();
        self.router.metrics.count_call(agent, capability, self.failure, now - self.started);
        self.router.busy_poll.note_call(self.started, now);
    }
}
