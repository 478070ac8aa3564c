//! `reach job`

mod download;
mod folder;
mod show;
mod submit;
mod sweep;
mod transfer;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::builder::FalseyValueParser;
use reach_client::Client;
use reach_schemas::{JobId, JobPage, JobsQuery, LogsQuery, Name, Seconds, TaskStatus};

use super::{
    options::{ClientOptions, Place},
    output,
};

#[derive(clap::Args)]
pub struct Job {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Queue a command for a worker, and print the job's id
    Submit(Box<submit::Submit>),
    /// List jobs, the one that changed last first
    List {
        /// queued, running, succeeded, failed or cancelled
        #[arg(long, env = "REACH_STATUS")]
        status: Option<TaskStatus>,
        #[arg(long, env = "REACH_JOB_QUEUE", value_name = "NAME")]
        queue: Option<Name>,
        /// The most jobs to list
        #[arg(long, env = "REACH_LIMIT", value_name = "N", default_value_t = 50)]
        limit: usize,
        /// Go on from an earlier list
        #[arg(long, env = "REACH_CURSOR")]
        cursor: Option<String>,
    },
    /// Show a job with its attempts, or a sweep with its jobs
    Show { id: JobId },
    /// Print a job's output
    Logs {
        id: JobId,
        /// Go on until the job has ended
        #[arg(short, long, env = "REACH_FOLLOW", value_parser = FalseyValueParser::new())]
        follow: bool,
        /// Only this attempt's
        #[arg(long, env = "REACH_LOG_ATTEMPT", value_name = "N")]
        attempt: Option<u32>,
        /// Only this much of the end
        #[arg(long, env = "REACH_TAIL", value_name = "SIZE")]
        tail: Option<bytesize::ByteSize>,
    },
    /// Wait until a job has ended, and exit with its exit code
    Wait {
        id: JobId,
        /// Give up after this long
        #[arg(long, env = "REACH_TIMEOUT", value_name = "DURATION")]
        timeout: Option<Seconds>,
    },
    /// Stop a job, or all jobs of a sweep
    Cancel { id: JobId },
    /// Download a job's artifacts
    Get {
        id: JobId,
        /// Only these files or folders, as globs
        paths: Vec<String>,
        /// [default: a folder named by the job's id]
        #[arg(long, env = "REACH_TO", value_name = "DIR")]
        to: Option<PathBuf>,
        /// Replace files that are there already and differ
        #[arg(long, env = "REACH_FORCE", value_parser = FalseyValueParser::new())]
        force: bool,
    },
}

impl Job {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let as_json = self.client.json;
        let outcome = match self.action {
            Action::Submit(submit) => submit.run(place, &self.client).await,
            action => action.run(&self.client.client(place)?, as_json).await,
        };
        match outcome.map_err(anyhow::Error::downcast) {
            Err(Ok(refusal)) => output::or_json_error(Err(refusal), as_json),
            Err(Err(other)) => Err(other),
            Ok(code) => Ok(code),
        }
    }
}

impl Action {
    async fn run(self, client: &Client, as_json: bool) -> anyhow::Result<ExitCode> {
        match self {
            Self::Submit(_) => {}
            Self::List { status, queue, limit, cursor } => {
                let fetch = async |limit, cursor| {
                    let page = client
                        .jobs(&JobsQuery { status, queue: queue.clone(), sender: None, limit: Some(limit), cursor })
                        .await?;
                    Ok((page.jobs, page.next_cursor))
                };
                let (jobs, next_cursor) = super::options::gather_pages(limit, cursor, fetch).await?;
                show::page(&JobPage { jobs, next_cursor }, as_json)?;
            }
            Self::Show { id } => show::job(&client.job(id).await?, as_json)?,
            Self::Cancel { id } => show::job(&client.cancel_job(id).await?, as_json)?,
            Self::Logs { id, follow, attempt, tail } => {
                transfer::print_log(
                    client,
                    id,
                    LogsQuery { follow, attempt, offset: None, tail: tail.map(|size| size.0) },
                    false,
                )
                .await?;
            }
            Self::Wait { id, timeout } => {
                return show::outcome(
                    &client.wait_for_job(id, timeout.map_or(Duration::MAX, |timeout| timeout.0)).await?,
                    as_json,
                );
            }
            Self::Get { id, paths, to, force } => {
                return download::download(client, id, &paths, &to.unwrap_or(id.to_string().into()), force, as_json)
                    .await;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
