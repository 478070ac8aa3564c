//! Moving a job's bytes: its bundle up, and its log down.

use std::io::{self, BufWriter};

use futures_util::TryStreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use reach_client::Client;
use reach_schemas::{BundleId, JobId, LogsQuery};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::folder::Folder;
use crate::{cli::output, work::blocking};

pub const BUFFER: usize = 1 << 20;

/// On stderr, and only if that is a terminal.
pub fn progress(verb: &'static str, total: u64) -> ProgressBar {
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
