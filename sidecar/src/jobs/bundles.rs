//! Uploaded folders. Each is checked on its way into the store.

use std::{
    io::{self, BufReader},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt};
use reach_schemas::{Bundle, BundleId, ErrorCode, Result, TaskId};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio_util::io::SyncIoBridge;

use super::{Jobs, Source, archive, belongs_to};
use crate::{
    access::{Principal, Sender},
    bus::BusError,
    digest::digest,
    ledger::{Blob, Purpose},
    stored,
};

/// The names of a bundle's two blobs.
pub(super) const ARCHIVE: u64 = 0xb;
const LABEL: u64 = 0xa;

/// For this long a bundle can be named in a new job. After that it stays only for the open jobs that have it.
pub(super) const USABLE_FOR: Duration = Duration::from_secs(86_400);

/// How much of a stream is gathered for one write.
pub(super) const BATCH: usize = 2 << 20;

/// Written once the whole archive is stored and has passed.
#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    owner: Sender,
    pub source: Source,
    pub content: TaskId,
}

impl Jobs {
    pub async fn upload(&self, owner: Sender, chunks: impl Stream<Item = Result<Bytes>>) -> Result<Bundle> {
        let workers = self.workers().await?;
        if let Some(agent) =
            owner.id.as_ref().filter(|agent| !workers.is_empty() && !workers.iter().any(|worker| worker.allows(agent)))
        {
            return Err(ErrorCode::CallerNotAllowed
                .because(format!("No worker takes jobs from \"{agent}\". Start one with --allow {agent}.")));
        }
        let bundle_id = TaskId(rand::random());
        let uploading = async {
            let (archive, content, files) = self.store_checked(bundle_id, chunks).await?;
            let label = Label {
                owner,
                source: Source { bundle: bundle_id, archive, is_fix: false, is_agents: false },
                content,
            };
            self.files.store().put(&Blob::named(LABEL).key(bundle_id), stored::encode(&label)).await?;
            Ok(Bundle { bundle_id, size: archive.length, files })
        };
        let uploaded = uploading.await;
        if uploaded.is_err() {
            let _ = self.remove_files(bundle_id).await;
        }
        uploaded
    }

    /// Returns the archive, a hash of it, and the number of its files.
    async fn store_checked(
        &self,
        id: BundleId,
        chunks: impl Stream<Item = Result<Bytes>>,
    ) -> Result<(Blob, TaskId, u64)> {
        let (mut to_checker, from_us) = tokio::io::duplex(BATCH);
        let checked = BufReader::with_capacity(256 << 10, SyncIoBridge::new(from_us));
        let checker = tokio::task::spawn_blocking(move || {
            let mut checked = checked;
            let files = archive::read(&mut checked, |_, _| Ok(()))?;
            anyhow::Ok(io::copy(&mut checked, &mut io::sink()).map(|_padding| files)?)
        });
        let (mut chunks, mut hash) = (std::pin::pin!(chunks.fuse()), Context::new(&SHA256));
        let (mut archive, mut batch) = (Blob::named(ARCHIVE), BytesMut::new());
        while !chunks.is_done() {
            batch.extend_from_slice(&chunks.next().await.transpose()?.unwrap_or_default());
            if batch.len() >= BATCH || (chunks.is_done() && !batch.is_empty()) {
                let batch = batch.split().freeze();
                // The checker hangs up at the first fault.
                if to_checker.write_all(&batch).await.is_err() {
                    break;
                }
                hash.update(&batch);
                self.files.room.check_room(batch.len(), Purpose::NewWork).await?;
                archive = self.files.append(id, archive, &batch).await?;
            }
        }
        drop(to_checker);
        let verdict = checker.await.map_err(anyhow::Error::from).flatten();
        let files =
            verdict.map_err(|cause| ErrorCode::BadRequest.because(format!("The bundle is not valid: {cause}.")))?;
        Ok((archive, TaskId(digest(&[hash.finish().as_ref()])), files))
    }

    /// Stores an archive that this program has made, as a bundle that nobody can name.
    pub async fn store_archive(&self, archive: &Bytes, purpose: Purpose) -> Result<Source, BusError> {
        let bundle = TaskId(rand::random());
        self.files.room.check_room(archive.len(), purpose).await?;
        Ok(Source {
            bundle,
            archive: self.files.append(bundle, Blob::named(ARCHIVE), archive).await?,
            is_fix: false,
            is_agents: false,
        })
    }

    pub(super) async fn bundle_for(&self, caller: &Principal, id: BundleId) -> Result<Label> {
        let found = self.files.store().get(&Blob::named(LABEL).key(id)).await?;
        let label = found
            .filter(|found| found.time + USABLE_FOR > self.bus.now())
            .and_then(|found| stored::decode::<Label>(&found.value));
        label.filter(|label| belongs_to(&label.owner, caller)).ok_or_else(|| {
            let message = "There is no such bundle, or it belongs to another caller. A bundle can be used for 24 h after its upload.";
            ErrorCode::NotFound.because(message)
        })
    }

    /// All that a job or a bundle has on the shelf.
    pub(super) async fn remove_files(&self, owner: TaskId) -> Result<(), BusError> {
        self.files.store().purge_key(&format!("{owner}.*")).await
    }
}
