//! A job as its caller sees it.

use std::sync::Arc;

use reach_schemas::{AttemptView, EntryKind, ErrorCode, JobOutcome, JobType, JobView, Result, TaskStatus};

use super::{Attempt, Demand, End, Job, Jobs, Offer, State, fit::why_it_waits};
use crate::{
    call::ANSWERS,
    telemetry::{
        Entry, Standing,
        spans::{self, KeyValue, Span, SpanKind},
    },
};

impl Job {
    /// Without what takes further reads: diffs, and the jobs of a sweep.
    pub fn summary(&self, workers: &[Arc<Offer>]) -> JobView {
        let reason = match &self.state {
            State::Blocked(awaited) => {
                let more = if awaited.len() > 1 { format!(" and {} more", awaited.len() - 1) } else { String::new() };
                awaited.first().map(|first| format!("waiting for job {first}{more} to succeed"))
            }
            State::Queued { .. } => Some(why_it_waits(workers, &Demand::of(self))),
            State::Settled(end) => {
                (end.outcome != JobOutcome::Succeeded).then(|| format!("{}: {}", <&str>::from(end.outcome), end.cause))
            }
            _ if self.is_cancelling => Some("it is being stopped".into()),
            State::Sweeping { has_started: false } => Some("none of its jobs has started".into()),
            State::Running { .. } | State::Sweeping { .. } => None,
        };
        let holder =
            self.attempts.last().map(|attempt| &attempt.holder).filter(|_| self.status() != TaskStatus::Queued);
        JobView {
            kind: JobType::Job,
            job_id: self.id,
            name: self.request.name.clone(),
            status: self.status(),
            reason,
            exit_code: self.end().and_then(|end| end.exit_code),
            worker: holder.map(|holder| holder.worker.clone()),
            gpus: holder.map(|holder| holder.gpus.clone()).unwrap_or_default(),
            command: self.request.command.clone().filter(|_| !self.is_allocation),
            queue: self.request.queue(),
            priority: self.request.priority.unwrap_or(0),
            sender: self.envelope.sender.name().into(),
            request_id: self.envelope.request_id.clone(),
            trace_id: self.envelope.context.trace_id.clone(),
            created_at: self.created.into(),
            settled_at: self.end().map(|end| end.at.into()),
            attempts: self.attempts.iter().map(Attempt::view).collect(),
            parent_id: self.member.as_ref().map(|member| member.parent),
            variables: self.member.as_ref().map(|member| member.variables.clone()).unwrap_or_default(),
            jobs: Vec::new(),
        }
    }

    /// Of the attempts after `known` that have ended, and of the job if it has.
    pub(super) fn record_spans(&self, known: u32) {
        let Some(place) = self.envelope.span_place(0) else { return };
        let failure = |end: &End| (end.outcome != JobOutcome::Succeeded).then(|| end.outcome.into());
        let span = |name, end: &End, since| {
            let mut span = Span {
                took: end.at.since(since),
                failure: failure(end),
                ..self.log_entry().span(name, SpanKind::Consumer)
            };
            span.attributes.push(KeyValue::new("reach.queue", self.request.queue().to_string()));
            span.attributes.extend(end.exit_code.map(|code| KeyValue::new("process.exit.code", i64::from(code))));
            span
        };
        for attempt in self.attempts.iter().filter(|attempt| attempt.number > known) {
            if let Some((place, end)) = self.envelope.span_place(attempt.number).zip(attempt.end.as_ref()) {
                let mut span = span("run job", end, attempt.started);
                span.attributes.push(KeyValue::new("reach.worker", attempt.holder.worker.to_string()));
                spans::record(place, span);
            }
        }
        self.end().inspect(|end| spans::record(place, span("job", end, self.created)));
    }

    pub(super) fn log_entry(&self) -> Entry {
        let standing = match (self.status(), self.end().map(|end| end.outcome)) {
            (TaskStatus::Queued, _) => Standing::Queued,
            (TaskStatus::Running, _) => Standing::Running,
            (TaskStatus::Succeeded, _) => Standing::Settled(None),
            (TaskStatus::Cancelled, _) => Standing::Settled(Some(ErrorCode::Cancelled)),
            (_, Some(JobOutcome::Timeout | JobOutcome::Expired)) => {
                Standing::Settled(Some(ErrorCode::DeadlineExceeded))
            }
            (TaskStatus::Failed, _) => Standing::Settled(Some(ErrorCode::JobFailed)),
        };
        Entry {
            kind: EntryKind::Job,
            took_micros: self.end().map_or(0, |end| end.at.since(self.created).as_micros() as u64),
            task: Some(self.id),
            ..self.envelope.log_entry(standing, self.created)
        }
    }
}

impl Attempt {
    fn view(&self) -> AttemptView {
        AttemptView {
            attempt: self.number,
            worker: self.holder.worker.clone(),
            sandbox: self.holder.sandbox,
            host: self.holder.host.clone(),
            gpus: self.holder.gpus.clone(),
            started_at: self.started.into(),
            ended_at: self.end.as_ref().map(|end| end.at.into()),
            outcome: self.end.as_ref().map(|end| end.outcome),
            exit_code: self.end.as_ref().and_then(|end| end.exit_code),
            diff: None,
        }
    }
}

impl Jobs {
    pub async fn why_it_would_wait(&self, job: &Job) -> Result<String> {
        Ok(why_it_waits(&self.workers().await?, &Demand::of(job)))
    }

    pub async fn summaries(&self, jobs: &[Job]) -> Result<Vec<JobView>> {
        let workers = self.known_workers().await?;
        Ok(jobs.iter().map(|job| job.summary(&workers)).collect())
    }

    pub async fn view(&self, job: &Job) -> Result<JobView> {
        let workers = self.known_workers().await?;
        let mut view = job.summary(&workers);
        for (shown, attempt) in view.attempts.iter_mut().zip(&job.attempts) {
            if let Some(diff) = &attempt.diff {
                shown.diff = Some(String::from_utf8_lossy(&self.files.read(job.id, diff, &ANSWERS).await?).into());
            }
        }
        view.jobs = self.members(job).await?.iter().flatten().map(|member| member.summary(&workers)).collect();
        if let (TaskStatus::Queued, Some(first)) = (view.status, view.jobs.first()) {
            // The steward may not have taken note yet.
            let has_started = view.jobs.iter().any(|member| member.status != TaskStatus::Queued);
            (view.status, view.reason) =
                if has_started { (TaskStatus::Running, None) } else { (TaskStatus::Queued, first.reason.clone()) };
        }
        Ok(view)
    }
}
