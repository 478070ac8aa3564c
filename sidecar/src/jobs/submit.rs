//! From a checked request to stored jobs.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use reach_schemas::{ErrorCode, JobId, JobRequest, Result, TaskId};
use tokio::time::timeout;

use super::{
    AT_ONCE, Demand, Job, Jobs, Record, State, archive,
    fit::{Misfit, least_misfit},
    not_found,
};
use crate::{
    access::Principal, bus::BusError, call::Envelope, digest::digest, ledger::Purpose, stored::to_json, trees,
    work::sized_work,
};

/// Without `files`. The record is written at each renewal, and must have room for its attempts in the smallest message.
const LARGEST_REQUEST: usize = 24 * 1024;

/// The calls of one tree are counted in turn, so their waits for a slow broker would add up.
const COUNTING_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Submission {
    pub request: JobRequest,
    pub envelope: Envelope,
    pub caller: Principal,
    pub is_allocation: bool,
}

fn invalid(cause: impl std::fmt::Display) -> reach_schemas::Error {
    ErrorCode::BadRequest.because(format!("The job is not valid: {cause}."))
}

impl Jobs {
    /// Returns the stored job, and whether an earlier submission with its key made it.
    pub async fn submit(
        &self,
        Submission { mut request, envelope, caller, is_allocation }: Submission,
    ) -> Result<(Record, bool)> {
        request.check().map_err(invalid)?;
        request.outputs.as_deref().map(super::artifacts::patterns).transpose().map_err(invalid)?;
        let (files, is_keyed) = (std::mem::take(&mut request.files), request.request_id.take().is_some());
        let size = files.values().map(String::len).sum();
        let inline = sized_work(size, move || (!files.is_empty()).then(|| archive::of_texts(&files)).transpose());
        let inline = inline.await.map_err(invalid)?;
        let bundle = match request.bundle.take() {
            Some(id) => Some(self.bundle_for(&caller, id).await?),
            None => None,
        };
        let asked = to_json(&request);
        if asked.len() > LARGEST_REQUEST {
            let message = format!(
                "Apart from `files`, a job can be {LARGEST_REQUEST} bytes at most. Put long texts into `files`."
            );
            return Err(ErrorCode::TooLarge.because(message));
        }
        // By the bundle's content, so that a repeat may upload it again.
        let content = bundle.as_ref().map_or(0, |bundle| bundle.content.0).to_be_bytes();
        let fingerprint = TaskId(digest(&[&asked, &content, inline.as_deref().unwrap_or_default()]));
        let key = self.tasks.id_for(&envelope.sender, &envelope.request_id).await?;
        let id = TaskId(digest(&[b"job", &key.0.to_be_bytes()]));
        // What was accepted before stays accepted.
        if is_keyed && let Some(earlier) = self.records.load(id).await? {
            return self.repeat(earlier, fingerprint);
        }

        // This also reads the server's clock, if that is due. An allocation stores no files.
        let room = if is_allocation { &self.records.room } else { &self.files.room };
        room.check_room(0, Purpose::NewWork).await?;
        let now = self.bus.now();
        let state = match request.sweep.is_empty() {
            true => State::waiting_for(request.after.clone(), now),
            false => State::Sweeping { has_started: false },
        };
        let mut job = Job {
            id,
            order: self.next_order(request.combinations()),
            owes_callback: request.callback == Some(true),
            request: Arc::new(request),
            envelope: Arc::new(envelope),
            fingerprint,
            is_allocation,
            sources: Vec::from_iter(bundle.map(|bundle| bundle.source)),
            member: None,
            created: now,
            attempts: Vec::new(),
            is_cancelling: false,
            artifacts: None,
            state,
        };
        self.admit(&job, &caller, asked.len()).await?;
        if let Some(archive) = inline {
            job.sources.push(self.store_archive(&archive, Purpose::NewWork).await?);
        }
        // Before the record too, in case this process dies right after writing it.
        self.wake_steward().await;
        let written = self.records.write(job, 0).await;
        // A slow write may have outlasted the steward's wait for it.
        if self.bus.now().since(now) > Duration::from_secs(1) {
            self.wake_steward().await;
        }
        let Some(record) = written.map_err(BusError::after_write)? else {
            return self.repeat(self.load(id).await?.ok_or_else(not_found)?, fingerprint);
        };
        self.log.record(&record.log_entry());
        // The sweep is promised already: the steward adds what is missing.
        let _ = self.create_members(&record, 0..record.member_ids().len()).await;
        Ok((record, false))
    }

    fn repeat(&self, earlier: Record, fingerprint: JobId) -> Result<(Record, bool)> {
        if earlier.fingerprint != fingerprint {
            let message = "This request_id was already used for another job. Use a new request_id for a new job.";
            return Err(ErrorCode::RequestIdConflict.because(message));
        }
        self.metrics.count_deduplicated();
        Ok((earlier, true))
    }

    /// Takes `count` places in line.
    fn next_order(&self, count: usize) -> u64 {
        self.last_order.fetch_max(self.bus.now().0 * 1000, Relaxed);
        self.last_order.fetch_add(count as u64, Relaxed)
    }

    async fn admit(&self, job: &Job, caller: &Principal, size: usize) -> Result<()> {
        let demand = Demand::of(job);
        if demand.submitter.is_some() && least_misfit(&self.workers().await?, &demand) == Some(Misfit::Submitter) {
            let (queue, sender) = (&demand.queue, job.envelope.sender.name());
            let message = format!(
                "No worker of the queue \"{queue}\" takes jobs from \"{sender}\". Start one with --allow {sender}."
            );
            return Err(ErrorCode::CallerNotAllowed.because(message));
        }
        for id in &job.request.after {
            self.load_for(caller, *id).await.map_err(|error| match error.code {
                ErrorCode::NotFound => invalid(format_args!("`after` names {id}, which is no job of this caller")),
                _ => error,
            })?;
        }
        let context = &job.envelope.context;
        if self.trees.is_cancelled(context) {
            return Err(trees::cancelled());
        }
        if context.is_nested() {
            timeout(COUNTING_TIMEOUT, self.trees.spend(context)).await.map_err(|_| BusError::NoAnswer)??;
        }
        Ok(self.records.room.check_room((size + 1024) * job.request.combinations(), Purpose::NewWork).await?)
    }

    /// One that exists is left as it is.
    pub(super) async fn create_members(
        &self,
        parent: &Job,
        indices: impl Iterator<Item = usize>,
    ) -> Result<(), BusError> {
        let writes = stream::iter(indices).map(|index| self.records.write(parent.member(index), 0));
        writes.buffered(AT_ONCE).try_for_each(|_| std::future::ready(Ok(()))).await
    }
}
