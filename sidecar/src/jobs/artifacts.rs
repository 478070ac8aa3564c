//! The files that a job leaves: all in one blob, one after the other, and a list of them in a second.

use std::{fs::File, os::unix::fs::FileExt, path::Path, sync::Arc};

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt, stream};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use reach_schemas::{Artifact, ArtifactFolder, Artifacts, ErrorCode, JobId, Result, strict::quoted};
use serde::{Deserialize, Serialize};

use super::{AT_ONCE, Job, Jobs, bundles::BATCH};
use crate::{
    bus::{BusError, insist},
    call::{ANSWERS, Body},
    ledger::{Blob, Purpose},
    stored,
    work::sized_work,
};

#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    /// By path.
    files: Vec<Listed>,
    #[serde(default)]
    folders: Vec<ArtifactFolder>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    pub artifact: Artifact,
    /// Where its bytes start. The blob's `length` is that offset.
    start: Option<Blob>,
}

/// A glob also takes all that lies in a folder which it matches. Only `**` crosses a `/`.
pub fn patterns(globs: &[String]) -> Result<GlobSet, String> {
    let mut set = GlobSetBuilder::new();
    for written in globs {
        let glob = written.trim_start_matches("./").trim_end_matches('/');
        for glob in [glob, &format!("{glob}/**")] {
            let built = GlobBuilder::new(glob).literal_separator(true).build();
            set.add(built.map_err(|error| format!("the glob {} is malformed: {}", quoted(written), error.kind()))?);
        }
    }
    set.build().map_err(|error| error.to_string())
}

pub struct ArtifactWriter<'a> {
    jobs: &'a Jobs,
    job: JobId,
    index: Index,
    /// What is stored. Its `first_revision` is that of the latest write, from which a reader finds what follows.
    data: Blob,
    unwritten: BytesMut,
}

impl ArtifactWriter<'_> {
    /// Stores a file. One that cannot be read or finds no room is an error, and is not listed.
    pub async fn add(&mut self, artifact: Artifact, file: &Path) -> anyhow::Result<()> {
        let size = artifact.size;
        insist("store artifacts", || {
            self.jobs.files.room.check_room(self.unwritten.len() + size as usize, Purpose::Run)
        })
        .await?;
        let start = Blob { length: self.data.length + self.unwritten.len() as u64, ..self.data };
        let file = Arc::new(File::open(file)?);
        for offset in (0..size).step_by(BATCH) {
            let (file, mut bytes) = (file.clone(), vec![0; (size - offset).min(BATCH as u64) as usize]);
            let read = sized_work(bytes.len(), move || file.read_exact_at(&mut bytes, offset).map(|()| bytes));
            self.unwritten.extend_from_slice(&read.await?);
            if self.unwritten.len() >= BATCH {
                self.write().await?;
            }
        }
        self.index.files.push(Listed { artifact, start: Some(start) });
        Ok(())
    }

    /// Lists a file that stays where it is.
    pub fn leave(&mut self, path: &str, size: u64, place: String) {
        self.index.files.push(Listed {
            artifact: Artifact { path: path.into(), size, left_at: Some(place), ..Default::default() },
            start: None,
        });
    }

    pub fn add_folders(&mut self, folders: Vec<ArtifactFolder>) {
        self.index.folders.extend(folders);
    }

    async fn write(&mut self) -> Result<(), BusError> {
        let bytes = self.unwritten.split().freeze();
        let written = insist("store artifacts", || self.jobs.files.append_at(self.job, self.data, &bytes)).await;
        let (longer, first_revision) = written.inspect_err(|_| self.unwritten.extend_from_slice(&bytes))?;
        self.data = Blob { first_revision, ..longer };
        Ok(())
    }

    /// The list, for the job's record. `None` if it is empty.
    pub async fn finish(mut self) -> Result<Option<Blob>, BusError> {
        if self.index.files.is_empty() && self.index.folders.is_empty() {
            return Ok(None);
        }
        if !self.unwritten.is_empty() {
            self.write().await?;
        }
        self.index.files.sort_by(|a, b| a.artifact.path.cmp(&b.artifact.path));
        let (index, blob) = (stored::encode(&self.index), Blob::fresh());
        insist("store artifacts", || self.jobs.files.append(self.job, blob, &index)).await.map(Some)
    }
}

impl Jobs {
    pub fn artifact_writer(&self, job: JobId) -> ArtifactWriter<'_> {
        ArtifactWriter { jobs: self, job, index: Index::default(), data: Blob::fresh(), unwritten: BytesMut::new() }
    }

    async fn index_of(&self, job: &Job) -> Result<Arc<Index>> {
        let Some(blob) = job.artifacts else { return Ok(Default::default()) };
        let loading = async {
            let json = self.files.read(job.id, &blob, &ANSWERS).await?;
            let index: Option<Index> = sized_work(json.len(), move || stored::decode(&json)).await;
            let unreadable = || ErrorCode::ResultLost.because("A newer release stored this job's artifacts.");
            Ok(Arc::new(index.ok_or_else(unreadable)?))
        };
        self.last_indexes.get_or_load(blob, loading).await
    }

    /// Those of a sweep's jobs lie in folders named by each job's index.
    pub async fn artifacts(&self, job: &Job) -> Result<Artifacts> {
        let members = self.members(job).await?.into_iter().enumerate();
        let mut jobs = vec![(job.clone(), String::new())];
        jobs.extend(members.filter_map(|(index, member)| Some((member?.value, format!("{index}/")))));
        let load = async |(job, prefix): (Job, String)| self.index_of(&job).await.map(|index| (index, prefix));
        let (mut indexes, mut all) = (stream::iter(jobs).map(load).buffered(AT_ONCE), Artifacts::default());
        while let Some((index, prefix)) = indexes.try_next().await? {
            let prefixed = |path: &String| format!("{prefix}{path}");
            all.artifacts.extend(index.files.iter().map(|Listed { artifact, .. }| Artifact {
                path: prefixed(&artifact.path),
                link_to: artifact.link_to.as_ref().map(prefixed),
                ..artifact.clone()
            }));
            all.folders.extend(index.folders.iter().map(|folder| ArtifactFolder {
                path: prefixed(&folder.path),
                link_to: folder.link_to.as_ref().map(prefixed),
            }));
        }
        Ok(all)
    }

    pub async fn artifact(&self, job: &Job, path: &str) -> Result<Body> {
        let unknown = || ErrorCode::NotFound.because(format!("The job has no artifact {}.", quoted(path)));
        let (job, path) = match path.split_once('/').filter(|_| job.is_sweep()) {
            Some((index, path)) => {
                let member = index.parse().ok().map(|index| job.member_id(index));
                (self.load(member.ok_or_else(unknown)?).await?.ok_or_else(unknown)?.value, path)
            }
            None => (job.clone(), path),
        };
        let files = &self.index_of(&job).await?.files;
        match &files[files.binary_search_by(|listed| listed.artifact.path.as_str().cmp(path)).map_err(|_| unknown())?] {
            Listed { start: Some(start), artifact } => {
                Ok(self.files.open_part(job.id, start, start.length..start.length + artifact.size))
            }
            Listed { artifact, .. } => {
                let place = artifact.left_at.as_deref().unwrap_or_default();
                Err(ErrorCode::NotFound.because(format!("This file was not stored. It is at {place}.")))
            }
        }
    }
}
