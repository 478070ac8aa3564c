//! The supervisor process. It starts one command, and does not exit while anything that came of it lives.

use std::{
    ffi::OsString,
    io,
    os::{
        fd::AsFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use foldhash::HashMap;
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, test_kill_process_group, wait,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    signal::unix::{self, SignalKind, signal},
    time::{Instant, timeout},
};

use super::{
    supervised::{Finish, Plan, Report},
    why_not_started,
};
use crate::stored::to_json;

/// What a finished command leaves behind gets no longer than this to end by itself.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);

/// As a shell would report it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

/// Its standard input is a socket: first the plan, then nothing until it closes, which means stop.
pub async fn supervise() -> io::Result<()> {
    // Its variables, which the helpers need, are the worker's, credentials included.
    super::hide_from_own_user();
    super::lineage::mark_descendants();
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let (orders, mut reports) = UnixStream::from_std(socket)?.into_split();
    let mut orders = BufReader::new(orders).lines();
    let Some(plan) = orders.next_line().await? else { return Ok(()) };
    let (plan, input): (Plan, Option<i32>) = serde_json::from_str(&plan)?;
    // Orphans then become our children, whatever session they have made for themselves.
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut tree = Tree { exits: signal(SignalKind::child())?, root: None, status: None };
    let mut report = async |report| _ = reports.write_all(&[to_json(&report), vec![b'\n']].concat()).await;

    if let Some(mut command) = command_of(&plan.command) {
        if let Some(inherited) = input {
            command.stdin(std::fs::File::open(format!("/dev/fd/{inherited}"))?);
        }
        if plan.keeps_locks_to_itself {
            close_fds::set_fds_cloexec(3, &[]);
        }
        plan.folder.as_ref().inspect(|folder| _ = command.current_dir(folder));
        match command.env_clear().envs(plan.env).process_group(0).spawn() {
            Ok(child) => tree.root = Some(Pid::from_child(&child)),
            Err(error) => {
                let cause = why_not_started(&command, &error);
                report(Report::Finished(Finish::NotStarted(cause))).await;
                return Ok(());
            }
        }
        report(Report::Started { pid: Pid::as_raw(tree.root) }).await;
    }
    let exited = tokio::select! {
        biased;
        _ = terminate.recv() => None,
        _ = interrupt.recv() => None,
        _ = orders.next_line() => None,
        status = tree.until_root_exits() => Some(status),
    };
    if exited.is_none() {
        run_helper(&plan.at_stop);
    }
    tree.end(if exited.is_some() { LEFTOVER_GRACE.min(plan.grace) } else { plan.grace }).await;
    run_helper(&plan.at_end);
    report(Report::Finished(exited.map_or(Finish::Stopped, |status| Finish::Exited(exit_code(status))))).await;
    Ok(())
}

fn command_of(words: &[OsString]) -> Option<Command> {
    let mut command = Command::new(words.first()?);
    command.args(&words[1..]).stdin(Stdio::null());
    Some(command)
}

fn run_helper(words: &[OsString]) {
    command_of(words).map(|mut helper| helper.stdout(Stdio::null()).stderr(Stdio::null()).status());
}

/// Does for a supervisor that was killed what can still be done. `mark` is a variable that its command was given.
pub(super) fn end_unsupervised(mark: &str, helpers: &[Vec<OsString>]) {
    helpers.iter().for_each(|helper| run_helper(helper));
    let is_marked = |pid: &Pid| {
        std::fs::read(format!("/proc/{pid}/environ"))
            .is_ok_and(|all| all.split(|byte| *byte == 0).any(|entry| entry == mark.as_bytes()))
    };
    while processes().filter(is_marked).filter(|pid| kill_process(*pid, Signal::KILL).is_ok()).count() > 0 {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Empty where there is no /proc.
fn processes() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

struct Tree {
    exits: unix::Signal,
    /// The command, which leads a process group.
    root: Option<Pid>,
    status: Option<ExitStatus>,
}

impl Tree {
    /// Collects the children that have exited, and says whether anything still lives.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if Some(pid) == self.root => {
                    self.status = Some(ExitStatus::from_raw(status.as_raw()))
                }
                Ok(Some(_)) => {}
                Ok(None) => return true,
                // Elsewhere orphans are not ours, and only the group can be followed.
                Err(_) => {
                    return !cfg!(target_os = "linux")
                        && self.root.is_some_and(|root| test_kill_process_group(root).is_ok());
                }
            }
        }
    }

    async fn until_root_exits(&mut self) -> ExitStatus {
        loop {
            self.reap();
            match self.status {
                Some(status) => return status,
                None => drop(self.exits.recv().await),
            }
        }
    }

    async fn end(&mut self, grace: Duration) {
        let (deadline, mut was_asked) = (Instant::now() + grace, false);
        while self.reap() {
            if !std::mem::replace(&mut was_asked, true) {
                // A stopped process would not see the TERM.
                [Signal::TERM, Signal::CONT].into_iter().for_each(|signal| self.signal(signal));
            } else if Instant::now() >= deadline {
                self.signal(Signal::KILL);
            }
            let _ = timeout(Duration::from_millis(50), self.exits.recv()).await;
        }
    }

    /// Each process gets it once: many take a second TERM as the order to skip their clean-up.
    fn signal(&self, signal: Signal) {
        self.root.inspect(|root| _ = kill_process_group(*root, signal));
        let strays = descendants().into_iter().filter(|(_, group)| Some(*group) != self.root);
        strays.for_each(|(pid, _)| _ = kill_process(pid, signal));
    }
}

/// Each with its process group.
fn descendants() -> Vec<(Pid, Pid)> {
    let read = |own: Pid| {
        let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
        let stat = std::fs::read(format!("/proc/{own}/stat")).ok()?;
        // After the name, which can hold anything, come the state, the parent and the group.
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(1);
        Some((pid(fields.next()?)?, (own, pid(fields.next()?)?)))
    };
    let mut children = HashMap::<_, Vec<_>>::default();
    for (parent, child) in processes().filter_map(read) {
        children.entry(parent).or_default().push(child);
    }
    let (mut found, mut visited) = (children.remove(&getpid()).unwrap_or_default(), 0);
    while let Some((parent, _)) = found.get(visited) {
        found.extend(children.remove(parent).unwrap_or_default());
        visited += 1;
    }
    found
}
