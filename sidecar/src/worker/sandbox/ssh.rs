//! Running a job on another host through the system's `ssh`. The job is detached there, and only followed from here.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use foldhash::HashMap;
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use reach_schemas::{Gpu, GpuState, JobId, LARGEST_FILE};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdout, Command},
    time::{sleep, timeout},
};
use tokio_util::io::SyncIoBridge;

use super::{Confinement, ENVIRONMENT, Environments, Exit, INHERITED, Run, Sandbox, TMP, confine, quote, words};
use crate::{
    bus::log_retry,
    host::{Plan, Streams, lineage},
    jobs::archive,
    retry::Backoff,
    work::blocking,
    worker::{
        claim::{Halt, Signals},
        gpus::{self, Found, GpuChoice},
        outputs::{Left, Outputs, WORK, files_in},
        settings::{Server, Settings},
    },
};

const REMOTE_SCRIPT: &str = include_str!("remote.sh");

/// What `ssh` exits with when the connection fails, and the remote script when it is to be asked again.
const TRY_AGAIN: i32 = 255;

/// A job that has not started yet is better off elsewhere after this long.
const START_PATIENCE: Duration = Duration::from_secs(30);

/// How long a run that is to stop waits for a host that is away. It is then stopped when the host is next reached.
const STOP_PATIENCE: Duration = Duration::from_secs(120);
const FETCH_PATIENCE: Duration = Duration::from_secs(3600);

pub struct Ssh {
    pub server: Server,
    /// The command up to the host.
    ssh: Vec<OsString>,
    /// This worker's folder there, relative to the user's home.
    root: String,
    lock_folder: String,
    grace: u64,
    /// Runs that could not be stopped yet.
    unstopped: parking_lot::Mutex<Vec<String>>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Connection(String),
    #[error("{0}")]
    Remote(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Remote(format!("cannot run `ssh`: {error}"))
    }
}

async fn read_all(source: Option<impl AsyncRead + Unpin>, limit: u64) -> Vec<u8> {
    let mut all = Vec::new();
    if let Some(mut source) = source {
        let _ = (&mut source).take(limit).read_to_end(&mut all).await;
        let _ = tokio::io::copy(&mut source, &mut tokio::io::sink()).await;
    }
    all
}

/// Takes the remote command's own output.
fn output_of(ssh: &mut Child) -> impl Future<Output = Option<BufReader<ChildStdout>>> + use<> {
    let output = ssh.stdout.take();
    async {
        let mut output = BufReader::new(output?);
        output.read_until(0, &mut Vec::new()).await.ok().map(|_| output)
    }
}

/// What it printed, unless the caller has taken that stream.
async fn finish(mut ssh: Child) -> Result<Vec<u8>, Failure> {
    drop(ssh.stdin.take());
    let output = output_of(&mut ssh).then(|output| read_all(output, 256 << 20));
    let (printed, said) = tokio::join!(output, read_all(ssh.stderr.take(), 4096));
    let said = String::from_utf8_lossy(&said).trim_start_matches('.').split_whitespace().collect::<Vec<_>>().join(" ");
    match ssh.wait().await?.code() {
        Some(0) => Ok(printed),
        Some(TRY_AGAIN) | None => Err(Failure::Connection(said)),
        Some(_) => Err(Failure::Remote(said)),
    }
}

/// Repeats `action` while it is the connection that fails, until `enough`.
async fn persist<T, F: Future<Output = Result<T, Failure>>>(
    action: impl Fn() -> F,
    enough: impl Future<Output = ()>,
) -> Result<T, Failure> {
    let (mut backoff, mut enough) = (Backoff::up_to(Duration::from_secs(2)), std::pin::pin!(enough));
    loop {
        match action().await {
            Err(Failure::Connection(cause)) => {
                log_retry("reach an SSH host", &cause);
                tokio::select! {
                    biased;
                    () = &mut enough => return Err(Failure::Connection(cause)),
                    () = sleep(backoff.next_delay()) => {}
                }
            }
            outcome => return outcome,
        }
    }
}

impl Ssh {
    pub fn new(server: Server, worker_id: u64, settings: &Settings) -> Self {
        let mut ssh = words(["ssh", "-T", "-x", "-a"]);
        let options = [
            "BatchMode=yes",
            "StrictHostKeyChecking=yes",
            "ConnectTimeout=10",
            "ServerAliveInterval=5",
            "ServerAliveCountMax=3",
        ];
        let of_the_users_logins = ["ClearAllForwardings=yes", "RemoteCommand=none"];
        ssh.extend(options.iter().chain(&of_the_users_logins).flat_map(|option| words(["-o", option])));
        let flags = [
            ("-F", settings.ssh_config.clone().map(OsString::from)),
            ("-p", server.port.map(|port| port.to_string().into())),
            ("-l", server.user.clone().map(Into::into)),
            ("-i", server.key_file.clone().map(Into::into)),
        ];
        ssh.extend(flags.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten());
        ssh.extend(words(["--", &server.host]));
        Self {
            server,
            ssh,
            root: format!(".agent-reach/{worker_id:016x}"),
            lock_folder: settings.lock_folder.to_string_lossy().into(),
            grace: settings.kill_after.as_secs(),
            unstopped: Default::default(),
        }
    }

    /// Its output starts with a NUL, which tells it from whatever the user's login scripts print.
    fn command(&self, script: &str) -> Vec<OsString> {
        [self.ssh.clone(), vec![format!("sh -c {}", quote(&format!("printf '\\0'; {script}"))).into()]].concat()
    }

    fn spawn(&self, script: &str) -> io::Result<Child> {
        let words = self.command(script);
        let mut ssh = Command::new(&words[0]);
        ssh.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        ssh.process_group(0).kill_on_drop(true).spawn()
    }

    async fn ask(&self, script: &str, input: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut ssh = self.spawn(script)?;
        let feeding = ssh.stdin.take().map(|mut stdin| async move { stdin.write_all(input).await });
        tokio::join!(OptionFuture::from(feeding), finish(ssh)).1
    }

    fn action(&self, job: JobId, arguments: &str) -> String {
        format!("cd {}/{job} && exec sh remote.sh {arguments}", self.root)
    }

    /// Stops all that an earlier run of this worker left running there.
    pub async fn sweep(&self) -> anyhow::Result<()> {
        let each =
            r#"[ ! -d "$run" ] || [ -e "$run/end" ] || (cd "${run%/*}" && sh remote.sh stop "${run##*/run-}" 2)"#;
        Ok(self.ask(&format!("for run in {}/*/run-*; do {each}; done", self.root), &[]).await.map(drop)?)
    }

    pub async fn detect(&self) -> anyhow::Result<Found> {
        let unstopped: String = self.unstopped.lock().iter().map(|stop| format!("({stop})\n")).collect();
        let locks = format!("{}/{}*", quote(&self.lock_folder), gpus::LOCK_PREFIX);
        let held = format!(
            r#"for lock in {locks}; do [ ! -d "$lock" ] || flock -n "$lock" true 2>/dev/null || [ $? != 1 ] || echo "$lock"; done"#
        );
        let printed = self.ask("exec sh -s", [&unstopped, gpus::DETECT, &held].concat().as_bytes()).await?;
        self.unstopped.lock().retain(|stop| !unstopped.contains(stop));
        let printed = String::from_utf8_lossy(&printed);
        let mut found = gpus::parse(&printed, &self.server.gpus.clone().map(GpuChoice::Named).unwrap_or_default());
        let is_locked = |card: &&mut Gpu| printed.lines().any(|line| line.ends_with(&gpus::lock_name(&card.uuid)));
        found.cards.iter_mut().filter(is_locked).for_each(|card| card.state = GpuState::InUse);
        Ok(found)
    }

    /// Runs a command in this worker's folder there. The error has what it printed, if it ran and failed.
    pub async fn check(&self, command: &[String]) -> Result<(), String> {
        let command: Vec<_> = command.iter().map(|word| quote(word)).collect();
        let script =
            format!("{{ (umask 077; mkdir -p {0}) && cd {0} && {1}; }} >&2 || exit 1", self.root, command.join(" "));
        match self.ask(&script, &[]).await {
            Err(Failure::Remote(said)) => Err(said),
            // That a host is away shows in its readings.
            _ => Ok(()),
        }
    }

    async fn upload(&self, run: &Run<'_>) -> Result<(), Failure> {
        let folder = format!("{}/{}", self.root, run.job.id);
        let fresh = format!(
            "(umask 077; mkdir -p {folder}) && cd {folder} && mkdir -p output && {{ chmod -R u+rwX work {ENVIRONMENT} {TMP}; rm -rf work {ENVIRONMENT} {TMP}; }} 2>/dev/null"
        );
        let mut ssh = self.spawn(&format!("{fresh} && tar -xof - && touch unpacked"))?;
        let (input, work) = (ssh.stdin.take().map(SyncIoBridge::new), run.folder.join(WORK));
        let packing = blocking(move || {
            let mut builder =
                tar::Builder::new(io::BufWriter::with_capacity(256 << 10, input.ok_or(io::ErrorKind::BrokenPipe)?));
            builder.follow_symlinks(false);
            builder.append_dir_all(WORK, work)?;
            archive::append_text(&mut builder, "remote.sh", REMOTE_SCRIPT)?;
            io::Write::flush(&mut builder.into_inner()?)
        });
        let (packed, unpacked) = tokio::join!(packing, finish(ssh));
        unpacked?;
        // `tar` may leave before it has read the padding.
        Ok(packed.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?)
    }

    /// Sets the job's variables and runs its command. Its last line shows that it has arrived whole.
    fn launcher(run: &Run<'_>) -> String {
        let (confinement, exports) = (Self::confinement(), confine::exports(run));
        let places = Environments {
            cache: confinement.caches.join(run.sender_key()).display().to_string(),
            own: format!("../{ENVIRONMENT}"),
        };
        let mut script = format!("prlimit --pid $$ --locks={}: 2>/dev/null\n", lineage::MARK);
        let mut command = run.command(&places, !run.is_confined());
        if run.is_confined() {
            // The login's variables can hold the user's keys.
            script += &format!(
                "for name in $(awk 'BEGIN {{ for (name in ENVIRON) print name }}'); do\n\
                 case $name in {}|REACH_RUN) ;; *) command unset \"$name\" 2>/dev/null ;; esac\ndone\n",
                INHERITED.join("|")
            );
            script += &format!("export {}={}\n", confine::VARIABLES, quote(&exports));
            command.splice(..0, confinement.for_run(run));
        } else {
            script += &format!("export REACH_OUTPUT_DIR=\"$PWD/output\"\n{exports}");
        }
        let command: Vec<_> = command.iter().map(|word| quote(word)).collect();
        format!("{script}cd ./work || exit\nexec {}\n# end", command.join(" "))
    }

    /// The host's folder of all workers is three above a job's working folder.
    pub fn confinement() -> Confinement {
        let root = Path::new("../../..");
        let (homes, caches) = (root.join("homes"), root.join("environments"));
        Confinement { bwrap: "bwrap".into(), hidden: vec![root.into()], homes, caches }
    }

    /// Copies the log from `offset` on, until the run is over or the connection drops.
    async fn attach(&self, run: &Run<'_>, token: &str, offset: &tokio::sync::Mutex<u64>) -> Result<String, Failure> {
        let mut offset = offset.lock().await;
        let mut ssh = self.spawn(&self.action(run.job.id, &format!("follow {token} {offset}")))?;
        let output = output_of(&mut ssh);
        let copying = async { OptionFuture::from(output.await.map(|output| run.log.copy(output, &mut offset))).await };
        tokio::join!(copying, finish(ssh)).1?;
        let result = self.ask(&self.action(run.job.id, &format!("result {token}")), &[]).await?;
        Ok(String::from_utf8_lossy(&result).trim().into())
    }

    async fn start_and_follow(&self, run: &Run<'_>, token: &str, stop: &str) -> Result<Exit, Failure> {
        let locks = run.card_uuids.iter().map(|uuid| quote(&format!("{}/{}", self.lock_folder, gpus::lock_name(uuid))));
        let start = self.action(run.job.id, &format!("start {token} {}", locks.collect::<Vec<_>>().join(" ")));
        let (launcher, offset) = (Self::launcher(run), Default::default());
        let given_up = run.stop.clone().then(|()| sleep(STOP_PATIENCE)).shared();
        let following = async {
            persist(|| self.ask(&start, launcher.as_bytes()), given_up.clone()).await?;
            persist(|| self.attach(run, token, &offset), given_up.clone()).await
        };
        let stopping = async {
            run.stop.clone().await;
            persist(|| self.ask(stop, &[]), given_up.clone()).await
        };
        let (mut following, mut stopping) = (std::pin::pin!(following), std::pin::pin!(stopping));
        let result = tokio::select! {
            result = &mut following => result?,
            stopped = &mut stopping => return stopped.and(following.await).map(|_| Exit::Stopped),
        };
        Ok(match result.as_str() {
            // Its command is gone, but the rest of its tree may not be yet.
            "stopped" => self.ask(stop, &[]).await.map(|_| Exit::Stopped)?,
            "busy" => Exit::Elsewhere("another worker took its GPUs first".into()),
            code => match code.parse() {
                Ok(code) => run.exit_of(code).await,
                Err(_) => Exit::Lost(format!("it vanished from {}", self.server.name)),
            },
        })
    }

    async fn download(&self, job: JobId, folder: &Path, paths: &[u8]) -> Result<(), Failure> {
        let mut ssh =
            self.spawn(&format!("cd {}/{job} && COPYFILE_DISABLE=1 exec tar -cf - --null -T -", self.root))?;
        let (mut input, output, folder) = (ssh.stdin.take(), output_of(&mut ssh), folder.to_owned());
        let listing = async move { Some(input.as_mut()?.write_all(paths).await) };
        let unpack = move |output: Option<SyncIoBridge<_>>| {
            let mut archive =
                tar::Archive::new(io::BufReader::with_capacity(256 << 10, output.ok_or(io::ErrorKind::BrokenPipe)?));
            for entry in archive.entries()? {
                let mut entry = entry?;
                let target = entry.link_name()?.filter(|_| entry.header().entry_type().is_symlink());
                if target
                    .is_none_or(|target| entry.path().is_ok_and(|path| archive::check_link(&path, &target).is_ok()))
                {
                    entry.unpack_in(&folder)?;
                }
            }
            io::copy(&mut archive.into_inner(), &mut io::sink())
        };
        let unpacking =
            output.map(|output| output.map(SyncIoBridge::new)).then(move |output| blocking(move || unpack(output)));
        let (_, unpacked, packed) = tokio::join!(listing, unpacking, finish(ssh));
        packed.and(unpacked.map(drop).map_err(|error| Failure::Remote(error.to_string())))
    }
}

impl Sandbox for Ssh {
    fn run<'a>(&'a self, run: &'a Run<'_>) -> BoxFuture<'a, anyhow::Result<Exit>> {
        async move {
            let name = &self.server.name;
            run.link_mounts(|_, mount| mount.path.clone())?;
            tokio::select! {
                () = run.stop.clone() => return Ok(Exit::Stopped),
                uploaded = persist(|| self.upload(run), sleep(START_PATIENCE)) => match uploaded {
                    Err(Failure::Connection(cause)) => return Ok(Exit::Elsewhere(format!("cannot reach {name}: {cause}"))),
                    uploaded => uploaded.with_context(|| format!("cannot copy its files to {name}"))?,
                },
            }
            let token = format!("{:016x}", rand::random::<u64>());
            let stop = self.action(run.job.id, &format!("stop {token} {}", self.grace));
            // This supervisor has no command: it is there to stop the job if the worker dies.
            let guard = Plan { at_stop: self.command(&stop), ..Default::default() };
            let working = self.start_and_follow(run, &token, &stop).map(|exit| exit.map_err(|failure| failure.to_string())).boxed().shared();
            let _ = guard.run(Streams::output(Stdio::null(), Stdio::null()), &run.locks, working.clone().map(drop)).await;
            working.await.or_else(|cause| {
                self.unstopped.lock().push(stop.clone());
                run.stop.clone().now_or_never().map(|()| Exit::Stopped).ok_or(anyhow!("it cannot be run on {name}: {cause}"))
            })
        }
        .boxed()
    }

    fn fetch<'a>(
        &'a self,
        job: JobId,
        folder: &'a Path,
        outputs: &'a Outputs,
        signals: &'a Signals,
    ) -> BoxFuture<'a, Vec<Left>> {
        async move {
            let left = |(path, size): (PathBuf, u64)| {
                let place = format!("{}:{}/{job}/{}", self.server.name, self.root, path.display());
                (path, size, place)
            };
            let enough = || timeout(FETCH_PATIENCE, signals.until(|halt| halt != Halt::Lost)).map(drop);
            let list = self.action(job, "list -");
            let listed = match persist(|| self.ask(&list, &[]), enough()).await {
                Ok(listed) => listed,
                // It never got there.
                Err(Failure::Remote(_)) => return Vec::new(),
                Err(Failure::Connection(_)) => return vec![left((Path::new(WORK).join("*"), 0))],
            };
            let parse = |record: &[u8]| {
                let (size, path) = record.split_at(record.iter().position(|byte| *byte == b' ')?);
                Some((PathBuf::from(OsStr::from_bytes(&path[1..])), str::from_utf8(size).ok()?.parse::<u64>().ok()))
            };
            let there: HashMap<_, _> = listed.split(|byte| *byte == 0).filter_map(parse).collect();
            // What the job has deleted there must not come back from the copy here.
            let (there, copy) = (Arc::new(there), folder.to_owned());
            let remaining = there.clone();
            blocking(move || {
                let deleted = files_in(&copy, WORK).filter(|(path, _)| !remaining.contains_key(path));
                deleted.for_each(|(path, _)| _ = std::fs::remove_file(copy.join(path)));
            })
            .await;
            let files = || there.iter().filter_map(|(path, size)| Some((path.clone(), (*size)?)));
            let wanted = files().filter(|(path, _)| outputs.wants(path));
            let (small, mut staying): (Vec<_>, Vec<_>) = wanted.partition(|(_, size)| *size <= LARGEST_FILE);
            let paths: Vec<u8> =
                small.iter().flat_map(|(path, _)| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
            if !small.is_empty()
                && let Err(error) = persist(|| self.download(job, folder, &paths), enough()).await
            {
                tracing::warn!(%job, host = self.server.name, %error, "cannot fetch the job's files; they stay there");
                staying.extend(small);
            }
            let missed = outputs.missed(files(), left((WORK.into(), 0)).2);
            staying.into_iter().map(left).chain(missed).collect()
        }
        .boxed()
    }

    fn remove(&self, job: JobId) -> BoxFuture<'_, ()> {
        // A run that is still to be stopped needs its folder for that.
        let is_needed = self.unstopped.lock().iter().any(|stop| stop.contains(&job.to_string()));
        let script = format!("chmod -R u+w {0}/{job} 2>/dev/null; rm -rf {0}/{job}", self.root);
        async move { _ = is_needed || self.ask(&script, &[]).await.is_ok() }.boxed()
    }
}
