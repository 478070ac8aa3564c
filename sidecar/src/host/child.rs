//! A child process that cannot outlive this one.

use std::{
    io,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{process::Command, time::timeout};

/// Waits for its input to close, which happens however this process dies, then ends the group `$0`.
const WATCHDOG: &str = r#"read -r _; kill -s TERM -- "-$0" && sleep 5 && kill -s KILL -- "-$0""#;

/// A child in a process group of its own, so that Ctrl-C reaches only us and stopping reaches all it started.
pub struct Child {
    process: tokio::process::Child,
    group: Pid,
    _watchdog: tokio::process::Child,
}

impl Child {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let process = command.process_group(0).kill_on_drop(true).spawn()?;
        let group = process.id().and_then(|id| Pid::from_raw(id as i32)).ok_or(io::ErrorKind::NotFound)?;
        let watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG, &group.as_raw_nonzero().to_string()])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { process, group, _watchdog: watchdog })
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.process.wait().await
    }

    /// Asks the group to end, and kills what is left once the child has exited or `grace` has passed.
    pub async fn stop(mut self, grace: Duration) {
        let _ = kill_process_group(self.group, Signal::TERM);
        let _ = timeout(grace, self.process.wait()).await;
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = kill_process_group(self.group, Signal::KILL);
    }
}
