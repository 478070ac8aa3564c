//! Telling a machine's fault from a job's, and keeping jobs away from what is broken until it works again.
//!
//! The worker looks for itself. What a job prints or exits with never pauses anything.

use std::{
    io::{self, Write},
    path::Path,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use reach_schemas::{MachinePart, Pause, SandboxKind};
use tokio::{
    process::Command,
    time::{sleep, timeout},
};

use super::{
    Worker,
    sandbox::{SETUP_FAILURE_LINES, Ssh, prelude},
};
use crate::{
    host::files,
    retry,
    work::{blocking, spawn_vital},
};

/// A network file system or a Docker engine that is gone may hang rather than fail.
const CHECK_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(5);

const PROBE_SIZE: usize = 64 * 1024;

/// Where a job runs: an index into the worker's machines, and the sandbox there.
#[derive(Clone, Copy)]
pub struct Venue {
    pub machine: usize,
    pub sandbox: SandboxKind,
}

impl Worker {
    /// The first of `parts` that fails a quick look. For the faults under which a job would start and then go wrong.
    pub(super) async fn look_for_fault(&self, venue: Venue, parts: &[MachinePart]) -> Option<Pause> {
        for part in parts {
            if let Err(reason) = self.look_at(venue, part).await {
                return Some(Pause { part: part.clone(), reason });
            }
        }
        None
    }

    /// The first of `parts` that fails when it is tried.
    pub(super) async fn test_for_fault(&self, venue: Venue, parts: &[MachinePart]) -> Option<Pause> {
        for part in parts {
            if let Err(reason) = self.test(venue, part).await {
                return Some(Pause { part: part.clone(), reason });
            }
        }
        None
    }

    /// Finds out at the start where agents' jobs cannot run, so that the operator hears of it before a job waits.
    pub(super) async fn pause_where_unconfined(self: &Arc<Self>) {
        if self.settings.allow.is_empty() {
            return;
        }
        let reachable = self.machines.iter().enumerate().filter(|(_, machine)| machine.reading().is_reachable);
        let venues = reachable.flat_map(|(index, machine)| {
            machine.sandboxes.iter().map(move |(sandbox, _)| Venue { machine: index, sandbox: *sandbox })
        });
        let trials = venues.filter(|venue| venue.sandbox != SandboxKind::Docker).map(async |venue| {
            if let Some(fault) = self.test_for_fault(venue, &[MachinePart::Confinement]).await {
                self.pause(venue, fault);
            }
        });
        futures_util::future::join_all(trials).await;
    }

    pub(super) fn pause(self: &Arc<Self>, venue: Venue, pause: Pause) {
        let machine = &self.machines[venue.machine];
        let mut paused = machine.paused.lock();
        if !paused.iter().any(|known| known.part == pause.part) {
            tracing::warn!(host = machine.host(), "{pause}");
            spawn_vital("the watch on a paused machine", self.clone().resume_when_mended(venue, pause.part.clone()));
            paused.push(pause);
            self.note_change();
        }
    }

    async fn resume_when_mended(self: Arc<Self>, venue: Venue, part: MachinePart) {
        for failures in 5.. {
            sleep(retry::delay(failures, MAX_CHECK_INTERVAL)).await;
            if self.test(venue, &part).await.is_ok() {
                break;
            }
        }
        let machine = &self.machines[venue.machine];
        machine.paused.lock().retain(|pause| pause.part != part);
        tracing::info!(host = machine.host(), ?part, "it works again, and jobs are taken for it");
        self.note_change();
    }

    async fn look_at(&self, venue: Venue, part: &MachinePart) -> Result<(), String> {
        match part {
            MachinePart::Disk => {
                let folder = self.home.path.join("jobs");
                let writing = move || write_probe(&folder).map_err(|error| cannot_write(&folder, error));
                within_time(blocking(writing)).await
            }
            MachinePart::Mount(name) if venue.sandbox != SandboxKind::Ssh => {
                let Some(mount) = self.settings.mounts.get(name).filter(|mount| mount.is_mount_point) else {
                    return Ok(());
                };
                let path = mount.path.clone();
                let is_there = move || match files::is_mount_point(&path) {
                    true => Ok(()),
                    false => Err(format!("nothing is mounted at {} any more", path.display())),
                };
                within_time(blocking(is_there)).await
            }
            _ => Ok(()),
        }
    }

    async fn test(&self, venue: Venue, part: &MachinePart) -> Result<(), String> {
        self.look_at(venue, part).await?;
        let words = |words: &[&str]| words.iter().copied().map(String::from).collect();
        let readying = |step| [prelude([step]), words(&["true"])].concat();
        let ssh = &self.machines[venue.machine].ssh;
        let command: Vec<String> = match part {
            MachinePart::Disk if ssh.is_none() => return Ok(()),
            MachinePart::Disk => words(&["sh", "-c", &format!("head -c {PROBE_SIZE} /dev/zero >probe && rm -f probe")]),
            MachinePart::Confinement if self.settings.unconfined => return Ok(()),
            MachinePart::Confinement if ssh.is_some() => Ssh::confinement().trial("trial"),
            MachinePart::Confinement => {
                self.settings.confinement(&self.home).trial(&self.home.path.join("trial").display().to_string())
            }
            MachinePart::Docker => words(&["docker", "ps", "--quiet", "--latest"]),
            MachinePart::Python => words(&["python3", "-c", "import ensurepip, venv"]),
            // The engine makes a mount read-only by itself.
            MachinePart::Mount(name) if venue.sandbox == SandboxKind::Docker => {
                readying(("mount", &self.settings.mounts[name].path))
            }
            MachinePart::Mount(name) => readying(self.settings.mounts[name].prelude_step()),
            MachinePart::Profile(name) => readying(("profile", &self.settings.profiles[name])),
        };
        let outcome = match ssh {
            Some(ssh) => within_time(ssh.check(&command)).await,
            None => within_time(run_here(&command)).await,
        };
        outcome.map_err(|said| {
            let last_line = said.trim().lines().last().unwrap_or("it fails without a word");
            last_line.trim_start_matches(SETUP_FAILURE_LINES[0]).chars().take(300).collect()
        })
    }
}

fn write_probe(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder)?.write_all(&[0; PROBE_SIZE])
}

fn cannot_write(folder: &Path, error: io::Error) -> String {
    format!("cannot write in {}: {error}", folder.display())
}

async fn within_time(check: impl Future<Output = Result<(), String>>) -> Result<(), String> {
    timeout(CHECK_TIMEOUT, check).await.unwrap_or_else(|_| Err("it does not answer".into()))
}

async fn run_here(command: &[String]) -> Result<(), String> {
    let mut process = Command::new(&command[0]);
    let output = process.args(&command[1..]).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|error| format!("cannot run `{}`: {error}", command[0]))?;
    if output.status.success() {
        return Ok(());
    }
    Err(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}
