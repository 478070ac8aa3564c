//! Where a job's command runs.

mod confine;
mod docker;
mod local;
mod ssh;

use std::{collections::BTreeMap, ffi::OsString, fs::File, path::Path, time::Duration};

use anyhow::Context;
pub use confine::{Confinement, TMP, find_or_fetch_bwrap};
pub use docker::Docker;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
pub use local::{INHERITED, Local};
use reach_schemas::{JobId, Name};
pub use ssh::Ssh;
use tokio::{net::unix::pipe, time::timeout};

use super::{
    claim::Signals,
    log::Log,
    outputs::{Left, Outputs, WORK},
    settings::{Mount, Settings},
};
use crate::{
    digest::digest,
    host::{Finish, Plan, Streams},
    jobs::{Holder, Job},
};

/// Builds a cached environment with a job's requirements, and runs the command in it.
const WITH_REQUIREMENTS: &str = include_str!("with_requirements.py");

const PRELUDE: &str = include_str!("prelude.sh");

/// In a job's folder: its own Python environment.
pub const ENVIRONMENT: &str = "environment";

/// Where Python environments lie, as the job sees it.
struct Environments {
    cache: String,
    own: String,
}

/// What goes before a command to ready these mounts and profiles. prelude.sh has the kinds.
pub fn prelude<'a>(steps: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Vec<String> {
    let steps: Vec<_> = steps.into_iter().flat_map(|(kind, path)| [kind.into(), path.display().to_string()]).collect();
    if steps.is_empty() {
        return steps;
    }
    [&["sh", "-c", PRELUDE, PRELUDE].map(String::from)[..], &steps, &["--".into()]].concat()
}

/// What those scripts exit with when they fail, as `docker run` does. A job can too, so their last words count as well.
/// The second is a shell's for a missing program.
const SETUP_FAILED: [i32; 2] = [125, 127];
pub const SETUP_FAILURE_LINES: [&str; 2] = ["[reach] setup failed: ", "docker: "];

/// One attempt, as a sandbox is given it.
pub struct Run<'a> {
    pub job: &'a Job,
    pub settings: &'a Settings,
    /// On this machine, with the job's files in place.
    pub folder: &'a Path,
    /// Without the secrets, and without paths, which differ by sandbox.
    pub env: BTreeMap<String, String>,
    pub holder: &'a Holder,
    pub card_uuids: &'a [String],
    pub locks: Vec<&'a File>,
    pub log: &'a Log,
    pub stop: Shared<BoxFuture<'a, ()>>,
}

#[derive(Clone)]
pub enum Exit {
    Code(i32),
    /// With the code that a shell would give.
    NotStarted(i32, String),
    Stopped,
    /// It may have run for a while, and there is no result.
    Lost(String),
    /// It did not start, for a reason that may not hold on another machine or later.
    Elsewhere(String),
}

pub trait Sandbox: Send + Sync {
    /// Returns only when nothing of the run lives any more.
    fn run<'a>(&'a self, run: &'a Run<'_>) -> BoxFuture<'a, anyhow::Result<Exit>>;

    /// Brings the wanted files into the job's folder on this machine, and lists those that it cannot.
    fn fetch<'a>(&'a self, _: JobId, _folder: &'a Path, _: &'a Outputs, _: &'a Signals) -> BoxFuture<'a, Vec<Left>> {
        async { Vec::new() }.boxed()
    }

    /// Removes what it keeps of a settled job outside the job's folder.
    fn remove(&self, _: JobId) -> BoxFuture<'_, ()> {
        async {}.boxed()
    }
}

impl Run<'_> {
    fn secrets(&self) -> impl Iterator<Item = (&str, &str)> {
        self.job
            .request
            .secrets
            .iter()
            .filter_map(|name| Some((name.as_str(), self.settings.secrets.get(name)?.expose())))
    }

    fn mounts(&self) -> impl Iterator<Item = (&Name, &Mount)> {
        self.job.request.mounts.iter().filter_map(|name| self.settings.mounts.get_key_value(name))
    }

    fn profile(&self) -> Option<&Path> {
        self.settings.profiles.get(self.job.request.profile.as_ref()?).map(AsRef::as_ref)
    }

    /// Makes each mount appear under its name in the working folder. `place` is where the job will find it.
    fn link_mounts(&self, place: impl Fn(&Name, &Mount) -> std::path::PathBuf) -> anyhow::Result<()> {
        self.mounts().try_for_each(|(name, mount)| {
            let linked = std::os::unix::fs::symlink(place(name, mount), self.folder.join(WORK).join(name.as_str()));
            linked.with_context(|| {
                format!("cannot put the mount \"{name}\" beside the job's files; rename what they have under that name")
            })
        })
    }

    fn is_confined(&self) -> bool {
        self.job.has_agents_code() && !self.settings.unconfined
    }

    /// Names what is kept for the job's sender alone. An operator who submits under an agent's name is not that agent,
    /// and a job with an agent's fix shares nothing with the sender's others.
    fn sender_key(&self) -> String {
        let sender = &self.job.envelope.sender;
        let kind = [sender.trust as u8, self.job.sources.iter().any(|source| source.is_agents).into()];
        format!("{:032x}", digest(&[sender.name().as_bytes(), &kind]))
    }

    /// What goes before a command to run it with the job's profile and requirements.
    /// With `checks_mounts` it also sees to the mounts.
    fn preamble(&self, Environments { cache, own }: &Environments, checks_mounts: bool) -> Vec<String> {
        let mounts = self.mounts().filter(|_| checks_mounts).map(|(_, mount)| mount.prelude_step());
        let mut words = prelude(mounts.chain(self.profile().map(|path| ("profile", path))));
        if !self.job.request.requirements.is_empty() {
            let requirements = self.job.request.requirements.join("\n");
            words.extend(["python3", "-I", "-c", WITH_REQUIREMENTS, cache, own, &requirements].map(String::from));
        }
        words
    }

    fn command(&self, environments: &Environments, checks_mounts: bool) -> Vec<String> {
        let mut words = self.preamble(environments, checks_mounts);
        words.extend(self.job.request.command.iter().flat_map(|command| command.words()));
        words
    }

    async fn exit_of(&self, code: i32) -> Exit {
        let end = if SETUP_FAILED.contains(&code) { self.log.end(2000).await } else { String::new() };
        let cause = end
            .lines()
            .rev()
            .take(8)
            .find_map(|line| SETUP_FAILURE_LINES.iter().find_map(|start| line.strip_prefix(start)));
        cause.map_or(Exit::Code(code), |cause| Exit::NotStarted(code, cause.into()))
    }

    /// Runs a plan on this machine, with both its outputs in the log.
    async fn supervise(&self, plan: Plan) -> anyhow::Result<Exit> {
        let (reader, writer) = std::io::pipe()?;
        let (output, mut count) = (pipe::Receiver::from_owned_fd(reader.into())?, 0);
        let mut copying = std::pin::pin!(self.log.copy(output, &mut count).fuse());
        let plan = Plan { grace: self.settings.kill_after, ..plan };
        let mut running =
            std::pin::pin!(plan.run(Streams::output(writer.try_clone()?, writer), &self.locks, self.stop.clone()));
        let finish = tokio::select! {
            finish = &mut running => {
                // Only a process that has got away from its supervisor can still hold the pipe.
                let _ = timeout(Duration::from_secs(5), copying).await;
                finish
            }
            () = &mut copying => running.await,
        };
        Ok(match finish.context("cannot start a supervisor")? {
            Finish::Exited(code) => self.exit_of(code).await,
            Finish::Stopped => Exit::Stopped,
            Finish::NotStarted(cause) => {
                self.log.note(&cause).await;
                Exit::NotStarted(127, cause)
            }
        })
    }
}

fn words(texts: impl IntoIterator<Item = impl Into<OsString>>) -> Vec<OsString> {
    texts.into_iter().map(Into::into).collect()
}

/// As one word for `sh`.
fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
