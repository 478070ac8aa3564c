//! One job at this worker, from its claim to its stored end: each attempt, and the fixes between them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use reach_schemas::{DeviceId, ErrorCode, JobOutcome, MachinePart, Pause, Seconds};
use tokio::time::sleep;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{
    Worker,
    claim::{Claim, Halt},
    fix,
    health::Venue,
    home::remove_tree,
    log::Log,
    mask::Mask,
    outputs::{KEEP, OUTPUT, Outputs, WORK},
    sandbox::{ENVIRONMENT, Exit, Run, Sandbox, TMP},
};
use crate::{
    bus::{Retries, insist},
    jobs::{Demand, End, Job, Source, archive},
    ledger::{Blob, Purpose},
    work::blocking,
};

/// The cards that a job was given.
pub struct Cards {
    pub uuids: Vec<String>,
    /// On this machine. An SSH host's are locked there.
    pub locks: Vec<File>,
}

pub struct Execution<'a> {
    pub worker: &'a Arc<Worker>,
    pub claim: &'a Claim,
    pub sandbox: &'a dyn Sandbox,
    pub venue: Venue,
    pub cards: Cards,
    pub folder: PathBuf,
}

/// A job's folder, ready for an attempt.
#[derive(Default)]
struct Prepared {
    outputs: Outputs,
    /// For the fixer.
    sources: BTreeMap<String, String>,
}

impl Execution<'_> {
    /// Returns how it ended. `None` if the job was lost meanwhile.
    pub async fn run(mut self) -> Option<JobOutcome> {
        let (claim, token) = (self.claim, self.claim.holder.claim);
        let working = async {
            let (end, log, mut outputs) = self.run_attempts().await?;
            outputs.has_succeeded = end.outcome == JobOutcome::Succeeded;
            // The whole tree is dead, and an upload can take long.
            self.cards.locks.clear();
            self.worker.release_cards(claim.job().id);
            let is_last = claim.job().ended(token, end.clone(), None).is_some_and(|job| job.is_settled());
            let artifacts = if is_last { claim.while_held(self.collect(outputs)).await? } else { None };
            Some((end, log, artifacts))
        };
        let keeping = claim.keep().then(|()| std::future::pending());
        let (end, log, artifacts) = tokio::select! {
            biased;
            done = working => done?,
            never = keeping => never,
        };
        let ended = |job: Job, at| {
            Some(Job { artifacts, ..job.renewed(token)?.ended(token, End { at, ..end.clone() }, Some(log))? })
        };
        claim.change(ended).await.ok()?;
        let job = claim.job();
        if job.is_settled() && (artifacts.is_some() || !is_cut_short(end.outcome)) && !self.folder.join(KEEP).exists() {
            let folder = self.folder.clone();
            let _ = blocking(move || remove_tree(&folder)).await;
            self.sandbox.remove(job.id).await;
        }
        job.attempts.last().filter(|attempt| attempt.holder.claim == token).map(|_| end.outcome)
    }

    fn end(&self, outcome: JobOutcome, cause: impl Into<String>) -> End {
        End::new(outcome, cause, self.worker.router.bus.now())
    }

    async fn run_attempts(&self) -> Option<(End, Blob, Outputs)> {
        loop {
            let job = self.claim.job();
            let secrets = job.request.secrets.iter().filter_map(|name| self.worker.settings.secrets.get(name));
            let log = Log::new(&self.worker.home.path, Mask::new(secrets.map(|secret| secret.expose())));
            let attempt = async {
                let (end, prepared) = self.attempt_if_healthy(&job, &log).await;
                let (end, fix) = self.try_to_fix(&job, end, &log, &prepared).await;
                log.close().await;
                (end, fix, prepared.outputs)
            };
            let uploading = self.claim.while_held(log.upload(self.claim, job.attempts.last()?.log));
            let ((end, fix, outputs), stored) = tokio::join!(attempt, uploading);
            let (stored, token) = (stored?, self.claim.holder.claim);
            let Some(fix) = fix else { return Some((end, stored, outputs)) };
            let fixed = |held: Job, at| {
                held.renewed(token)?.fixed(token, job.attempt_number(), (End { at, ..end.clone() }, stored), fix)
            };
            if self.claim.change(fixed).await.is_err() || self.claim.job().attempt_number() == job.attempt_number() {
                return Some((end, stored, outputs));
            }
        }
    }

    /// A failure that is the machine's fault is not held against the job.
    async fn attempt_if_healthy(&self, job: &Job, log: &Log) -> (End, Prepared) {
        let mut parts = Demand::of(job).parts(self.venue.sandbox);
        if let Some(fault) = self.worker.look_for_fault(self.venue, &parts).await {
            return (self.blame_machine(fault, false, log).await, Prepared::default());
        }
        let (end, prepared) = self.attempt(job, log).await;
        let has_run = match end.outcome {
            JobOutcome::Failed => true,
            JobOutcome::SetupFailed => false,
            _ => return (end, prepared),
        };
        if has_run {
            // Its own files may be what has filled the disk, and Python has worked for it.
            parts.retain(|part| !matches!(part, MachinePart::Disk | MachinePart::Python));
        } else if end.exit_code.is_none() {
            let work = self.folder.join(WORK);
            let _half_unpacked = blocking(move || remove_tree(&work)).await;
        }
        match self.worker.test_for_fault(self.venue, &parts).await {
            Some(fault) => (self.blame_machine(fault, has_run, log).await, prepared),
            None => (end, prepared),
        }
    }

    async fn blame_machine(&self, fault: Pause, has_run: bool, log: &Log) -> End {
        let cause = format!("worker {} is {fault}", self.worker.home.name);
        log.note(&cause).await;
        self.worker.pause(self.venue, fault);
        if has_run { self.end(JobOutcome::WorkerLost, cause) } else { self.unstarted(cause) }
    }

    fn unstarted(&self, cause: String) -> End {
        End { is_unstarted: true, ..self.end(JobOutcome::HandedBack, cause) }
    }

    async fn attempt(&self, job: &Job, log: &Log) -> (End, Prepared) {
        let signals = &self.claim.signals;
        let limit =
            [job.request.timeout.map(|limit| limit.0), self.worker.settings.timeout.filter(|_| !job.is_allocation)]
                .into_iter()
                .flatten()
                .min();
        let mut prepared = Prepared::default();
        let running = async {
            prepared = self.prepare(job).await?;
            let deadline = limit.map(|limit| tokio::time::Instant::now() + limit);
            let stop = async move {
                tokio::select! {
                    () = signals.until(|_| true) => {}
                    () = sleep(limit.unwrap_or(Duration::MAX)) => {}
                }
            };
            let run = Run {
                job,
                settings: &self.worker.settings,
                folder: &self.folder,
                env: self.variables(job),
                card_uuids: &self.cards.uuids,
                holder: &self.claim.holder,
                locks: self.cards.locks.iter().chain([&self.worker.home.runs_lock]).collect(),
                log,
                stop: stop.boxed().shared(),
            };
            let exit = if signals.halted().is_some() { Exit::Stopped } else { self.sandbox.run(&run).await? };
            anyhow::Ok((exit, deadline.is_some_and(|deadline| deadline <= tokio::time::Instant::now())))
        };
        let exited = |outcome, code, cause| End { exit_code: Some(code), ..self.end(outcome, cause) };
        let end = match (running.await, signals.halted()) {
            (Ok((Exit::Code(0), _)), _) => exited(JobOutcome::Succeeded, 0, String::new()),
            (Ok((Exit::Code(code), _)), _) => exited(JobOutcome::Failed, code, format!("it exited with code {code}")),
            (Ok((Exit::NotStarted(code, cause), _)), _) => exited(JobOutcome::SetupFailed, code, cause),
            (Ok((Exit::Stopped, true)), _) => {
                self.end(JobOutcome::Timeout, format!("it ran for longer than {}", Seconds(limit.unwrap_or_default())))
            }
            (_, Some(Halt::Cancelled)) => End::cancelled(self.worker.router.bus.now()),
            (_, Some(Halt::HandedBack | Halt::Lost)) => self.end(JobOutcome::HandedBack, "its worker was stopped"),
            (Ok((Exit::Stopped, false)), None) => self.end(JobOutcome::WorkerLost, "its supervisor was stopped"),
            (Ok((Exit::Lost(cause), _)), None) => self.end(JobOutcome::WorkerLost, cause),
            (Ok((Exit::Elsewhere(cause), _)), None) => self.unstarted(cause),
            (Err(error), None) => self.end(JobOutcome::SetupFailed, format!("{error:#}")),
        };
        if end.outcome == JobOutcome::SetupFailed && end.exit_code.is_none() {
            log.note(&end.cause).await;
        }
        (end, prepared)
    }

    /// Those that are the same in every sandbox.
    fn variables(&self, job: &Job) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::from([("PYTHONUNBUFFERED".into(), "1".into())]);
        let swept = job.member.iter().flat_map(|member| &member.variables);
        variables.extend(job.request.env.iter().chain(swept).map(|(name, value)| (name.clone(), value.0.clone())));
        variables.extend(DeviceId::variables(&self.claim.holder.gpus));
        variables.insert("REACH_JOB_ID".into(), job.id.to_string());
        variables.insert("REACH_ATTEMPT".into(), job.attempt_number().to_string());
        variables
            .entry("TRACEPARENT".into())
            .or_insert(job.envelope.context.trace_parent(job.envelope.span_id(job.attempt_number())).to_string());
        variables
    }

    async fn prepare(&self, job: &Job) -> anyhow::Result<Prepared> {
        let (folder, request) = (self.folder.clone(), job.request.clone());
        let open = |source: &Source| (self.open(*source), source.is_fix);
        let (own, fixes): (Vec<_>, Vec<_>) = job.sources.iter().map(open).partition(|(_, is_fix)| !is_fix);
        blocking(move || {
            let work = folder.join(WORK);
            remove_tree(&work)
                .and_then(|()| [ENVIRONMENT, TMP].into_iter().try_for_each(|name| remove_tree(&folder.join(name))))
                .and_then(|()| [&work, &folder.join(OUTPUT)].into_iter().try_for_each(fs::create_dir_all))
                .context("cannot make its folder")?;
            let unpack = |archives: Vec<_>| {
                let unpacked = archives.into_iter().map(|(archive, _)| archive::unpack(archive, &work));
                unpacked
                    .collect::<anyhow::Result<Vec<_>>>()
                    .map(|paths| paths.concat())
                    .context("cannot unpack its files")
            };
            let mut paths = unpack(own)?;
            // Before the fixes, so that the files which they change come back as artifacts.
            let outputs = Outputs::before(&folder, request.outputs.as_deref())?;
            paths.extend(unpack(fixes)?);
            let command = request.command.as_ref().filter(|_| request.fixer().is_some()).map(|command| command.words());
            Ok(Prepared {
                outputs,
                sources: command.map(|words| fix::read_sources(&work, paths, &words)).unwrap_or_default(),
            })
        })
        .await
    }

    /// For a blocking thread. It waits through outages, and fails once the run is halted.
    fn open(&self, Source { bundle, archive, .. }: Source) -> impl io::BufRead + Send + use<> {
        let start = (
            self.claim.jobs.files.reader(bundle, &archive, 0),
            self.claim.signals.clone(),
            self.worker.router.bus.clone(),
        );
        let chunks = futures_util::stream::try_unfold(start, move |(mut reader, signals, bus)| async move {
            let mut retries = Retries::to("read a job's files");
            while signals.halted().is_none() {
                match reader.next_within(archive.length).await {
                    Err(error) => retries.after_read(&bus, error).await?,
                    Ok(next) => return Ok(next.map(|chunk| (chunk, (reader, signals, bus)))),
                }
            }
            Err(ErrorCode::Cancelled.because("The run was stopped."))
        });
        SyncIoBridge::new(StreamReader::new(Box::pin(chunks.map_err(io::Error::other))))
    }

    /// The stored fix and its diff, if the job is to run again.
    async fn try_to_fix(&self, job: &Job, end: End, log: &Log, prepared: &Prepared) -> (End, Option<(Source, Blob)>) {
        let has_runs_left =
            |(_, runs): &(_, u32)| end.outcome == JobOutcome::Failed && job.count_of(JobOutcome::Failed) + 1 < *runs;
        let Some((capability, _)) = job.request.fixer().filter(has_runs_left) else { return (end, None) };
        let fixing = async {
            let fix = self
                .worker
                .ask_for_fix(job, capability, &end, &log.end(fix::LOG_SHOWN).await, &prepared.sources)
                .await?;
            let (jobs, archive, diff) = (&self.claim.jobs, archive::of_texts(&fix.files)?, Bytes::from(fix.diff));
            self.claim.until_sure().await;
            let source = insist("store a fix", || jobs.store_archive(&archive, Purpose::Run)).await?;
            let diff = insist("store a fix", || jobs.files.append(job.id, Blob::fresh(), &diff)).await?;
            log.note(format!(
                "auto-fix changed {}; running it again",
                Vec::from_iter(fix.files.into_keys()).join(", ")
            ))
            .await;
            anyhow::Ok((Source { is_fix: true, is_agents: fix.is_agents, ..source }, diff))
        };
        let Some(fixed) = (tokio::select! {
            biased;
            () = self.claim.signals.until(|_| true) => None,
            fixed = fixing => Some(fixed),
        }) else {
            let is_over = self.claim.signals.halted() == Some(Halt::Cancelled);
            return (if is_over { end } else { self.end(JobOutcome::HandedBack, "its worker was stopped") }, None);
        };
        match fixed {
            Ok(fix) => (end, Some(fix)),
            Err(why_not) => {
                log.note(format!("auto-fix gave up: {why_not:#}")).await;
                let cause = format!("{}; auto-fix gave up: {why_not:#}", end.cause);
                (End { exit_code: end.exit_code, ..self.end(end.outcome, cause) }, None)
            }
        }
    }

    /// The list of artifacts.
    async fn collect(&self, outputs: Outputs) -> Option<Blob> {
        let id = self.claim.job().id;
        let left = self.sandbox.fetch(id, &self.folder, &outputs, &self.claim.signals).await;
        self.claim.until_sure().await;
        outputs.store(self.claim.jobs.artifact_writer(id), &self.worker.home.name, &self.folder, left).await
    }
}

/// A run that ends so is expected to run again, and its outputs are left where they are.
pub fn is_cut_short(outcome: JobOutcome) -> bool {
    matches!(outcome, JobOutcome::HandedBack | JobOutcome::WorkerLost)
}
