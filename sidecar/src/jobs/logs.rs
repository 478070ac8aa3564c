//! Reading a job's output: its attempts one after the other, and for a sweep its jobs.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use futures_util::stream;
use reach_schemas::{JobId, JobOutcome, LogsQuery, Result};

use super::{Attempt, Job, Jobs, Watch, not_found};
use crate::{bus::Retries, call::Body, ledger::Reader};

struct Log {
    jobs: Arc<Jobs>,
    query: LogsQuery,
    /// The jobs still to come, each with its heading.
    parts: VecDeque<(JobId, Option<String>)>,
    part: Option<Part>,
}

/// One job's share.
struct Part {
    job: Job,
    watch: Watch,
    /// Attempts up to this one have been read.
    done: u32,
    reader: Option<Reader>,
    /// Of the attempt that is being read, once known.
    length: Option<u64>,
}

impl Jobs {
    pub fn logs(self: &Arc<Self>, job: &Job, query: LogsQuery) -> Body {
        let heading = |index| {
            let values: Vec<_> =
                job.request.combination(index).into_iter().map(|(name, value)| format!("{name}={}", value.0)).collect();
            // As `tail` does it: the log before may not end in a newline.
            Some(format!("{}==> {index}: {} <==\n", if index > 0 { "\n" } else { "" }, values.join(" ")))
        };
        let parts = match job.is_sweep() {
            true => job.member_ids().into_iter().enumerate().map(|(index, id)| (id, heading(index))).collect(),
            false => [(job.id, None)].into(),
        };
        let log = Log { jobs: self.clone(), query, parts, part: None };
        let chunks = stream::try_unfold(log, |mut log| async move {
            let mut retries = Retries::to("read a job's log");
            loop {
                match log.next().await {
                    Err(error) if log.query.follow => retries.after_read(&log.jobs.bus, error).await?,
                    next => return Ok(next?.map(|chunk| (chunk, log))),
                }
            }
        });
        Body::streamed(None, chunks)
    }
}

impl Log {
    /// After an error it can be asked again.
    async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            let mut chunk = match &mut self.part {
                Some(part) => part.next(&self.jobs, &mut self.query).await?,
                None => {
                    let Some((id, heading)) = self.parts.front().cloned() else { return Ok(None) };
                    let (watch, job) =
                        (self.jobs.watch(id).await?, self.jobs.load(id).await?.ok_or_else(not_found)?.value);
                    let from = self.query.attempt.or(self.query.tail.map(|_| job.attempt_number()));
                    self.part = Some(Part {
                        done: from.unwrap_or(0).saturating_sub(1),
                        job,
                        watch,
                        reader: None,
                        length: None,
                    });
                    self.parts.pop_front();
                    Some(heading.unwrap_or_default().into())
                }
            };
            let Some(chunk) = &mut chunk else {
                self.part = None;
                continue;
            };
            let unwanted = self.query.offset.get_or_insert(0);
            *unwanted -= chunk.split_to(chunk.len().min(*unwanted as usize)).len() as u64;
            if !chunk.is_empty() {
                return Ok(Some(chunk.clone()));
            }
        }
    }
}

impl Part {
    async fn next(&mut self, jobs: &Jobs, query: &mut LogsQuery) -> Result<Option<Bytes>> {
        while query.attempt.is_none_or(|only| self.done < only) {
            let Some(attempt) = self.job.attempts.iter().find(|attempt| attempt.number > self.done) else {
                if self.job.is_settled() || !query.follow {
                    break;
                }
                self.job = self.watch.next().await?.value;
                continue;
            };
            // The last attempt of an unsettled job may go on, even if its worker was taken for lost.
            let is_live = query.follow && !self.job.is_settled() && attempt.number == self.job.attempt_number();
            if self.length.is_none() && !is_live {
                self.length = Some(stored_length(jobs, self.job.id, attempt).await?);
            }
            let reader = match &mut self.reader {
                Some(reader) => reader,
                None => {
                    let mut start = 0;
                    if query.tail.is_some() || query.offset > Some(0) {
                        let length = stored_length(jobs, self.job.id, attempt).await?;
                        let skipped = query.offset.unwrap_or(0).min(length);
                        query.offset = query.offset.map(|offset| offset - skipped);
                        start = query.tail.map_or(skipped, |tail| length.saturating_sub(tail));
                    }
                    self.reader.insert(jobs.files.reader(self.job.id, &attempt.log, start))
                }
            };
            if let Some(length) = self.length {
                match reader.next_within(length).await? {
                    Some(chunk) => return Ok(Some(chunk)),
                    None => (self.done, self.reader, self.length) = (attempt.number, None, None),
                }
                continue;
            }
            tokio::select! {
                chunk = reader.next() => return chunk.map(Some),
                changed = self.watch.next() => self.job = changed?.value,
            }
        }
        Ok(None)
    }
}

async fn stored_length(jobs: &Jobs, job: JobId, attempt: &Attempt) -> Result<u64> {
    match &attempt.end {
        Some(end) if end.outcome != JobOutcome::WorkerLost => Ok(attempt.log.length),
        _ => Ok(jobs.files.measure(job, &attempt.log).await?.length),
    }
}
