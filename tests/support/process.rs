use std::{
    fs::{self, File},
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::until;

/// A child process. Its output is kept, and printed if the test fails.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || File::options().append(true).open(log.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        until("the process exits", async || !self.is_running()).await;
        self.child.wait().unwrap()
    }

    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit().await
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    pub fn resident_mib(&self) -> u64 {
        let printed = Command::new("ps").args(["-o", "rss=", "-p", &self.id().to_string()]).output().unwrap();
        String::from_utf8(printed.stdout).unwrap().trim().parse::<u64>().unwrap() / 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            // A crash of nats-server is told at the start of a long trace.
            let start =
                lines.iter().position(|line| line.starts_with("panic:")).unwrap_or(lines.len().saturating_sub(20));
            eprintln!("--- process {} ---\n{}", self.id(), lines[start..lines.len().min(start + 20)].join("\n"));
        }
    }
}
