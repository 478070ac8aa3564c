//! An agent that is a command: one run for each call, with the payload on stdin and the reply on stdout.

use std::{
    ffi::OsString,
    fs::{File, TryLockError},
    io,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, header, request::Parts};
use parking_lot::Mutex;
use reach_schemas::{AgentId, Delivered, ErrorCode, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::unix::pipe,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    call::{Answer, AnswerHead, Body, agent_error},
    host::{Finish, Plan, Streams},
    retry::Backoff,
    work::sized_work,
};

/// Output is held back for this long, so that a command which fails at once answers with an error and not a stream.
const STREAM_AFTER: Duration = Duration::from_millis(50);
const CHUNK: usize = 256 << 10;
const STDERR_KEPT: usize = 4096;
const KILL_AFTER: Duration = Duration::from_secs(3);

pub struct CommandAgent {
    id: AgentId,
    words: Vec<OsString>,
    pub folder: PathBuf,
    /// Its runs lock the folder, which a second `reach run` may serve too.
    is_own_folder: bool,
    env: Vec<(OsString, OsString)>,
    /// For each run: that it is to stop, and that its processes are gone.
    runs: Mutex<Vec<(CancellationToken, CancellationToken)>>,
}

/// Dropping it ends the command's whole tree.
struct Run {
    stdout: pipe::Receiver,
    /// `None` for a success.
    failure: JoinHandle<Result<Option<Bytes>>>,
    _stop: DropGuard,
}

/// `start` may end within a character.
fn head(status: u16, start: &[u8]) -> AnswerHead {
    let is_binary = str::from_utf8(start).is_err_and(|fault| fault.error_len().is_some());
    let label = if is_binary { "application/octet-stream" } else { "text/plain; charset=utf-8" };
    AnswerHead { status, content_type: Some(label.into()), retry_after: None }
}

fn lost(cause: impl std::fmt::Display) -> reach_schemas::Error {
    ErrorCode::ConnectionLost
        .because(format!("The agent's command was cut short: {cause}."))
        .delivered(Delivered::Unknown)
}

/// `Reach-Sender` becomes `REACH_SENDER`, and so on.
fn variables(headers: &HeaderMap) -> impl Iterator<Item = (OsString, OsString)> {
    headers.iter().filter(|(name, _)| **name != header::CONTENT_LENGTH).filter_map(|(name, value)| {
        let name = name.as_str().trim_start_matches("reach-").replace('-', "_").to_uppercase();
        Some((if name == "TRACEPARENT" { name } else { format!("REACH_{name}") }.into(), value.to_str().ok()?.into()))
    })
}

impl CommandAgent {
    pub fn new(
        id: AgentId,
        words: Vec<OsString>,
        folder: PathBuf,
        is_own_folder: bool,
        env: Vec<(OsString, OsString)>,
    ) -> Arc<Self> {
        Arc::new(Self { id, words, folder, is_own_folder, env, runs: Mutex::default() })
    }

    /// `request` is what an HTTP agent would get.
    pub async fn answer(&self, request: Request<Bytes>) -> Result<Answer> {
        let (Parts { headers, .. }, payload) = request.into_parts();
        // Its slot is free as soon as a run is stopped, but the next must not meet it in the folder.
        let dying: Vec<_> =
            self.runs.lock().iter().filter(|(stop, _)| stop.is_cancelled()).map(|(_, gone)| gone.clone()).collect();
        for gone in dying {
            gone.cancelled().await;
        }
        let is_json = headers.get(header::CONTENT_TYPE).is_none_or(|label| !label.as_bytes().starts_with(b"text/"));
        let input = sized_work(payload.len(), move || {
            serde_json::from_slice::<String>(&payload).ok().filter(|_| is_json).map_or(payload, Bytes::from)
        });
        let unstarted = |error| ErrorCode::AgentUnreachable.because(format!("its command cannot be started ({error})"));
        let mut run = self.start(&headers, input.await, self.lock_folder().await).map_err(unstarted)?;

        let mut start = Vec::with_capacity(4096);
        let mut is_over = run.stdout.read_buf(&mut start).await.map_err(lost)? == 0;
        let until = Instant::now() + STREAM_AFTER;
        while !is_over
            && start.len() < CHUNK
            && let Ok(read) = timeout_at(until, run.stdout.read_buf(&mut start)).await
        {
            is_over = read.map_err(lost)? == 0;
        }
        if is_over {
            let (status, body) = run.failure.await.map_err(lost)??.map_or((200, start.into()), |said| (500, said));
            return Ok(Answer { head: head(status, &body), body: Body::Whole(body) });
        }
        let rest = stream::try_unfold((run, self.id.clone()), |(mut run, id)| async move {
            let mut chunk = Vec::with_capacity(64 << 10);
            if run.stdout.read_buf(&mut chunk).await.map_err(lost)? > 0 {
                return Ok(Some((chunk.into(), (run, id))));
            }
            run.failure.await.map_err(lost)??.map_or(Ok(None), |said| Err(agent_error(&id, &head(500, &said), &said)))
        });
        Ok(Answer { head: head(200, &start), body: Body::streamed(None, stream::iter([Ok(start.into())]).chain(rest)) })
    }

    /// `None` also where the file system cannot lock a folder.
    async fn lock_folder(&self) -> Option<File> {
        let folder = File::open(&self.folder).ok().filter(|_| self.is_own_folder)?;
        let mut backoff = Backoff::up_to(Duration::from_millis(200));
        while let Err(TryLockError::WouldBlock) = folder.try_lock() {
            sleep(backoff.next_delay()).await;
        }
        Some(folder)
    }

    fn start(&self, headers: &HeaderMap, input: Bytes, lock: Option<File>) -> io::Result<Run> {
        let (mut to_stdin, stdin) = pipe::pipe()?;
        let ((stdout, from_stdout), (stderr, mut from_stderr)) = (pipe::pipe()?, pipe::pipe()?);
        let streams = Streams {
            stdin: Some(stdin.into_blocking_fd()?),
            stdout: stdout.into_blocking_fd()?.into(),
            stderr: stderr.into_blocking_fd()?.into(),
        };
        let env = self.env.iter().cloned().chain(variables(headers)).collect();
        let plan = Plan {
            command: self.words.clone(),
            env,
            folder: Some(self.folder.clone().into()),
            grace: KILL_AFTER,
            ..Default::default()
        };
        let (stop, gone) = (CancellationToken::new(), CancellationToken::new());
        let mut runs = self.runs.lock();
        runs.retain(|(_, gone)| !gone.is_cancelled());
        runs.push((stop.clone(), gone.clone()));
        let _stop = stop.clone().drop_guard();
        let failure = tokio::spawn(async move {
            let _held = (lock, gone.drop_guard());
            // A command need not read its input.
            let feeding = async move { to_stdin.write_all(&input).await };
            let listening = async {
                let mut said = Vec::with_capacity(2 * STDERR_KEPT);
                while from_stderr.read_buf(&mut said).await.is_ok_and(|read| read > 0) {
                    said.drain(..said.len().saturating_sub(STDERR_KEPT));
                }
                String::from_utf8_lossy(&said).trim().to_owned()
            };
            let (finish, said, _) = tokio::join!(plan.run(streams, &[], stop.cancelled()), listening, feeding);
            match finish.map_err(lost)? {
                Finish::Exited(0) => Ok(None),
                Finish::Exited(code) => Ok(Some(format!("{said}\n(exit code {code})").trim_start().to_owned().into())),
                Finish::NotStarted(cause) => Ok(Some(cause.into())),
                Finish::Stopped => Err(lost("it was stopped")),
            }
        });
        Ok(Run { stdout: from_stdout, failure, _stop })
    }
}
