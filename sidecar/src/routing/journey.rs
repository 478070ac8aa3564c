//! One call's way through the router, and all the bookkeeping that goes with it.

use std::{sync::Arc, time::Duration};

use reach_schemas::{AgentId, CapabilityName, Delivered, Error, ErrorCode, Seconds, Setback};
use tokio::time::Instant;

use super::{Candidate, Routed, Router, SHORTEST_ATTEMPT};
use crate::{
    bus::ServerTime,
    call::{Call, DEFAULT_TIMEOUT},
    ranking::{Figures, Seat},
    tasks::{SETBACKS_KEPT, Terms},
    telemetry::{
        Entry, Standing,
        spans::{self, SpanKind},
    },
};

/// Dropping it counts and logs the call, however it ended.
pub struct Journey {
    router: Arc<Router>,
    started: Instant,
    /// The caller's, else that of the agent last addressed; never more than its parent has left.
    pub timeout: Duration,
    parents_time: Duration,
    entry: Entry,
    span: Option<spans::Place>,
    /// Whether the entry names a registered agent and capability, and if not, a registered agent that refused it.
    is_addressed: bool,
    /// Metrics are open to all, so they must not name a capability that its agent hides.
    is_hidden: bool,
    refused_by: Option<AgentId>,
    attempts: u32,
    /// Where the attempt that is under way went, and what it was expected to cost.
    attempt: Option<(Seat, Option<f32>)>,
    /// The figures that came with its answer.
    pub news: Option<Figures>,
    pub last_setback: Option<Error>,
    /// An attempt of this recorded call ended without word of what became of it.
    pub may_have_run: bool,
    /// It has been taken from its tree's budget.
    pub is_counted: bool,
    pub wait: Option<super::waits::Wait>,
}

impl Journey {
    pub fn new(router: &Arc<Router>, call: &Call, terms: Option<&Terms>) -> Self {
        let now = router.bus.now();
        let time_left = |deadline: ServerTime| deadline.since(now.before(call.received.elapsed()));
        let parents_time = call.envelope.context.deadline.map_or(Duration::MAX, time_left);
        let entry = call.envelope.log_entry(Standing::Ended(Some(ErrorCode::Cancelled)), now);
        Self {
            router: router.clone(),
            started: call.received,
            timeout: call.timeout.unwrap_or(DEFAULT_TIMEOUT).min(parents_time),
            parents_time,
            // The log says whom it was meant for, even if there is no such agent.
            entry: Entry {
                agent: call.target.clone(),
                capability: call.capability.clone(),
                task: terms.map(|terms| terms.id),
                ..entry
            },
            span: call.envelope.span_place(0),
            is_addressed: false,
            is_hidden: false,
            refused_by: None,
            attempts: 0,
            wait: None,
            attempt: None,
            news: None,
            last_setback: None,
            may_have_run: false,
            is_counted: false,
        }
    }

    pub fn deadline(&self) -> Instant {
        self.started + self.timeout
    }

    pub fn has_time_for(&self, candidate: &Candidate) -> bool {
        self.attempts == 0 || self.started.elapsed() + SHORTEST_ATTEMPT < candidate.timeout.min(self.parents_time)
    }

    pub fn address(&mut self, candidate: &Candidate) {
        (self.entry.agent, self.entry.capability) =
            (Some(candidate.instance.agent().clone()), candidate.capability.clone());
        (self.timeout, self.is_addressed) = (candidate.timeout.min(self.parents_time), true);
        let scope = &candidate.instance.manifest().allow_scope;
        self.is_hidden = candidate.capability.as_ref().is_some_and(|name| !scope.exposes(name));
    }

    fn capability_label(&self) -> &str {
        let shown = self.entry.capability.as_ref().filter(|_| self.is_addressed && !self.is_hidden);
        shown.map_or("", CapabilityName::as_str)
    }

    pub fn begin_attempt(&mut self, candidate: &Candidate) {
        if let (Some(setback), Some(agent)) = (&self.last_setback, &self.entry.agent) {
            self.router.metrics.count_retry(agent.as_str(), self.capability_label(), setback.code);
            self.entry.setbacks.drain(..self.entry.setbacks.len().saturating_sub(SETBACKS_KEPT - 1));
            self.entry.setbacks.push(Setback { attempt: self.attempts, agent: agent.clone(), code: setback.code });
        }
        self.address(candidate);
        let seat = candidate.seat();
        let expected = self.router.ranking.note_sent(&seat);
        (self.attempts, self.attempt) = (self.attempts + 1, Some((seat, expected)));
    }

    /// For an instance that was only asked whether it had a free slot.
    pub fn withdraw_attempt(&mut self) {
        self.close_attempt(false);
        (self.attempts, self.last_setback) = (self.attempts - 1, None);
    }

    pub fn end_attempt(&mut self, error: &Error) {
        self.close_attempt(
            error.code == ErrorCode::ConnectionLost
                || (error.code, error.delivered) == (ErrorCode::AgentUnreachable, Delivered::Unknown),
        );
        self.last_setback = Some(error.clone());
    }

    fn close_attempt(&mut self, was_lost: bool) {
        if let Some((seat, expected)) = self.attempt.take() {
            self.router.ranking.note_ended(&seat, expected, self.news.take(), was_lost);
        }
    }

    pub fn answered_by(&mut self, routed: &Routed) {
        (self.entry.agent, self.entry.agent_status) = (Some(routed.agent.clone()), Some(routed.answer.head.status));
    }

    pub fn end(mut self, failure: Option<ErrorCode>) {
        self.entry.standing = Standing::Ended(failure);
    }

    /// A new task is logged again when it settles.
    pub fn end_submission(mut self, is_repeat: bool) {
        self.entry.standing = if is_repeat { Standing::Ended(None) } else { Standing::Queued };
    }

    /// Completes the error that the call ends in.
    pub fn fail(mut self, mut error: Error) -> Error {
        error.facts.agent = error.facts.agent.take().or(self.entry.agent.clone().filter(|_| self.is_addressed));
        error.facts.attempts = error.facts.attempts.or(Some(self.attempts).filter(|attempts| *attempts > 0));
        // Inner layers say only why an agent was unreachable.
        if let (ErrorCode::AgentUnreachable, Delivered::No, Some(agent)) =
            (error.code, error.delivered, &error.facts.agent)
        {
            error.message = format!(
                "Agent \"{agent}\" could not be reached within {}: {}. It did not get the call; check that it is running.",
                Seconds::rounded(self.started.elapsed()),
                error.message
            );
        }
        self.refused_by = error.facts.agent.clone();
        self.entry.agent = error.facts.agent.clone().or(self.entry.agent.take());
        (self.entry.standing, self.entry.task) = (Standing::Ended(Some(error.code)), error.facts.task_id);
        error
    }
}

impl Drop for Journey {
    fn drop(&mut self) {
        self.close_attempt(false);
        let (Router { metrics, log, busy_poll, .. }, now) = (&*self.router, Instant::now());
        // Only names that the registry has seen become labels.
        let agent = if self.is_addressed { &self.entry.agent } else { &self.refused_by };
        let (agent, capability) = (agent.as_ref().map_or("", AgentId::as_str), self.capability_label());
        metrics.count_call(agent, capability, self.entry.standing.failure(), now - self.started);
        self.entry.took_micros = (now - self.started).as_micros() as u64;
        log.record(&self.entry);
        if let Some(place) = self.span {
            let (verb, kind) = if self.entry.standing == Standing::Queued {
                ("submit", SpanKind::Producer)
            } else {
                ("call", SpanKind::Client)
            };
            spans::record(place, self.entry.span(verb, kind));
        }
        busy_poll.note_call(self.started, now, self.entry.task.is_some());
    }
}
