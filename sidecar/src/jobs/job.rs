//! A job, and every change that can happen to it. Nothing here waits or reads a clock.

use std::{cmp::Reverse, collections::BTreeMap, num::NonZeroU32, sync::Arc};

use bytes::Bytes;
use reach_schemas::{
    BundleId, DeviceId, JobId, JobOutcome, JobRequest, Name, SandboxKind, Scalar, Seconds, TaskId, TaskStatus,
};
use serde::{Deserialize, Serialize};

use crate::{
    access::Trust,
    bus::ServerTime,
    call::{Context, Envelope},
    digest::digest,
    ledger::{Blob, Pulse, Work},
    stored,
};

const DEFAULT_EXPIRY: Seconds = Seconds::new(7 * 86_400);
const DEFAULT_MAX_ATTEMPTS: u32 = 3;

/// Hand-backs cost no attempt, so without a bound they could outgrow the record.
const ATTEMPTS_KEPT: usize = 50;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// Without `files` and `bundle`, which are among the `sources`.
    pub request: Arc<JobRequest>,
    pub envelope: Arc<Envelope>,
    /// Of what was asked for. A repeat of the key must have the same.
    pub fingerprint: TaskId,
    /// It only holds cards. Its command is a `sleep`.
    pub is_allocation: bool,
    /// Unpacked one over the other: the bundle, the inline files, then each fix.
    pub sources: Vec<Source>,
    pub member: Option<Member>,
    pub created: ServerTime,
    /// Rises with each submission, also within a millisecond.
    pub order: u64,
    pub attempts: Vec<Attempt>,
    /// It ends as cancelled once nothing of it runs.
    pub is_cancelling: bool,
    pub owes_callback: bool,
    /// The list of its artifacts.
    pub artifacts: Option<Blob>,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub bundle: BundleId,
    pub archive: Blob,
    pub is_fix: bool,
    /// A fix from an agent that no operator has registered.
    #[serde(default)]
    pub is_agents: bool,
}

/// A job's place in a sweep.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub parent: JobId,
    pub index: usize,
    pub variables: BTreeMap<String, Scalar>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Until these jobs have succeeded.
    Blocked(Vec<JobId>),
    Queued {
        since: ServerTime,
    },
    /// The claim is that of the last attempt.
    Running {
        beats: u32,
    },
    /// The parent of a sweep, until all its jobs have settled.
    Sweeping {
        has_started: bool,
    },
    Settled(End),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub holder: Holder,
    /// When the wait began that it ended.
    #[serde(default)]
    pub queued: Option<ServerTime>,
    pub started: ServerTime,
    /// Its length counts once the attempt has ended, unless its worker was lost.
    pub log: Blob,
    pub end: Option<End>,
    pub diff: Option<Blob>,
}

/// Who runs an attempt, and where.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    pub claim: u64,
    /// How long it may be silent.
    pub lease: Seconds,
    pub worker: Name,
    /// The same across restarts of the worker.
    pub worker_id: u64,
    pub host: Option<String>,
    pub sandbox: SandboxKind,
    pub gpus: Vec<DeviceId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct End {
    pub at: ServerTime,
    pub outcome: JobOutcome,
    pub exit_code: Option<i32>,
    pub cause: String,
    /// It was handed back before its command started, so its wait for a worker goes on.
    #[serde(default)]
    pub is_unstarted: bool,
}

/// Lower goes first.
pub type Rank = (Reverse<i32>, u64, JobId);

impl End {
    pub fn new(outcome: JobOutcome, cause: impl Into<String>, at: ServerTime) -> Self {
        let cause: String = cause.into();
        // It can quote a program's output, and must fit the record many times over.
        Self { at, outcome, exit_code: None, cause: cause.chars().take(400).collect(), is_unstarted: false }
    }

    pub fn cancelled(at: ServerTime) -> Self {
        Self::new(JobOutcome::Cancelled, "it was asked to stop", at)
    }
}

impl Work for Job {
    const NOUN: &str = "job";

    fn id(&self) -> JobId {
        self.id
    }

    fn encode(&self) -> Bytes {
        stored::encode(self)
    }

    fn decode(stored: &[u8]) -> Option<Self> {
        stored::decode(stored)
    }

    fn pulse(&self) -> Option<Pulse> {
        let State::Running { beats } = self.state else { return None };
        Some(Pulse { claim: self.attempts.last()?.holder.claim, beats })
    }
}

impl Job {
    pub fn status(&self) -> TaskStatus {
        match self.state {
            State::Blocked(_) | State::Queued { .. } | State::Sweeping { has_started: false } => TaskStatus::Queued,
            State::Running { .. } | State::Sweeping { has_started: true } => TaskStatus::Running,
            State::Settled(End { outcome: JobOutcome::Succeeded, .. }) => TaskStatus::Succeeded,
            State::Settled(End { outcome: JobOutcome::Cancelled, .. }) => TaskStatus::Cancelled,
            State::Settled(_) => TaskStatus::Failed,
        }
    }

    pub fn end(&self) -> Option<&End> {
        if let State::Settled(end) = &self.state { Some(end) } else { None }
    }

    pub fn is_settled(&self) -> bool {
        self.end().is_some()
    }

    /// Whether anybody still has to do something for it.
    pub fn is_open(&self) -> bool {
        !self.is_settled() || self.owes_callback
    }

    pub fn rank(&self) -> Rank {
        (Reverse(self.request.priority.unwrap_or(0)), self.order, self.id)
    }

    /// Whether it runs code that no operator has chosen. An allocation runs only our own.
    pub fn has_agents_code(&self) -> bool {
        let is_agents =
            self.envelope.sender.trust != Trust::Operator || self.sources.iter().any(|source| source.is_agents);
        is_agents && !self.is_allocation
    }

    pub fn is_sweep(&self) -> bool {
        !self.request.sweep.is_empty()
    }

    pub fn member_ids(&self) -> Vec<JobId> {
        let count = if self.is_sweep() { self.request.combinations() } else { 0 };
        (0..count).map(|index| self.member_id(index)).collect()
    }

    pub fn member_id(&self, index: usize) -> JobId {
        TaskId(digest(&[b"member", &self.id.0.to_be_bytes(), &(index as u64).to_be_bytes()]))
    }

    /// One job of this sweep, as it is when new.
    pub fn member(&self, index: usize) -> Self {
        Self {
            id: self.member_id(index),
            request: Arc::new(JobRequest {
                sweep: BTreeMap::new(),
                callback: None,
                ..JobRequest::clone(&self.request)
            }),
            envelope: Arc::new(Envelope {
                call: self.member_id(index).0 as u64 | 1,
                context: Context { outer_span: Some(self.envelope.call), ..self.envelope.context.clone() },
                ..Envelope::clone(&self.envelope)
            }),
            member: Some(Member { parent: self.id, index, variables: self.request.combination(index) }),
            order: self.order + index as u64,
            owes_callback: false,
            state: match self.is_cancelling {
                true => State::Settled(End::cancelled(self.created)),
                false => State::waiting_for(self.request.after.clone(), self.created),
            },
            ..self.clone()
        }
    }

    pub fn attempt_number(&self) -> u32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    pub fn count_of(&self, outcome: JobOutcome) -> u32 {
        self.attempts.iter().filter(|attempt| attempt.end.as_ref().is_some_and(|end| end.outcome == outcome)).count()
            as u32
    }

    pub fn is_held_by(&self, claim: u64) -> bool {
        self.pulse().is_some_and(|pulse| pulse.claim == claim)
    }

    /// Each transition returns `None` when it does not apply to the state that the job is in.
    pub fn claimed(self, holder: Holder, now: ServerTime) -> Option<Self> {
        (matches!(self.state, State::Queued { .. }) && !self.is_overdue(now)).then(|| self.begun(holder, now))
    }

    fn begun(mut self, holder: Holder, now: ServerTime) -> Self {
        let number = self.attempt_number() + 1;
        let log = Blob::named(holder.claim.wrapping_add(number.into()));
        if self.attempts.len() >= ATTEMPTS_KEPT {
            let is_free =
                |attempt: &Attempt| attempt.end.as_ref().is_some_and(|end| end.outcome == JobOutcome::HandedBack);
            self.attempts.remove(self.attempts.iter().position(is_free).unwrap_or(0));
        }
        let queued = if let State::Queued { since } = self.state { Some(since) } else { None };
        self.attempts.push(Attempt { number, holder, queued, started: now, log, end: None, diff: None });
        self.state = State::Running { beats: self.pulse().map_or(0, |pulse| pulse.beats) };
        self
    }

    /// A holder that was taken for lost gets the job back, as long as no other worker has started it.
    pub fn renewed(mut self, claim: u64) -> Option<Self> {
        let attempt = self.attempts.last_mut().filter(|attempt| attempt.holder.claim == claim)?;
        let beats = match (&self.state, attempt.end.take()) {
            (State::Running { beats }, _) => beats.wrapping_add(1),
            (State::Queued { .. }, Some(End { outcome: JobOutcome::WorkerLost, .. })) => 0,
            _ => return None,
        };
        Some(Self { state: State::Running { beats }, ..self })
    }

    /// Ends the run. `log` is missing when somebody other than its holder says so.
    pub fn ended(mut self, claim: u64, end: End, log: Option<Blob>) -> Option<Self> {
        if !self.is_held_by(claim) {
            return None;
        }
        let attempt = self.attempts.last_mut()?;
        (attempt.log, attempt.end) = (log.unwrap_or(attempt.log), Some(end.clone()));
        let since = attempt.queued.filter(|_| end.is_unstarted).unwrap_or(end.at);
        let most_lost = self.request.max_attempts.map_or(DEFAULT_MAX_ATTEMPTS, NonZeroU32::get);
        let may_run_again = match end.outcome {
            JobOutcome::HandedBack => true,
            JobOutcome::WorkerLost => self.count_of(JobOutcome::WorkerLost) < most_lost,
            _ => false,
        };
        self.state = match may_run_again {
            _ if self.is_cancelling && !matches!(end.outcome, JobOutcome::Succeeded | JobOutcome::Cancelled) => {
                State::Settled(End::cancelled(end.at))
            }
            // Its owner was told of these very cards.
            true if !self.is_allocation => State::Queued { since },
            _ => State::Settled(end),
        };
        Some(self)
    }

    /// Ends attempt `number` and begins the next under the same claim, with a fix laid over the sources.
    pub fn fixed(
        mut self,
        claim: u64,
        number: u32,
        (end, log): (End, Blob),
        (fix, diff): (Source, Blob),
    ) -> Option<Self> {
        if !self.is_held_by(claim) || self.attempt_number() != number {
            return None;
        }
        let (attempt, now) = (self.attempts.last_mut()?, end.at);
        (attempt.end, attempt.log, attempt.diff) = (Some(end), log, Some(diff));
        let holder = attempt.holder.clone();
        self.sources.push(fix);
        Some(self.begun(holder, now))
    }

    pub fn cancelled(self, now: ServerTime) -> Option<Self> {
        match self.state {
            State::Blocked(_) | State::Queued { .. } => Some(self.settled(End::cancelled(now))),
            State::Settled(_) => None,
            _ => (!self.is_cancelling).then_some(Self { is_cancelling: true, ..self }),
        }
    }

    /// Takes note that a job which it waited for has settled, or is gone.
    pub fn heard_of(self, dependency: JobId, status: Option<TaskStatus>, now: ServerTime) -> Option<Self> {
        let State::Blocked(awaited) = &self.state else { return None };
        let rest: Vec<_> = awaited.iter().copied().filter(|id| *id != dependency).collect();
        let fate = match status {
            _ if rest.len() == awaited.len() => return None,
            Some(TaskStatus::Queued | TaskStatus::Running) => return None,
            Some(TaskStatus::Succeeded) => return Some(Self { state: State::waiting_for(rest, now), ..self }),
            Some(TaskStatus::Failed) => "failed",
            Some(TaskStatus::Cancelled) => "was cancelled",
            None => "is gone",
        };
        Some(self.settled(End::new(JobOutcome::DependencyFailed, format!("job {dependency} {fate}"), now)))
    }

    pub fn is_overdue(&self, now: ServerTime) -> bool {
        matches!(self.state, State::Queued { since } if since + self.expiry().0 <= now)
    }

    fn expiry(&self) -> Seconds {
        self.request.expires_in.unwrap_or(DEFAULT_EXPIRY)
    }

    pub fn expired(self, now: ServerTime) -> Option<Self> {
        let cause = format!("no worker started it within {}", self.expiry());
        self.is_overdue(now).then(|| self.settled(End::new(JobOutcome::Expired, cause, now)))
    }

    /// Settles a sweep by the ends of all its jobs. It has the exit code of the first that failed.
    pub fn summed_up(self, ends: &[&End], now: ServerTime) -> Option<Self> {
        let State::Sweeping { .. } = self.state else { return None };
        let others: Vec<_> = ends.iter().filter(|end| end.outcome != JobOutcome::Succeeded).collect();
        let end = match others.is_empty() {
            true => End { exit_code: Some(0), ..End::new(JobOutcome::Succeeded, "", now) },
            false if self.is_cancelling || others.iter().all(|end| end.outcome == JobOutcome::Cancelled) => {
                End::cancelled(now)
            }
            false => End {
                exit_code: others.iter().find_map(|end| end.exit_code.filter(|_| end.outcome == JobOutcome::Failed)),
                ..End::new(
                    JobOutcome::Failed,
                    format!("{} of its {} jobs did not succeed", others.len(), ends.len()),
                    now,
                )
            },
        };
        Some(self.settled(end))
    }

    fn settled(self, end: End) -> Self {
        Self { state: State::Settled(end), ..self }
    }
}

impl State {
    pub fn waiting_for(jobs: Vec<JobId>, now: ServerTime) -> Self {
        if jobs.is_empty() { Self::Queued { since: now } } else { Self::Blocked(jobs) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It is running for the second time, after its first worker was lost.
    fn sample() -> (Job, Holder) {
        let job = Job::decode(include_bytes!("../../../tests/formats/job-1.json")).unwrap();
        let holder = job.attempts[1].holder.clone();
        (job, holder)
    }

    fn end(job: Job, claim: u64, outcome: JobOutcome) -> Option<Job> {
        let now = job.created;
        job.ended(claim, End::new(outcome, "", now), None)
    }

    #[test]
    fn a_version_1_record_opens() {
        let (job, holder) = sample();
        assert_eq!((job.status(), job.count_of(JobOutcome::WorkerLost)), (TaskStatus::Running, 1));
        assert_eq!(job.request.command.as_ref().unwrap().words(), ["python", "train.py"]);
        assert_eq!((holder.worker.as_str(), &holder.gpus[..]), ("lab", &[DeviceId::Index(1)][..]));
    }

    #[test]
    fn a_holder_taken_for_lost_goes_on_only_until_another_has_started() {
        let (job, holder) = sample();
        let requeued = end(job, holder.claim, JobOutcome::WorkerLost).unwrap();
        assert_eq!(requeued.clone().renewed(holder.claim).unwrap().count_of(JobOutcome::WorkerLost), 1);
        let given_away = requeued.claimed(Holder { claim: 1, ..holder.clone() }, sample().0.created).unwrap();
        assert!(given_away.clone().renewed(holder.claim).is_none());
        assert!(end(given_away.clone(), holder.claim, JobOutcome::Succeeded).is_none());
        assert_eq!(end(given_away, 1, JobOutcome::WorkerLost).unwrap().status(), TaskStatus::Failed);
    }

    #[test]
    fn hand_backs_cost_nothing_and_leave_a_bounded_record() {
        let (mut job, holder) = sample();
        for _ in 0..200 {
            job = end(job, holder.claim, JobOutcome::HandedBack)
                .unwrap()
                .claimed(holder.clone(), sample().0.created)
                .unwrap();
        }
        assert_eq!((job.attempt_number(), job.attempts.len()), (202, ATTEMPTS_KEPT));
        assert_eq!(job.count_of(JobOutcome::WorkerLost), 1);
    }
}
