//! What a worker is told at its start.

use std::{collections::BTreeMap, ffi::OsString, path::PathBuf, str::FromStr, time::Duration};

use reach_schemas::{CallerPattern, Name, SandboxKind};

use super::{GpuChoice, Home, sandbox::Confinement};
use crate::secret::Secret;

pub struct Settings {
    pub queues: Vec<Name>,
    /// Default: one for each core and each card.
    pub slots: Option<usize>,
    pub cores: usize,
    /// Of this machine.
    pub gpus: GpuChoice,
    /// The first is for jobs that name none.
    pub sandboxes: Vec<SandboxKind>,
    pub servers: Vec<Server>,
    pub ssh_config: Option<PathBuf>,
    pub allow: Vec<CallerPattern>,
    /// Agents' jobs run with all the rights of their user.
    pub unconfined: bool,
    pub bwrap: PathBuf,
    /// What confined jobs must not see of this machine, beside the user's home and the workers' folders.
    pub hidden: Vec<PathBuf>,
    pub mounts: BTreeMap<Name, Mount>,
    pub profiles: BTreeMap<Name, PathBuf>,
    pub secrets: BTreeMap<Name, Secret>,
    /// The worker's own environment, without the mesh's credentials.
    pub own_env: Vec<(OsString, OsString)>,
    /// What local jobs get of it.
    pub inherited: Vec<(OsString, OsString)>,
    pub image: String,
    pub timeout: Option<Duration>,
    pub lease: Duration,
    pub kill_after: Duration,
    pub lock_folder: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Mount {
    pub path: PathBuf,
    pub is_read_only: bool,
    /// A file system was mounted there when the worker started. Without it, the folder would be there but empty.
    pub is_mount_point: bool,
}

/// A host to run jobs on over SSH.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Server {
    pub name: String,
    pub host: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub key_file: Option<PathBuf>,
    pub gpus: Option<Vec<String>>,
}

impl Settings {
    /// On this machine.
    pub(super) fn confinement(&self, home: &Home) -> Confinement {
        let all_workers = home.path.parent().unwrap_or(&home.path);
        let mut hidden = [&self.hidden[..], &[all_workers.into()]].concat();
        hidden.sort();
        Confinement {
            bwrap: self.bwrap.clone(),
            hidden,
            homes: home.path.join("homes"),
            caches: home.path.join("environments"),
        }
    }
}

impl Mount {
    pub fn prelude_step(&self) -> (&'static str, &std::path::Path) {
        (if self.is_read_only { "read-only" } else { "mount" }, &self.path)
    }
}

impl FromStr for Mount {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = text.strip_suffix(":ro").or(text.strip_suffix(":rw")).unwrap_or(text);
        Ok(Self { path: path.into(), is_read_only: text.ends_with(":ro"), is_mount_point: false })
    }
}

impl FromStr for Server {
    type Err = &'static str;

    /// `[USER@]HOST[:PORT]`
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = text.strip_prefix("ssh://").unwrap_or(text);
        let (user, address) =
            address.rsplit_once('@').map_or((None, address), |(user, address)| (Some(user.into()), address));
        let (host, port) = match address.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'))
        {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| "give [USER@]HOST[:PORT]")?)),
            None => (address, None),
        };
        Ok(Self { name: text.into(), host: host.trim_matches(['[', ']']).into(), port, user, ..Default::default() })
    }
}
