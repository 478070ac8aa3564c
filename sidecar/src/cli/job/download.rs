//! `reach job get`: a job's artifacts, saved as it wrote them.

use std::{
    collections::HashSet,
    fs::{self, Permissions},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reach_client::Client;
use reach_schemas::{Artifact, ArtifactFolder, Artifacts, JobId, check_path};

use super::transfer::{BUFFER, progress};
use crate::{cli::output, jobs::patterns};

const DOWNLOADS_AT_ONCE: usize = 8;

/// Where the files go.
struct Destination<'a> {
    folder: &'a Path,
    may_replace: bool,
}

pub async fn download(
    client: &Client,
    id: JobId,
    globs: &[String],
    to: &Path,
    force: bool,
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    let wanted = patterns(globs).map_err(anyhow::Error::msg)?;
    let mut listed = client.artifacts(id).await?;
    listed.artifacts.retain(|artifact| globs.is_empty() || wanted.is_match(&artifact.path));
    listed.folders.retain(|folder| globs.is_empty() || wanted.is_match(&folder.path));
    if listed.artifacts.is_empty() && listed.folders.is_empty() {
        let status = client.job(id).await?.status;
        ensure!(status.is_settled(), "the job is still {}, and has artifacts only once it has ended", status.as_str());
        ensure!(globs.is_empty(), "no artifact matches");
    }
    let kept = Destination { folder: to, may_replace: force }.save_all(client, id, &listed).await?;
    let mut saved = 0;
    for Artifact { path, left_at, .. } in &listed.artifacts {
        match left_at {
            Some(place) => eprintln!("{}", output::plain(&format!("{path} was not stored. It is at {place}"))),
            None => saved += usize::from(!kept.contains(&path.as_str())),
        }
    }
    for path in &kept {
        eprintln!("{} is there already and differs; --force replaces it.", output::plain(path));
    }
    match as_json {
        true => output::json(&listed)?,
        false => eprintln!("Saved {saved} of {} files in {}.", listed.artifacts.len(), to.display()),
    }
    Ok(if kept.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Destination<'_> {
    /// Returns the paths at which something else was found, and has been kept.
    async fn save_all<'a>(&self, client: &Client, id: JobId, listed: &'a Artifacts) -> anyhow::Result<Vec<&'a str>> {
        let stored = || listed.artifacts.iter().filter(|artifact| artifact.left_at.is_none());
        let paths: HashSet<_> = stored().map(|artifact| &artifact.path).collect();
        // A link whose target is not fetched becomes a copy of it.
        let (links, files): (Vec<_>, Vec<_>) =
            stored().partition(|artifact| artifact.link_to.as_ref().is_some_and(|target| paths.contains(target)));
        let bar = progress("Fetching", files.iter().map(|artifact| artifact.size).sum());
        let saving = stream::iter(files).map(|file| self.save(client, id, file, &bar)).buffered(DOWNLOADS_AT_ONCE);
        let mut kept: Vec<_> = saving.try_filter_map(async |kept| Ok(kept)).try_collect().await?;
        // Links come last, so that nothing is written through one.
        let file_links = links.into_iter().map(|link| (&link.path, &link.link_to));
        let folders = listed.folders.iter().map(|ArtifactFolder { path, link_to }| (path, link_to));
        for (path, target) in file_links.chain(folders) {
            let cannot = || format!("cannot write {}", self.folder.join(path).display());
            match target {
                Some(target) if !self.link(path, target).with_context(cannot)? => kept.push(path),
                Some(_) => {}
                None => fs::create_dir_all(self.place_of(path)?).with_context(cannot)?,
            }
        }
        Ok(kept)
    }

    /// Creates the folders that lead to it.
    fn place_of(&self, path: &str) -> anyhow::Result<PathBuf> {
        check_path(path).map_err(anyhow::Error::msg)?;
        let place = self.folder.join(path);
        let parent = place.parent().unwrap_or(self.folder);
        let mut own_folders =
            parent.ancestors().take_while(|folder| *folder != self.folder && folder.starts_with(self.folder));
        ensure!(!own_folders.any(Path::is_symlink), "cannot write {}: it lies behind a link", place.display());
        fs::create_dir_all(parent).with_context(|| format!("cannot write {}", place.display()))?;
        Ok(place)
    }

    /// A file appears whole or not at all. Returns its path if another file was there, and has been kept.
    async fn save<'a>(
        &self,
        client: &Client,
        id: JobId,
        artifact: &'a Artifact,
        bar: &ProgressBar,
    ) -> anyhow::Result<Option<&'a str>> {
        let place = self.place_of(&artifact.path)?;
        let cannot = || format!("cannot write {}", place.display());
        // The umask still applies.
        let permissions = Permissions::from_mode(artifact.mode.map_or(0o666, |mode| mode & 0o777 | 0o400));
        let file = tempfile::Builder::new().permissions(permissions).tempfile_in(place.parent().unwrap_or(self.folder));
        let mut file = file.with_context(cannot)?;
        let mut download = client.artifact(id, &artifact.path).await?;
        while let Some(chunk) = download.next().await? {
            file.write_all(&chunk).with_context(cannot)?;
            bar.inc(chunk.len() as u64);
        }
        if !self.may_replace && place.symlink_metadata().is_ok() {
            return Ok((!have_same_bytes(file.path(), &place).unwrap_or(false)).then_some(&artifact.path));
        }
        if let Some(time) = artifact.modified_at {
            file.as_file().set_modified(time.0).with_context(cannot)?;
        }
        file.persist(&place).with_context(cannot).map(|_| None)
    }

    /// Whether the link is there afterwards.
    fn link(&self, path: &str, target: &str) -> anyhow::Result<bool> {
        check_path(target).map_err(anyhow::Error::msg)?;
        let parent = Path::new(path).parent().unwrap_or(Path::new(""));
        let shared = parent.iter().zip(Path::new(target)).take_while(|(ours, theirs)| ours == theirs).count();
        let climb = parent.iter().skip(shared).map(|_| "..".as_ref());
        let relative: PathBuf = climb.chain(Path::new(target).iter().skip(shared)).collect();
        let relative = if relative.as_os_str().is_empty() { ".".into() } else { relative };
        let place = self.place_of(path)?;
        match place.symlink_metadata() {
            Ok(_) if fs::read_link(&place).is_ok_and(|found| found == relative) => return Ok(true),
            Ok(found) if !self.may_replace || found.is_dir() => return Ok(false),
            Ok(_) => fs::remove_file(&place)?,
            Err(_) => {}
        }
        symlink(relative, place)?;
        Ok(true)
    }
}

fn have_same_bytes(one: &Path, other: &Path) -> io::Result<bool> {
    let open = |path| fs::File::open(path).map(|file| BufReader::with_capacity(BUFFER, file));
    let (mut one, mut other) = (open(one)?, open(other)?);
    loop {
        let (ours, theirs) = (one.fill_buf()?, other.fill_buf()?);
        let length = ours.len().min(theirs.len());
        if length == 0 || ours[..length] != theirs[..length] {
            return Ok(ours.is_empty() && theirs.is_empty());
        }
        [&mut one, &mut other].into_iter().for_each(|file| file.consume(length));
    }
}
