//! Moving a job's bytes: its bundle up, its log and artifacts down.

use std::{
    fs::{self, Permissions},
    io::{self, BufRead, BufReader, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use reach_client::Client;
use reach_schemas::{Artifact, Artifacts, BundleId, JobId, LogsQuery, check_path};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::folder::Folder;
use crate::{cli::output, jobs::patterns, work::blocking};

const BUFFER: usize = 1 << 20;
const DOWNLOADS_AT_ONCE: usize = 8;

/// On stderr, and only if that is a terminal.
fn progress(verb: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {bar:30} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left");
    let bar = ProgressBar::new(total).with_message(verb).with_finish(indicatif::ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or(ProgressStyle::default_bar()))
}

pub async fn upload(client: &Client, folder: Folder) -> anyhow::Result<BundleId> {
    let ((writer, reader), bar) = (tokio::io::duplex(BUFFER), progress("Sending", folder.packed_size()));
    let writer = BufWriter::with_capacity(BUFFER / 4, SyncIoBridge::new(writer));
    let packing = async { blocking(move || folder.pack(writer)).await };
    let chunks = ReaderStream::with_capacity(reader, BUFFER).inspect_ok(move |chunk| bar.inc(chunk.len() as u64));
    let mut sending = std::pin::pin!(client.upload_bundle(reach_client::Body::wrap_stream(chunks)));
    let bundle = tokio::select! {
        biased;
        sent = &mut sending => sent?,
        packed = packing => match packed {
            // The sidecar has refused it, and its answer says why.
            Err(error) if error.root_cause().downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) => return Err(error),
            _ => sending.await?,
        },
    };
    Ok(bundle.bundle_id)
}

pub async fn print_log(client: &Client, id: JobId, query: LogsQuery, to_stderr: bool) -> anyhow::Result<()> {
    let mut log = client.job_log(id, query).await?;
    let mut relay = if to_stderr { output::Relay::to(io::stderr()) } else { output::Relay::to(io::stdout()) };
    while let Some(chunk) = log.next().await? {
        relay.print(&chunk)?;
    }
    Ok(())
}

pub async fn download(
    client: &Client,
    id: JobId,
    globs: &[String],
    to: &Path,
    force: bool,
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    let (wanted, Artifacts { mut artifacts }) =
        (patterns(globs).map_err(anyhow::Error::msg)?, client.artifacts(id).await?);
    artifacts.retain(|artifact| globs.is_empty() || wanted.is_match(&artifact.path));
    if artifacts.is_empty() {
        let status = client.job(id).await?.status;
        ensure!(status.is_settled(), "the job is still {}, and has artifacts only once it has ended", status.as_str());
        ensure!(globs.is_empty(), "no artifact matches");
    }
    let stored = || artifacts.iter().filter(|artifact| artifact.left_at.is_none());
    let bar = progress("Fetching", stored().map(|artifact| artifact.size).sum());
    let saving =
        stream::iter(stored()).map(|artifact| save(client, id, artifact, to, force, &bar)).buffered(DOWNLOADS_AT_ONCE);
    let kept: Vec<_> = saving.try_filter_map(async |kept| Ok(kept)).try_collect().await?;
    drop(bar);
    for Artifact { path, left_at, .. } in &artifacts {
        left_at
            .as_ref()
            .inspect(|place| eprintln!("{}", output::plain(&format!("{path} was not stored. It is at {place}"))));
    }
    kept.iter()
        .for_each(|path| eprintln!("{} is there already and differs; --force replaces it.", output::plain(path)));
    match as_json {
        true => output::json(&Artifacts { artifacts: artifacts.clone() })?,
        false => eprintln!("Saved {} of {} files in {}.", stored().count() - kept.len(), artifacts.len(), to.display()),
    }
    Ok(if kept.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A file appears whole or not at all. Returns its path if another file was there, and has been kept.
async fn save<'a>(
    client: &Client,
    id: JobId,
    artifact: &'a Artifact,
    to: &Path,
    force: bool,
    bar: &ProgressBar,
) -> anyhow::Result<Option<&'a str>> {
    check_path(&artifact.path).map_err(anyhow::Error::msg)?;
    let target = to.join(&artifact.path);
    let (folder, cannot) = (target.parent().unwrap_or(to), || format!("cannot write {}", target.display()));
    fs::create_dir_all(folder).with_context(cannot)?;
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder).with_context(cannot)?;
    let mut download = client.artifact(id, &artifact.path).await?;
    while let Some(chunk) = download.next().await? {
        file.write_all(&chunk).with_context(cannot)?;
        bar.inc(chunk.len() as u64);
    }
    if !force && target.symlink_metadata().is_ok() {
        return Ok((!have_same_bytes(file.path(), &target).unwrap_or(false)).then_some(&artifact.path));
    }
    file.persist(&target).with_context(cannot).map(|_| None)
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
