//! The nats-server program: finding one that is new enough, and fetching one when there is none.

mod release;

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use clap::builder::FalseyValueParser;
use tokio::{process::Command, time::sleep};
use url::Url;

use crate::{
    bus::ServerVersion,
    host::{debian, files},
};

const NAME: &str = "nats-server";

/// The first with nats-server 2.15.
const DEBIAN_SUITE: &str = "forky";

const OTHER_WAYS: &str = "name a program of version 2.10 or newer with --nats-server PATH, \
    or use a running server with --nats URL";

/// Where the program comes from.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The nats-server program")]
pub struct ProgramOptions {
    /// The program to run [default: the newest on this machine, or one that is fetched]
    #[arg(long = "nats-server", env = "REACH_NATS_SERVER", value_name = "PATH")]
    given: Option<PathBuf>,
    /// Fetch one even if this machine has one that is new enough
    #[arg(long = "fetch-nats", env = "REACH_FETCH_NATS", value_parser = FalseyValueParser::new())]
    must_fetch: bool,
    /// On Debian, the suite to fetch it from
    #[arg(long, env = "REACH_DEBIAN_SUITE", value_name = "NAME", default_value = DEBIAN_SUITE)]
    debian_suite: String,
    /// Fetch the makers' release from this copy of their downloads
    #[arg(long = "nats-mirror", env = "REACH_NATS_MIRROR", value_name = "URL")]
    mirror: Option<Url>,
    /// The checksum of the mirror's archive, if it is a build of your own
    #[arg(long = "nats-sha256", env = "REACH_NATS_SHA256", value_name = "HEX", requires = "mirror")]
    sha256: Option<String>,
}

pub struct Program {
    pub path: PathBuf,
    pub version: ServerVersion,
}

impl Program {
    async fn at(path: PathBuf) -> anyhow::Result<Self> {
        let output = Command::new(&path).arg("--version").output().await;
        let output = output.with_context(|| format!("cannot run {}", path.display()))?;
        let version = ServerVersion::parse(&String::from_utf8_lossy(&output.stdout)).with_context(|| {
            format!("{} prints no version. {}", path.display(), String::from_utf8_lossy(&output.stderr).trim())
        })?;
        version.check().with_context(|| format!("{} is too old", path.display()))?;
        Ok(Self { path, version })
    }
}

impl ProgramOptions {
    /// The program that was named, else the newest on this machine. Earlier downloads lie in the `kept` folders.
    pub async fn find(&self, kept: &[PathBuf]) -> anyhow::Result<Option<Program>> {
        if let Some(path) = &self.given {
            let program = Program::at(path.clone()).await;
            return program.map(Some).context("--nats-server cannot be used; leave it out to have a server fetched");
        }
        let search_path = env::var_os("PATH").unwrap_or_default();
        // Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
        let folders = kept.iter().cloned().chain(env::split_paths(&search_path)).chain(["/usr/sbin".into()]);
        let mut newest: Option<Program> = None;
        for path in folders.map(|folder| folder.join(NAME)).filter(|path| path.is_file()) {
            let Ok(program) = Program::at(path).await else { continue };
            if newest.as_ref().is_none_or(|newest| newest.version < program.version) {
                newest = Some(program);
            }
        }
        Ok(newest)
    }

    /// As [`Self::find`]. If there is none, one is fetched into the first of the `kept` folders.
    pub async fn find_or_fetch(&self, kept: &[PathBuf]) -> anyhow::Result<Program> {
        let may_use_found = !self.must_fetch || self.given.is_some() || !cfg!(target_os = "linux");
        if may_use_found && let Some(program) = self.find(kept).await? {
            return Ok(program);
        }
        if !cfg!(target_os = "linux") {
            bail!("there is no nats-server 2.10 or newer here. Run `brew install nats-server`, {OTHER_WAYS}");
        }
        let folder = &kept[0];
        files::create_private_folder(folder)?;
        let _lock = loop {
            match files::try_lock(&folder.join("download.lock"))? {
                Some(lock) => break lock,
                None => sleep(Duration::from_millis(100)).await,
            }
        };
        // Another process may have fetched it while this one waited for the lock.
        if may_use_found && let Some(program) = self.find(kept).await? {
            return Ok(program);
        }
        // A fixed name, so that what an interrupted download left is removed by the next.
        let scratch = std::path::absolute(folder.join("download"))?;
        let _ = fs::remove_dir_all(&scratch);
        files::create_private_folder(&scratch)?;
        let installed = self.install(&scratch, folder.join(NAME)).await;
        let _ = fs::remove_dir_all(&scratch);
        installed.map_err(|error| {
            anyhow::anyhow!(
                "cannot fetch nats-server: {error:#}\nCheck the network and run `reach setup`, {OTHER_WAYS}"
            )
        })
    }

    async fn install(&self, scratch: &Path, path: PathBuf) -> anyhow::Result<Program> {
        let archive = if self.mirror.is_none() { debian::archive().await } else { None };
        ensure!(archive.is_some() || self.debian_suite == DEBIAN_SUITE, "--debian-suite needs Debian 12 or newer");
        let fetched = match archive {
            Some(archive) => {
                debian::unpack(&archive.url, &self.debian_suite, NAME, scratch).await?.join("usr/sbin").join(NAME)
            }
            None => release::fetch(self.mirror.as_ref(), self.sha256.as_deref(), scratch).await?,
        };
        ensure!(fetched.is_file(), "the download holds no {NAME}");
        fs::set_permissions(&fetched, fs::Permissions::from_mode(0o755))?;
        let version = Program::at(fetched.clone()).await?.version;
        files::move_durably(&fetched, &path)?;
        eprintln!("Kept nats-server {version} as {}.", path.display());
        Ok(Program { path, version })
    }
}
