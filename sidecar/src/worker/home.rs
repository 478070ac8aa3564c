//! A worker's folder: its name and identity across restarts, and a folder for each job.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use reach_schemas::{JobId, Name};
use tokio::time::{Instant, sleep};

use crate::host::{self, files};

/// Far longer than the supervisors of a killed worker take to end their jobs.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(60);

pub struct Home {
    pub name: Name,
    pub id: u64,
    pub path: PathBuf,
    /// Held by every supervisor too, so that a successor can tell when the last of them has gone.
    pub runs_lock: File,
    _lock: File,
}

impl Home {
    /// Without a name it takes the host's, or if another worker has that, the host's with a number.
    pub async fn take(workers: &Path, name: Option<Name>) -> anyhow::Result<Self> {
        let host = host::name().split('.').next().unwrap_or_default().to_owned();
        let host = if host.parse::<Name>().is_ok() { host } else { "worker".into() };
        let numbered =
            (1..).filter_map(|number| if number == 1 { host.parse() } else { format!("{host}-{number}").parse() }.ok());
        let names: Vec<Name> = name.map_or_else(|| numbered.take(1000).collect(), |name| vec![name]);
        for name in &names {
            let path = workers.join(name.as_str());
            files::create_private_folder(&path.join("jobs"))?;
            let Some(lock) = files::try_lock(&path.join("worker.lock"))? else { continue };
            let path = path.canonicalize()?;
            let kept =
                fs::read_to_string(path.join("id")).ok().and_then(|text| u64::from_str_radix(text.trim(), 16).ok());
            let id = kept.unwrap_or_else(rand::random);
            files::write_private(&path.join("id"), format!("{id:016x}\n").as_bytes())?;
            return Ok(Self { name: name.clone(), id, runs_lock: outlast_runs(&path).await?, path, _lock: lock });
        }
        anyhow::bail!("a worker named \"{}\" already runs with this folder: give this one another --name", names[0])
    }

    pub fn folder_of(&self, job: JobId) -> PathBuf {
        self.path.join("jobs").join(job.to_string())
    }

    pub fn jobs_with_folders(&self) -> Vec<JobId> {
        let entries = fs::read_dir(self.path.join("jobs")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}

async fn outlast_runs(home: &Path) -> anyhow::Result<File> {
    let (path, deadline) = (home.join("runs.lock"), Instant::now() + PREDECESSOR_PATIENCE);
    loop {
        match files::try_lock(&path)? {
            None if Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
            lock => {
                return lock.with_context(|| {
                    format!("a job of an earlier worker still runs: end whatever holds {}", path.display())
                });
            }
        }
    }
}

/// Also folders that a job has made read-only. That it is already gone is no error.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let folders = walkdir::WalkDir::new(path).into_iter().flatten().filter(|entry| entry.file_type().is_dir());
            folders.for_each(|folder| _ = fs::set_permissions(folder.path(), Permissions::from_mode(0o700)));
            fs::remove_dir_all(path)
        }
        removed => removed,
    }
}
