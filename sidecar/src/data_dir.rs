//! The data folder, through which `reach` commands on one machine find each other.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
};

use anyhow::Context;
use reach_schemas::MeshName;
use serde::{Deserialize, Serialize};

use crate::{
    bus::Broker,
    digest::digest,
    host::{self, files},
    secret::Secret,
    stored,
};

pub struct DataDir(PathBuf);

/// What a running sidecar tells the commands of its user.
#[derive(Serialize, Deserialize)]
pub struct Announcement {
    /// Of plain HTTP.
    pub address: SocketAddr,
    #[serde(default)]
    pub tls_address: Option<SocketAddr>,
    pub loopback_id: u64,
    pub mesh: MeshName,
    /// Started by `reach up`, and not for one agent.
    pub is_shared: bool,
    pub operator_token: Secret,
    pub broker: Broker,
}

/// Keeps an announcement valid. Its lock tells a living sidecar from the leftovers of a killed one.
pub struct Announced {
    path: PathBuf,
    _lock: File,
}

impl Drop for Announced {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// A sidecar's identity across restarts.
pub struct Home {
    /// Lets local commands act as operator, also while they wait out a restart.
    pub operator_token: Secret,
    _lock: Option<File>,
}

impl Home {
    pub fn id(&self) -> u64 {
        digest(&[b"home", self.operator_token.expose().as_bytes()]) as u64
    }
}

impl DataDir {
    pub fn locate(given: Option<PathBuf>) -> anyhow::Result<Self> {
        let data_home = env::var_os("XDG_DATA_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let usual = || Some(data_home.or_else(|| Some(env::home_dir()?.join(".local/share")))?.join("agent-reach"));
        given.or_else(usual).map(Self).context("there is no home folder to keep data in: give --data-dir")
    }

    pub fn path(&self) -> &std::path::Path {
        &self.0
    }

    pub fn server_folder(&self) -> PathBuf {
        self.0.join("nats")
    }

    /// Where fetched programs are kept. Those of the usual data folder serve any other too.
    pub fn program_folders(&self) -> Vec<PathBuf> {
        let usual = Self::locate(None).ok().map(|usual| usual.0).filter(|usual| *usual != self.0);
        [&self.0].into_iter().chain(&usual).map(|folder| folder.join("bin")).collect()
    }

    pub fn worker_folder(&self) -> PathBuf {
        self.0.join("workers")
    }

    pub fn token_folder(&self, mesh: &MeshName) -> PathBuf {
        self.0.join("tokens").join(mesh.as_str())
    }

    pub fn announce(&self, announcement: &Announcement) -> anyhow::Result<Announced> {
        let path = self.created("sidecars")?.join(format!("{}.json", uuid::Uuid::new_v4()));
        Ok(Announced { _lock: files::write_private_locked(&path, &stored::encode(announcement))?, path })
    }

    /// The sidecars that run on this machine, those of `reach up` first.
    pub fn running(&self) -> Vec<Announcement> {
        let paths = fs::read_dir(self.0.join("sidecars")).into_iter().flatten().flatten().map(|entry| entry.path());
        let announcements = paths.filter(|path| path.extension().is_some_and(|ending| ending == "json"));
        let (living, dead): (Vec<_>, Vec<_>) = announcements.partition(|path| files::is_locked(path));
        dead.iter().for_each(|leftover| drop(fs::remove_file(leftover)));
        let mut running: Vec<Announcement> =
            living.iter().filter_map(|path| stored::decode(&fs::read(path).ok()?)).collect();
        running.retain(|sidecar| sidecar.loopback_id == host::loopback_id());
        running.sort_by_key(|sidecar| (!sidecar.is_shared, sidecar.address.port()));
        running
    }

    /// The same for each sidecar that had this folder, mesh and address, unless one of them still runs.
    pub fn home(&self, mesh: &MeshName, address: SocketAddr) -> anyhow::Result<Home> {
        let fresh = Secret::generate("reach_local_");
        let path = self.created("homes")?.join(format!("{mesh}@{address}"));
        let lock = if address.port() == 0 { None } else { files::try_lock(&path)? };
        let Some(mut file) = lock else { return Ok(Home { operator_token: fresh, _lock: None }) };
        let kept = io::read_to_string(&file).with_context(|| format!("cannot read {}", path.display()))?;
        if kept.is_empty() {
            let written = file.write_all(fresh.expose().as_bytes()).and_then(|()| files::sync(&path));
            written.with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Home { operator_token: if kept.is_empty() { fresh } else { kept.as_str().into() }, _lock: Some(file) })
    }

    fn created(&self, folder: &str) -> anyhow::Result<PathBuf> {
        let path = self.0.join(folder);
        files::create_private_folder(&path).map(|()| path)
    }
}
