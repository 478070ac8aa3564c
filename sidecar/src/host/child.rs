//! A child process that cannot outlive this one.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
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

/// The system says "no such file" also of a script whose interpreter is missing.
pub fn why_not_started(command: &std::process::Command, error: &io::Error) -> String {
    let program = command.get_program();
    let first_line = || {
        let file = File::open(command.get_current_dir().unwrap_or(".".as_ref()).join(program)).ok()?;
        let line = String::from_utf8(BufReader::new(file.take(256)).split(b'\n').next()?.ok()?).ok()?;
        (error.kind() == io::ErrorKind::NotFound && program.as_encoded_bytes().contains(&b'/')).then_some(line)
    };
    match first_line().as_deref().and_then(|line| line.strip_prefix("#!")) {
        Some(line) if line.ends_with('\r') => {
            format!("cannot start {program:?}: its lines end in CRLF; save it with LF")
        }
        Some(line) => format!("cannot start {program:?}: its interpreter {:?} is missing", line.trim()),
        None => format!("cannot start {program:?}: {error}"),
    }
}
