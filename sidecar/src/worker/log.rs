//! An attempt's output on its way to the broker. It waits in a file, so that an outage neither stalls nor loses it.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::watch,
    time::sleep,
};

use super::{claim::Claim, mask::Mask};
use crate::{
    bus::insist,
    ledger::{Blob, Purpose},
    work::blocking,
};

/// Of a longer log, this much of the start is kept, and this much of the end.
const LONGEST_START: u64 = 256 << 20;
const LONGEST_END: usize = 4 << 20;

const LARGEST_WRITE: u64 = 2 << 20;

/// A chatty job's output is gathered for this long, so that it does not make a message of every line.
const GATHERING_TIME: Duration = Duration::from_millis(20);

pub struct Log {
    folder: std::path::PathBuf,
    writer: tokio::sync::Mutex<Writer>,
    spooled: watch::Sender<Spooled>,
}

struct Writer {
    mask: Mask,
    /// The last bytes, whether they were spooled or not.
    end: VecDeque<u8>,
    /// How many came after the start was full.
    overflow: u64,
}

#[derive(Clone, Default)]
struct Spooled {
    /// Made at the first byte.
    file: Option<Arc<File>>,
    length: u64,
    is_closed: bool,
}

impl Log {
    pub fn new(folder: &Path, mask: Mask) -> Self {
        let writer = Writer { mask, end: VecDeque::new(), overflow: 0 }.into();
        Self { folder: folder.into(), writer, spooled: Default::default() }
    }

    pub async fn write(&self, bytes: &[u8]) {
        self.take(bytes, false).await;
    }

    /// A line of the worker's own.
    pub async fn note(&self, text: impl std::fmt::Display) {
        let line = format!("[reach] {text}\n");
        let is_in_a_line = self.writer.lock().await.end.back().is_some_and(|last| *last != b'\n');
        self.write(&[&b"\n"[..usize::from(is_in_a_line)], line.as_bytes()].concat()).await;
    }

    /// Takes all that `source` has, and adds its length to `count` as it goes.
    pub async fn copy(&self, mut source: impl AsyncRead + Unpin, count: &mut u64) {
        let mut buffer = Vec::with_capacity(64 << 10);
        while source.read_buf(&mut buffer).await.is_ok_and(|read| read > 0) {
            self.write(&buffer).await;
            *count += buffer.len() as u64;
            buffer.clear();
        }
    }

    async fn take(&self, bytes: &[u8], is_last: bool) {
        let Writer { mask, end, overflow } = &mut *self.writer.lock().await;
        let mut shown = mask.apply(bytes, is_last);
        end.extend(&shown);
        end.drain(..end.len().saturating_sub(LONGEST_END));
        let room = if *overflow > 0 { 0 } else { LONGEST_START - self.spooled.borrow().length };
        *overflow += shown.split_off(shown.len().min(room as usize)).len() as u64;
        let length = shown.len() as u64;
        // With the disk full, the rest is treated like that of a log which is too long.
        if self.spool(shown).await.is_err() {
            *overflow += length;
        }
    }

    async fn spool(&self, bytes: Vec<u8>) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (Spooled { file, length, .. }, folder) = (self.spooled.borrow().clone(), self.folder.clone());
        let longer = blocking(move || {
            let file = file.map_or_else(|| tempfile::tempfile_in(folder).map(Arc::new), Ok)?;
            file.write_all_at(&bytes, length)?;
            io::Result::Ok(Spooled { file: Some(file), length: length + bytes.len() as u64, is_closed: false })
        });
        self.spooled.send_replace(longer.await?);
        Ok(())
    }

    pub async fn close(&self) {
        self.take(&[], true).await;
        self.spooled.send_modify(|spooled| spooled.is_closed = true);
    }

    /// Up to `length` of its last bytes, as text.
    pub async fn end(&self, length: usize) -> String {
        let end = &self.writer.lock().await.end;
        String::from_utf8_lossy(&Vec::from_iter(end.range(end.len().saturating_sub(length)..).copied())).into()
    }

    /// Stores it as it grows, until it is closed. Returns what was stored.
    pub async fn upload(&self, claim: &Claim, mut blob: Blob) -> Blob {
        let (files, job, mut spooled) = (&claim.jobs.files, claim.job().id, self.spooled.subscribe());
        let append = |blob, bytes: Bytes, purpose| async move {
            let writing = || async {
                claim.until_sure().await;
                files.room.check_room(bytes.len(), purpose).await?;
                files.append(job, blob, &bytes).await
            };
            insist("store a job's log", writing).await.ok()
        };
        loop {
            let found = spooled
                .wait_for(|spooled| spooled.is_closed || spooled.length > blob.length)
                .await
                .map(|found| found.clone());
            let Ok(Spooled { file: Some(file), length, is_closed }) = found.map_err(drop) else { break };
            let mut bytes = vec![0; (length - blob.length).min(LARGEST_WRITE) as usize];
            let reading = blocking(move || file.read_exact_at(&mut bytes, blob.length).map(|()| bytes));
            let Some(bytes) = reading.await.ok().filter(|bytes| !bytes.is_empty()) else { break };
            let Some(longer) = append(blob, bytes.into(), Purpose::Run).await else { break };
            blob = longer;
            if blob.length == length && !is_closed {
                tokio::select! {
                    () = sleep(GATHERING_TIME) => {}
                    _ = spooled.wait_for(|spooled| spooled.is_closed) => {}
                }
            }
        }
        let length = spooled.wait_for(|spooled| spooled.is_closed).await.map_or(0, |spooled| spooled.length);
        let rest = self.rest(length - blob.length).await;
        if rest.is_empty() { blob } else { append(blob, rest, Purpose::Result).await.unwrap_or(blob) }
    }

    /// What follows the stored start: the end, and a line about whatever lay between.
    async fn rest(&self, unstored: u64) -> Bytes {
        let Writer { end, overflow, .. } = &*self.writer.lock().await;
        let kept = end.len().min((unstored + overflow) as usize);
        let mut rest = match unstored + overflow - kept as u64 {
            0 => Vec::new(),
            lost => format!("\n[reach] The log is too long to keep whole: {lost} bytes are left out here.\n").into(),
        };
        rest.extend(end.range(end.len() - kept..));
        rest.into()
    }
}
