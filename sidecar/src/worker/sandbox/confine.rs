//! Keeping an agent's job to its own folders and processes, with bubblewrap. confine.sh has the rules.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::Context;

use super::{Run, quote};
use crate::host::{debian, files};

const SCRIPT: &str = include_str!("confine.sh");

const PROGRAM: &str = "bwrap";

/// Holds the commands that set a confined job's variables.
pub const VARIABLES: &str = "REACH_SCRIPT";

/// In a job's folder: what it sees as /tmp.
pub const TMP: &str = "tmp";

/// How jobs are confined on one machine. Its paths may be relative to a job's working folder.
#[derive(Clone)]
pub struct Confinement {
    pub bwrap: PathBuf,
    /// What no job may read, even within a mount.
    pub hidden: Vec<PathBuf>,
    /// Each has a folder for every sender.
    pub homes: PathBuf,
    pub caches: PathBuf,
}

impl Confinement {
    /// What goes before the command of a run.
    pub fn for_run(&self, run: &Run<'_>) -> Vec<String> {
        let mounts = run.mounts().map(|(_, mount)| mount.prelude_step());
        let profile = run.profile().map(|path| ("profile", path));
        let gpus = (!run.holder.gpus.is_empty()).then_some(("gpus", Path::new("all")));
        self.words(&run.sender_key(), profile.into_iter().chain(mounts).chain(gpus))
    }

    /// A command that succeeds if jobs can be confined. It makes its own job folder in the current one.
    pub fn trial(&self, job_folder: &str) -> Vec<String> {
        let inside = [self.words("trial", []), vec!["true".into()]].concat();
        let entering = r#"mkdir -p "$0/work" && cd "$0/work" && exec "$@""#;
        [["sh", "-c", entering, job_folder].map(String::from).into(), inside].concat()
    }

    fn words<'a>(&'a self, sender: &str, steps: impl IntoIterator<Item = (&'a str, &'a Path)>) -> Vec<String> {
        let mut words = Vec::from(["/bin/sh", "-c", SCRIPT, "confine"].map(String::from));
        words.extend(
            [&self.bwrap, &self.homes.join(sender), &self.caches.join(sender)].map(|path| path.display().to_string()),
        );
        for (kind, path) in self.hidden.iter().map(|path| ("hidden", path.as_path())).chain(steps) {
            words.extend([kind.into(), path.display().to_string()]);
        }
        words.push("--".into());
        words
    }
}

/// Shell commands that set a job's variables.
pub fn exports(run: &Run<'_>) -> String {
    let variables = run.env.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain(run.secrets());
    variables.map(|(name, value)| format!("export {name}={}\n", quote(value))).collect()
}

/// The system's program, or Debian's from one of the `kept` folders. If there is none, it is fetched into the first.
/// The bare name is returned if that fails, so that installing it later is enough.
pub async fn find_or_fetch_bwrap(kept: &[PathBuf]) -> PathBuf {
    let search_path = env::var_os("PATH").unwrap_or_default();
    let mut candidates = env::split_paths(&search_path).chain(kept.iter().cloned()).map(|folder| folder.join(PROGRAM));
    let found = match candidates.find(|path| path.is_file()) {
        Some(path) => Ok(path),
        None => fetch(&kept[0]).await,
    };
    found.and_then(|path| Ok(std::path::absolute(path)?)).unwrap_or_else(|error| {
        tracing::warn!("bubblewrap is not installed, and cannot be fetched: {error:#}");
        PROGRAM.into()
    })
}

async fn fetch(folder: &Path) -> anyhow::Result<PathBuf> {
    let archive = debian::archive().await.context("this is no Debian")?;
    files::create_private_folder(folder)?;
    let scratch = tempfile::tempdir_in(std::path::absolute(folder)?)?;
    let package = debian::unpack(&archive.url, &archive.suite, "bubblewrap", scratch.path()).await?;
    let path = folder.join(PROGRAM);
    files::move_durably(&package.join("usr/bin").join(PROGRAM), &path)?;
    Ok(path)
}
