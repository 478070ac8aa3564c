//! The routes of jobs, bundles, workers and GPUs.

use std::{num::NonZeroU32, time::Duration};

use http::header;
use reach_schemas::{
    Allocation, AllocationRequest, CallRequest, Command, DeviceId, ErrorCode, GpuView, Gpus, JobId, JobPage,
    JobRequest, JobsQuery, LARGEST_FILE, Result, Scalar, Seconds, TaskQuery, TaskStatus, Workers, strict,
};
use tokio::time::Instant;

use super::{
    Api,
    order::key_of,
    request::{Request, too_large},
    response::{self, Response, marked_if, set_header},
    tasks::page_size,
};
use crate::{
    access::Principal,
    call::Body,
    jobs::{Job, Record, Selection, Submission},
    work::{detached, sized_work},
};

const LARGEST_JOB: usize = 8 << 20;

/// How long a cancel waits for the job's processes to be gone.
const CANCEL_PATIENCE: Duration = Duration::from_secs(20);

const DEFAULT_TTL: Seconds = Seconds::new(3600);
const DEFAULT_ALLOCATION_WAIT: Seconds = Seconds::new(10);

pub enum JobResource {
    Bundles,
    Jobs,
    Job(JobId),
    Cancel(JobId),
    Logs(JobId),
    Artifacts(JobId),
    Artifact(JobId, String),
    Workers,
    Gpus,
    Allocate,
}

/// A job's bytes must never be taken for a page of this origin.
fn download(body: Body) -> Response {
    let mut response = Response::new(body);
    set_header(&mut response, header::CONTENT_TYPE, "application/octet-stream");
    set_header(&mut response, header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    response
}

impl Api {
    pub(super) async fn serve_jobs(
        &self,
        resource: JobResource,
        request: &mut Request,
        caller: &Principal,
    ) -> Result<Response> {
        if *caller == Principal::Unverified {
            let message =
                "Jobs run code, so they need a token. Send `Authorization: Bearer …`; `reach token ID` prints one.";
            return Err(ErrorCode::TokenRequired.because(message));
        }
        let jobs = &self.jobs;
        Ok(match resource {
            JobResource::Bundles => {
                let chunks = request.chunks(LARGEST_FILE, || too_large("The bundle", LARGEST_FILE as usize))?;
                let (jobs, owner) = (jobs.clone(), caller.sender(None));
                // It must clean up after a sender who hangs up.
                response::json(&detached(async move { jobs.upload(owner, chunks).await }).await?)
            }
            JobResource::Jobs if request.head.method == http::Method::POST => {
                let body = request.body(LARGEST_JOB, || too_large("The job", LARGEST_JOB)).await?;
                let fields = sized_work(body.len(), move || strict::from_json(&body)).await;
                let fields =
                    fields.map_err(|cause| ErrorCode::BadRequest.because(format!("The job is not valid: {cause}")))?;
                let (job, is_repeat) = self.submit_job(request, caller, fields, false).await?;
                marked_if(is_repeat, response::with_status(202, response::json(&jobs.view(&job).await?)))
            }
            JobResource::Jobs => response::json(&self.list_jobs(request.query()?, caller).await?),
            JobResource::Job(id) => {
                let TaskQuery { wait } = request.query()?;
                let job = jobs.load_for(caller, id).await?;
                response::json(
                    &jobs
                        .view(
                            &self
                                .await_job(job, wait.map_or(Duration::ZERO, |wait| wait.0), Job::is_settled)
                                .await?
                                .value,
                        )
                        .await?,
                )
            }
            JobResource::Cancel(id) => {
                let job = jobs.cancel(jobs.load_for(caller, id).await?).await?;
                response::json(&jobs.view(&self.await_job(job, CANCEL_PATIENCE, Job::is_settled).await?.value).await?)
            }
            JobResource::Logs(id) => {
                let (query, job) = (request.query()?, jobs.load_for(caller, id).await?);
                let closing = self.closing.clone();
                download(jobs.logs(&job, query).until(async move {
                    closing.cancelled().await;
                    ErrorCode::ConnectionLost.because("The sidecar is stopping. Ask again with `offset`.")
                }))
            }
            JobResource::Artifacts(id) => {
                response::json(&jobs.artifacts(&jobs.load_for(caller, id).await?.value).await?)
            }
            JobResource::Artifact(id, path) => {
                download(jobs.artifact(&jobs.load_for(caller, id).await?.value, &path).await?)
            }
            JobResource::Workers => response::json(&Workers {
                workers: jobs.workers().await?.iter().map(|offer| offer.worker.clone()).collect(),
            }),
            JobResource::Gpus => {
                let mut gpus = Vec::new();
                for worker in jobs.workers().await?.iter().map(|offer| &offer.worker) {
                    let cards = worker
                        .sites
                        .iter()
                        .flat_map(|site| site.gpus.iter().map(|gpu| (site.host.clone(), gpu.clone())));
                    gpus.extend(cards.map(|(host, gpu)| GpuView { worker: worker.name.clone(), host, gpu }));
                }
                response::json(&Gpus { gpus })
            }
            JobResource::Allocate => response::json(&self.allocate(request, caller).await?),
        })
    }

    async fn submit_job(
        &self,
        request: &Request,
        caller: &Principal,
        mut fields: JobRequest,
        is_allocation: bool,
    ) -> Result<(Record, bool)> {
        fields.request_id = key_of(request, fields.request_id.take())?;
        let mut origin = CallRequest { sender: fields.sender.take(), ..Default::default() };
        let mut envelope = self.envelope_of(request, caller, &mut origin, fields.request_id.clone())?;
        // Nobody waits for a job, so it may outlast the call that submitted it.
        envelope.context.deadline = None;
        if fields.callback == Some(true) {
            self.router.check_callback(&envelope.sender).await?;
        }
        let (jobs, submission) =
            (self.jobs.clone(), Submission { request: fields, envelope, caller: caller.clone(), is_allocation });
        detached(async move { jobs.submit(submission).await }).await
    }

    /// A stopping sidecar answers early, as if the time were up.
    async fn await_job(&self, job: Record, patience: Duration, wanted: fn(&Job) -> bool) -> Result<Record> {
        if patience.is_zero() {
            return Ok(job);
        }
        let waiting = self.jobs.until(job.clone(), Instant::now() + patience, wanted);
        self.closing.run_until_cancelled(waiting).await.unwrap_or(Ok(job))
    }

    async fn list_jobs(
        &self,
        JobsQuery { status, queue, sender, limit, cursor }: JobsQuery,
        caller: &Principal,
    ) -> Result<JobPage> {
        let owner = if let Principal::Agent(own) = caller { Some(own) } else { sender.as_ref() };
        let before = cursor.map(|cursor| cursor.parse()).transpose();
        let before = before.map_err(|_| crate::tasks::bad_cursor())?;
        let (jobs, next) = self.jobs.list(&Selection { owner, status, queue, limit: page_size(limit) }, before).await?;
        Ok(JobPage { jobs: self.jobs.summaries(&jobs).await?, next_cursor: next.map(|revision| revision.to_string()) })
    }

    async fn allocate(&self, request: &mut Request, caller: &Principal) -> Result<Allocation> {
        let body = request.body(4096, || too_large("The request", 4096)).await?;
        let asked = if body.is_empty() { Ok(Default::default()) } else { strict::from_json(&body) };
        let AllocationRequest { count, ttl, wait, gpu_memory, gpu_model, queue, worker, priority, request_id } =
            asked.map_err(|cause| ErrorCode::BadRequest.because(format!("The allocation is not valid: {cause}")))?;
        let (ttl, wait) =
            (ttl.unwrap_or(DEFAULT_TTL).0, wait.unwrap_or(DEFAULT_ALLOCATION_WAIT).0.max(Duration::from_secs(1)));
        if ttl < Duration::from_secs(1) {
            return Err(ErrorCode::BadRequest.because("ttl must be 1 second or more."));
        }
        let fields = JobRequest {
            command: Some(Command::Arguments(
                ["sleep".into(), ttl.as_secs_f64().ceil().to_string()].map(Scalar).into(),
            )),
            gpus: Some(count.map_or(1, NonZeroU32::get)),
            // Also if this sidecar dies meanwhile, no cards are taken for a caller who has given up.
            expires_in: Some(Seconds(wait)),
            max_attempts: Some(NonZeroU32::MIN),
            gpu_memory,
            gpu_model,
            queue,
            worker,
            priority,
            request_id,
            ..Default::default()
        };
        let (job, _) = self.submit_job(request, caller, fields, true).await?;
        let job = self.await_job(job, wait, |job| job.status() != TaskStatus::Queued).await?;
        let Some(attempt) = job.attempts.last().filter(|_| job.status() == TaskStatus::Running) else {
            let reason = match job.attempts.is_empty() {
                true => self.jobs.why_it_would_wait(&job).await?,
                false => "the allocation with this request_id has ended".into(),
            };
            self.jobs.cancel(job).await?;
            return Err(ErrorCode::Overloaded.because(format!("No GPUs were allocated: {reason}. Try again later.")));
        };
        let holder = attempt.holder.clone();
        Ok(Allocation {
            job_id: job.id,
            cuda_env: DeviceId::variables(&holder.gpus).into_iter().collect(),
            worker: holder.worker,
            host: holder.host,
            device_ids: holder.gpus,
            expires_at: (attempt.started + ttl).into(),
        })
    }
}
