//! Jobs, their files, and workers.

use std::time::Duration;

use bytes::Bytes;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reach_schemas::{
    Allocation, AllocationRequest, Artifacts, Bundle, ErrorCode, Gpus, JobId, JobPage, JobRequest, JobView, JobsQuery,
    LogsQuery, Workers,
};
use reqwest::{Body, Method};
use tokio::time::sleep;

use crate::{Client, Download, Error, RESTART_PAUSE, Result};

/// A job's output. While it is followed, it resumes after a restart of the sidecar.
pub struct Log {
    client: Client,
    id: JobId,
    query: LogsQuery,
    download: Download,
}

impl Log {
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            // Where a tail began is not known, so it cannot be resumed.
            match self.download.next().await {
                Err(_) if self.query.follow && self.query.tail.is_none() => self.resume().await?,
                next => {
                    let length = next.iter().flatten().map(|chunk| chunk.len() as u64).sum::<u64>();
                    *self.query.offset.get_or_insert(0) += length;
                    return next;
                }
            }
        }
    }

    async fn resume(&mut self) -> Result<()> {
        loop {
            sleep(RESTART_PAUSE).await;
            match self.client.open_log(self.id, &self.query).await {
                Err(error) if error.code().is_none_or(|code| code == ErrorCode::BrokerUnavailable) => {}
                opened => return opened.map(|download| self.download = download),
            }
        }
    }
}

impl Client {
    /// `archive` is a tar archive, gzipped or not.
    pub async fn upload_bundle(&self, archive: impl Into<Body>) -> Result<Bundle> {
        self.fetch(self.request(Method::POST, "/v1/bundles").body(archive)).await
    }

    /// One with a `request_id` is sent again if the sidecar goes away under it.
    pub async fn submit_job(&self, job: &JobRequest) -> Result<JobView> {
        self.post("/v1/jobs", job, job.request_id.is_some()).await
    }

    pub async fn job(&self, id: JobId) -> Result<JobView> {
        self.fetch(self.request(Method::GET, &format!("/v1/jobs/{id}"))).await
    }

    /// The job once it has ended, or as it stands after `patience`.
    pub async fn wait_for_job(&self, id: JobId, patience: Duration) -> Result<JobView> {
        self.wait_for(&format!("/v1/jobs/{id}"), patience, |job: &JobView| job.status).await
    }

    pub async fn jobs(&self, query: &JobsQuery) -> Result<JobPage> {
        self.fetch(self.request(Method::GET, "/v1/jobs").query(query)).await
    }

    pub async fn cancel_job(&self, id: JobId) -> Result<JobView> {
        self.fetch(self.request(Method::POST, &format!("/v1/jobs/{id}/cancel"))).await
    }

    pub async fn job_log(&self, id: JobId, query: LogsQuery) -> Result<Log> {
        Ok(Log { download: self.open_log(id, &query).await?, client: self.clone(), id, query })
    }

    async fn open_log(&self, id: JobId, query: &LogsQuery) -> Result<Download, Error> {
        self.send(self.request(Method::GET, &format!("/v1/jobs/{id}/logs")).query(query)).await.map(Download)
    }

    pub async fn artifacts(&self, id: JobId) -> Result<Artifacts> {
        self.fetch(self.request(Method::GET, &format!("/v1/jobs/{id}/artifacts"))).await
    }

    pub async fn artifact(&self, id: JobId, path: &str) -> Result<Download> {
        let path = format!("/v1/jobs/{id}/artifacts/{}", utf8_percent_encode(path, NON_ALPHANUMERIC));
        self.send(self.request(Method::GET, &path)).await.map(Download)
    }

    pub async fn workers(&self) -> Result<Workers> {
        self.fetch(self.request(Method::GET, "/v1/workers")).await
    }

    pub async fn gpus(&self) -> Result<Gpus> {
        self.fetch(self.request(Method::GET, "/v1/gpus")).await
    }

    pub async fn allocate_gpus(&self, request: &AllocationRequest) -> Result<Allocation> {
        self.post("/v1/gpus/allocate", request, request.request_id.is_some()).await
    }
}
