//! A task, and every change that can happen to it. Nothing here waits or reads a clock.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use reach_schemas::{AgentId, CallerPattern, CapabilityName, Delivered, Error, ErrorCode, Setback, TaskId, TaskStatus};
use serde::{Deserialize, Serialize};

use crate::{
    access::Sender,
    bus::ServerTime,
    call::{AnswerHead, Envelope},
    ledger::{Blob, Pulse, Work},
    retry,
    stored::{self, to_json},
};

/// No task waits beyond this, counted from its submission or its last retry by hand.
pub const LONGEST_LIFE: Duration = Duration::from_secs(7 * 86_400);

const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(60);
pub const SETBACKS_KEPT: usize = 10;

/// What makes a call a recorded one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub id: TaskId,
    /// Of target, capability and payload. A repeat of the key must have the same.
    pub fingerprint: u128,
    pub providers: Providers,
    pub callback: bool,
    pub run_timeout: Option<Duration>,
    pub expires_in: Duration,
    pub max_attempts: u32,
}

/// Where a task may move to when its agent is gone or refuses it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Providers {
    /// It was sent to a target.
    None,
    Any,
    Only(Vec<CallerPattern>),
}

impl Terms {
    pub fn may_move(&self) -> bool {
        !matches!(self.providers, Providers::None)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    pub terms: Arc<Terms>,
    pub envelope: Arc<Envelope>,
    /// For the task that delivers another's result: whose that was.
    pub result_for: Option<Sender>,
    pub agent: AgentId,
    pub capability: Option<CapabilityName>,
    pub created: ServerTime,
    pub gives_up: ServerTime,
    /// Rises when it needs a new pointer: after a move to another agent, or a retry by hand.
    pub generation: u32,
    /// The oldest pointer of this generation that a claim has seen. Newer ones are duplicates.
    pub pointer: Option<u64>,
    pub attempts: u32,
    pub attempts_left: u32,
    pub setbacks: Vec<Setback>,
    /// Missing once it has succeeded, and in the first second of a sync call, whose caller still has it.
    pub payload: Option<Content>,
    /// What the latest attempt has streamed, unless that became the result. Its length is not kept up to date.
    pub output: Option<Box<(AnswerHead, Blob)>>,
    pub rating: Option<u8>,
    pub state: State,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum State {
    Queued {
        not_before: ServerTime,
        expires: ServerTime,
    },
    /// `beats` rises while the holder of `claim` lives.
    Running {
        claim: u64,
        beats: u32,
    },
    Settled {
        at: ServerTime,
        outcome: Outcome,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    /// The agent's own errors included.
    Answered(AnswerHead, Content),
    /// The error as JSON.
    Failed(Bytes),
    Cancelled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    Inline(Bytes),
    Blob(Blob),
}

/// How a run ended.
#[derive(Clone)]
pub enum Ending {
    Final(Outcome),
    /// It may run again, after the delay if one is given. `last_word` settles it if it has no attempts left.
    CutShort {
        cause: ErrorCode,
        delay: Option<Duration>,
        last_word: Outcome,
    },
    /// Its sidecar is stopping. This costs no attempt.
    HandedBack,
}

impl Outcome {
    pub fn failed(error: &Error) -> Self {
        Self::Failed(to_json(error).into())
    }
}

impl Ending {
    pub fn cut_short(error: &Error) -> Self {
        Self::CutShort { cause: error.code, delay: None, last_word: Outcome::failed(error) }
    }
}

impl Work for Task {
    const NOUN: &str = "task";

    fn id(&self) -> TaskId {
        self.terms.id
    }

    fn encode(&self) -> Bytes {
        stored::pack(self)
    }

    fn decode(stored: &[u8]) -> Option<Self> {
        stored::unpack(stored)
    }

    fn pulse(&self) -> Option<Pulse> {
        let State::Running { claim, beats } = self.state else { return None };
        Some(Pulse { claim, beats })
    }
}

impl Task {
    pub fn new(
        terms: Terms,
        envelope: Envelope,
        agent: AgentId,
        capability: Option<CapabilityName>,
        now: ServerTime,
    ) -> Self {
        Self {
            state: State::Queued { not_before: now, expires: now + terms.expires_in },
            attempts_left: terms.max_attempts,
            terms: Arc::new(terms),
            envelope: Arc::new(envelope),
            result_for: None,
            agent,
            capability,
            created: now,
            gives_up: now + LONGEST_LIFE,
            generation: 0,
            pointer: None,
            attempts: 0,
            setbacks: Vec::new(),
            payload: None,
            output: None,
            rating: None,
        }
    }

    pub fn id(&self) -> TaskId {
        self.terms.id
    }

    pub fn owner(&self) -> &Sender {
        self.result_for.as_ref().unwrap_or(&self.envelope.sender)
    }

    pub fn status(&self) -> TaskStatus {
        match &self.state {
            State::Queued { .. } => TaskStatus::Queued,
            State::Running { .. } => TaskStatus::Running,
            State::Settled { outcome: Outcome::Answered(head, _), .. } if head.failure().is_none() => {
                TaskStatus::Succeeded
            }
            State::Settled { outcome: Outcome::Cancelled, .. } => TaskStatus::Cancelled,
            State::Settled { .. } => TaskStatus::Failed,
        }
    }

    pub fn is_settled(&self) -> bool {
        matches!(self.state, State::Settled { .. })
    }

    /// It failed without ever reaching an agent. That is no result, so a repeat of its key starts it again.
    pub fn was_only_refused(&self) -> bool {
        self.attempts == 0 && self.status() == TaskStatus::Failed
    }

    pub fn is_held_by(&self, holder: u64) -> bool {
        matches!(self.state, State::Running { claim, .. } if claim == holder)
    }

    /// A claim alone does not show it: its write may have been answered too late for its holder to know.
    pub fn has_reached_agent(&self) -> bool {
        matches!(self.state, State::Running { beats, .. } if beats > 0 || self.output.is_some())
    }

    pub fn delivered(&self) -> Delivered {
        if self.attempts == 0 { Delivered::No } else { Delivered::Unknown }
    }

    pub fn uses_blob(&self, name: u64) -> bool {
        let result = match &self.state {
            State::Settled { outcome: Outcome::Answered(_, body), .. } => Some(body),
            _ => None,
        };
        self.output.as_deref().is_some_and(|(_, blob)| blob.name == name)
            || [self.payload.as_ref(), result]
                .iter()
                .any(|content| matches!(content, Some(Content::Blob(blob)) if blob.name == name))
    }

    /// Each transition returns `None` when it does not apply to the state that the task is in.
    pub fn claimed(mut self, claim: u64, pointer: Option<u64>) -> Option<Self> {
        let State::Queued { .. } = self.state else { return None };
        self.state = State::Running { claim, beats: 0 };
        (self.attempts, self.output) = (self.attempts + 1, None);
        self.pointer = self.pointer.into_iter().chain(pointer).min();
        Some(self)
    }

    pub fn renewed(mut self, holder: u64) -> Option<Self> {
        let State::Running { claim, beats } = &mut self.state else { return None };
        *beats = beats.wrapping_add(1);
        (*claim == holder).then_some(self)
    }

    pub fn ended(mut self, holder: u64, ending: Ending, now: ServerTime) -> Option<Self> {
        if !self.is_held_by(holder) {
            return None;
        }
        let (cause, delay, last_word) = match ending {
            Ending::Final(outcome) => return self.settled(outcome, now),
            Ending::HandedBack => return Some(self.queued(now, now)),
            Ending::CutShort { cause, delay, last_word } => (cause, delay, last_word),
        };
        self.setbacks.drain(..self.setbacks.len().saturating_sub(SETBACKS_KEPT - 1));
        self.setbacks.push(Setback { attempt: self.attempts, agent: self.agent.clone(), code: cause });
        self.attempts_left = self.attempts_left.saturating_sub(1);
        // From about a third of a second, doubling.
        let backoff = retry::delay(4 + self.terms.max_attempts - self.attempts_left, LONGEST_RETRY_DELAY);
        let next_run = now + delay.filter(|delay| !delay.is_zero()).unwrap_or(backoff);
        if self.attempts_left == 0 || next_run >= self.gives_up {
            self.settled(last_word, now)
        } else {
            Some(self.queued(now, next_run))
        }
    }

    pub fn settled(mut self, outcome: Outcome, now: ServerTime) -> Option<Self> {
        if self.is_settled() {
            return None;
        }
        self.state = State::Settled { at: now, outcome };
        if self.status() == TaskStatus::Succeeded {
            (self.payload, self.output) = (None, None);
        }
        Some(self)
    }

    /// Fails it, unless it has started meanwhile.
    pub fn refused(self, error: Error, now: ServerTime) -> Option<Self> {
        let State::Queued { .. } = self.state else { return None };
        let error = error.delivered(self.delivered());
        self.settled(Outcome::failed(&error), now)
    }

    pub fn is_overdue(&self, now: ServerTime) -> bool {
        matches!(self.state, State::Queued { expires, .. } if expires <= now)
    }

    pub fn expired(self, now: ServerTime) -> Option<Self> {
        let message =
            format!("The task expired while it waited for agent \"{}\". Retry it, or raise expires_in.", self.agent);
        self.is_overdue(now).then_some(self)?.refused(ErrorCode::DeadlineExceeded.because(message), now)
    }

    pub fn moved(mut self, from: &AgentId, to: &AgentId) -> Option<Self> {
        let State::Queued { .. } = self.state else { return None };
        (self.agent == *from).then(|| {
            (self.agent, self.generation, self.pointer) = (to.clone(), self.generation + 1, None);
            self
        })
    }

    pub fn reopened(mut self, now: ServerTime) -> Option<Self> {
        if !matches!(self.status(), TaskStatus::Failed | TaskStatus::Cancelled) || self.payload.is_none() {
            return None;
        }
        (self.generation, self.pointer) = (self.generation + 1, None);
        Arc::make_mut(&mut self.envelope).context.deadline = None;
        (self.attempts_left, self.gives_up) = (self.terms.max_attempts, now + LONGEST_LIFE);
        Some(self.queued(now, now))
    }

    fn queued(mut self, now: ServerTime, not_before: ServerTime) -> Self {
        self.state = State::Queued { not_before, expires: self.gives_up.min(now + self.terms.expires_in) };
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An async task that is running for the second time, after its agent crashed.
    fn sample() -> Task {
        crate::stored::unpack(include_bytes!("../../../tests/formats/task-1.bin")).unwrap()
    }

    fn holder(task: &Task) -> u64 {
        let State::Running { claim, .. } = task.state else { panic!("it is not running") };
        claim
    }

    #[test]
    fn a_version_1_record_opens() {
        let task = sample();
        assert_eq!(
            (task.owner().name(), task.agent.as_str(), task.envelope.request_id.as_str()),
            ("ann", "adder", "key-1")
        );
        assert_eq!(
            (task.status(), task.attempts, task.setbacks[0].code),
            (TaskStatus::Running, 2, ErrorCode::ConnectionLost)
        );
        assert!(matches!(&task.payload, Some(Content::Inline(payload)) if payload == "[1,2]"));
    }

    #[test]
    fn only_the_holder_ends_a_run_and_nothing_changes_a_result() {
        let (task, now) = (sample(), sample().created);
        let answer = Ending::Final(Outcome::Answered(
            AnswerHead { status: 200, content_type: None, retry_after: None },
            Content::Inline("3".into()),
        ));
        assert!(task.clone().ended(holder(&task) + 1, answer.clone(), now).is_none());
        let done = task.clone().ended(holder(&task), answer, now).unwrap();
        assert!(done.clone().settled(Outcome::Cancelled, now).is_none() && done.clone().reopened(now).is_none());
        assert!(done.claimed(1, None).is_none());
    }

    #[test]
    fn retries_back_off_until_the_attempts_are_spent_and_a_hand_back_is_free() {
        let (mut task, now, mut delays) = (sample(), sample().created, Vec::new());
        task = task.clone().ended(holder(&task), Ending::HandedBack, now).unwrap();
        while let State::Queued { not_before, .. } = task.state {
            delays.push(not_before.since(now));
            task = task
                .claimed(7, None)
                .unwrap()
                .ended(7, Ending::cut_short(&ErrorCode::ConnectionLost.because("")), now)
                .unwrap();
        }
        assert_eq!((task.status(), delays.len(), delays[0]), (TaskStatus::Failed, 4, Duration::ZERO));
        assert!(delays[3] > delays[1]);
    }
}
