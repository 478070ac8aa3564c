//! A command under a supervisor process, which ends the command's whole tree when asked or when this process dies.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{Pid, Signal, kill_process_group},
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::Command,
};

use super::supervisor::end_unsupervised;
use crate::work::blocking;

/// The hidden command of `reach` that is the supervisor.
pub const SUPERVISE: &str = "__supervise";

/// Inherited by all that a command starts, by which those can be found without their supervisor.
const MARK: &str = "REACH_RUN";

/// What a supervisor is to do. It gets this on a socket, so that nothing in it shows in a list of processes.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    /// Without one, the supervisor only waits to be stopped.
    pub command: Vec<OsString>,
    /// All of the command's environment.
    pub env: Vec<(OsString, OsString)>,
    pub folder: Option<OsString>,
    /// A lock can be an open folder, through which a confined command would get out.
    pub keeps_locks_to_itself: bool,
    /// Between TERM and KILL.
    pub grace: Duration,
    /// For what is no descendant, such as a container: run at a stop, before the tree is ended.
    pub at_stop: Vec<OsString>,
    /// Run once the tree is dead, however it ended.
    pub at_end: Vec<OsString>,
}

pub struct Streams {
    /// Without one, the command reads nothing.
    pub stdin: Option<OwnedFd>,
    pub stdout: Stdio,
    pub stderr: Stdio,
}

impl Streams {
    pub fn output(stdout: impl Into<Stdio>, stderr: impl Into<Stdio>) -> Self {
        Self { stdin: None, stdout: stdout.into(), stderr: stderr.into() }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Started { pid: i32 },
    Finished(Finish),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Finish {
    /// By itself, with this code as a shell would report it.
    Exited(i32),
    /// It was asked to stop, or its supervisor was. Its own exit code means nothing then.
    Stopped,
    NotStarted(String),
}

impl Plan {
    /// Runs it until the whole tree is dead. `locks` stay locked for as long as any of it lives.
    pub async fn run(
        mut self,
        Streams { stdin, stdout, stderr }: Streams,
        locks: &[&File],
        stop: impl Future<Output = ()>,
    ) -> io::Result<Finish> {
        let mark = format!("{:016x}", rand::random::<u64>());
        self.env.push((MARK.into(), mark.clone().into()));
        let (ours, theirs) = UnixStream::pair()?;
        let input = stdin.as_ref().map(AsRawFd::as_raw_fd);
        let mut supervisor = {
            let inherited = locks
                .iter()
                .map(|lock| lock.try_clone())
                .chain(stdin.map(|stdin| Ok(stdin.into())))
                .collect::<io::Result<Vec<_>>>()?;
            // No other process is started before these are closed: only this thread starts any.
            inherited.iter().try_for_each(|lock| fcntl_setfd(lock, FdFlags::empty()))?;
            let mut command = Command::new(own_program()?);
            command.arg0("reach").arg(SUPERVISE).process_group(0);
            command.stdin(OwnedFd::from(theirs.into_std()?)).stdout(stdout).stderr(stderr).spawn()?
        };
        let (reports, mut orders) = ours.into_split();
        orders.write_all(&[crate::stored::to_json(&(&self, input)), vec![b'\n']].concat()).await?;
        let listening = async {
            let (mut lines, mut group) = (BufReader::new(reports).lines(), None);
            while let Ok(Some(line)) = lines.next_line().await {
                match serde_json::from_str(&line)? {
                    Report::Started { pid } => group = Pid::from_raw(pid),
                    Report::Finished(finish) => return Ok(finish),
                }
            }
            // The supervisor itself was killed.
            group.inspect(|group| _ = kill_process_group(*group, Signal::KILL));
            let helpers = [self.at_stop, self.at_end];
            blocking(move || end_unsupervised(&format!("{MARK}={mark}"), &helpers)).await;
            Ok(Finish::Stopped)
        };
        let stopping = async {
            stop.await;
            drop(orders);
            std::future::pending().await
        };
        let finish = tokio::select! {
            biased;
            finish = listening => finish,
            never = stopping => never,
        };
        supervisor.wait().await.and(finish)
    }
}

/// On Linux, this very program even if its file has been replaced by an upgrade.
fn own_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}
