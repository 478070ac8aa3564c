//! The private nats-server that `reach up` runs when it is given no other.

use std::{env, fs, net::SocketAddr, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, bail};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    process::Command,
    task::JoinHandle,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{Broker, Login, login::CONFIG};
use crate::{
    host::{Child, files},
    retry::Backoff,
    work::spawn_vital,
};

/// Long enough to recover a large store after a crash.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// How to come by the server's program, when this process is to run it.
pub trait FindProgram: Future<Output = anyhow::Result<PathBuf>> + Send + 'static {}

impl<F: Future<Output = anyhow::Result<PathBuf>> + Send + 'static> FindProgram for F {}

/// This process's part in the server: running it, or standing by to run it when its owner stops.
pub struct ManagedServer {
    stop: CancellationToken,
    supervisor: JoinHandle<()>,
}

impl ManagedServer {
    /// Starts the server of `folder`, or joins it if another process already runs it.
    pub async fn start_or_join(
        folder: PathBuf,
        program: impl FindProgram,
        open_at: Option<SocketAddr>,
    ) -> anyhow::Result<(Broker, Self)> {
        files::create_private_folder(&folder)?;
        let (deadline, stop, lock) =
            (Instant::now() + START_TIMEOUT, CancellationToken::new(), folder.join("owner.lock"));
        loop {
            if let Some(owner_lock) = files::try_lock(&lock)? {
                let (launcher, login) = Launcher::prepare(folder.clone(), program, open_at, owner_lock).await?;
                let server = launcher.launch().await?;
                return Ok((
                    login.broker(&folder)?,
                    Self {
                        supervisor: spawn_vital("the NATS supervisor", launcher.supervise(server, stop.clone())),
                        stop,
                    },
                ));
            }
            if let Some(login) = Login::read(&folder)
                && greets(login.address()).await
            {
                let is_as_asked = open_at.is_none() || open_at == login.open_at;
                anyhow::ensure!(
                    is_as_asked,
                    "another `reach up` runs this data folder's NATS without that --nats-listen: stop it first"
                );
                let broker = login.broker(&folder)?;
                return Ok((
                    broker,
                    Self {
                        supervisor: spawn_vital("the NATS standby", stand_by(folder, program, lock, stop.clone())),
                        stop,
                    },
                ));
            }
            pause_until(deadline).await.context("another `reach up` owns this data folder, but its NATS is silent")?;
        }
    }

    pub async fn stop(self) {
        self.stop.cancel();
        let _ = self.supervisor.await;
    }
}

async fn stand_by(folder: PathBuf, program: impl FindProgram, lock: PathBuf, stop: CancellationToken) {
    let taking_over = async {
        let owner_lock =
            tokio::task::spawn_blocking(move || fs::File::open(lock).and_then(|file| file.lock().map(|()| file)))
                .await??;
        tracing::info!("the `reach up` that ran nats-server has stopped; taking the server over");
        let open_at = Login::read(&folder).and_then(|login| login.open_at);
        let (launcher, _) = Launcher::prepare(folder, program, open_at, owner_lock).await?;
        anyhow::Ok((launcher.relaunch().await, launcher))
    };
    match stop.run_until_cancelled(taking_over).await {
        Some(Ok((server, launcher))) => launcher.supervise(server, stop).await,
        Some(Err(error)) => tracing::error!("cannot take nats-server over: {error:#}"),
        None => {}
    }
}

struct Launcher {
    folder: PathBuf,
    program: PathBuf,
    address: SocketAddr,
    store_lock: fs::File,
    _owner_lock: fs::File,
}

impl Launcher {
    async fn prepare(
        folder: PathBuf,
        program: impl FindProgram,
        open_at: Option<SocketAddr>,
        owner_lock: fs::File,
    ) -> anyhow::Result<(Self, Login)> {
        let (program, deadline) = (program.await?, Instant::now() + START_TIMEOUT);
        // The server inherits this lock, so that a server whose owner was killed is gone before the next starts.
        let store_lock = loop {
            match files::try_lock(&folder.join("store.lock"))? {
                Some(lock) => break lock,
                None => pause_until(deadline).await.context("an earlier nats-server still uses this data folder")?,
            }
        };
        let login = Login::configure(&folder, open_at)?;
        Ok((Self { folder, program, address: login.address(), store_lock, _owner_lock: owner_lock }, login))
    }

    async fn launch(&self) -> anyhow::Result<Child> {
        let mut command = Command::new(std::path::absolute(&self.program)?);
        command.args(["--config", CONFIG]).current_dir(&self.folder);
        // It shares the machine with sidecars and agents. With Go's defaults it would spread each message over
        // all cores, and collect its small heap hundreds of times a second.
        let half_the_cores =
            std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)).to_string();
        let tuning = [("GOMEMLIMIT", "600MiB"), ("GOGC", "800"), ("GOMAXPROCS", &half_the_cores)];
        command.envs(tuning.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
        command.stdin(self.store_lock.try_clone()?).stdout(Stdio::null());
        let mut server = Child::spawn(&mut command).context("cannot start nats-server")?;
        let log = self.folder.join("server.log");
        let deadline = Instant::now() + START_TIMEOUT;
        while !greets(self.address).await {
            tokio::select! {
                status = server.wait() => bail!("nats-server stopped at once ({}); see {}", status?, log.display()),
                paused = pause_until(deadline) => paused.with_context(|| format!("nats-server is silent; see {}", log.display()))?,
            }
        }
        Ok(server)
    }

    async fn supervise(self, mut server: Child, stop: CancellationToken) {
        while let Some(status) = stop.run_until_cancelled(server.wait()).await {
            tracing::warn!(status = ?status.ok(), "nats-server stopped; starting it again");
            match stop.run_until_cancelled(self.relaunch()).await {
                Some(restarted) => server = restarted,
                None => break,
            }
        }
        server.stop(STOP_TIMEOUT).await;
    }

    async fn relaunch(&self) -> Child {
        let mut backoff = Backoff::up_to(Duration::from_secs(5));
        loop {
            sleep(backoff.next_delay()).await;
            match self.launch().await {
                Ok(server) => return server,
                Err(error) => tracing::error!("{error:#}"),
            }
        }
    }
}

/// Whether a NATS server is accepting clients there.
async fn greets(address: SocketAddr) -> bool {
    let greeting = async {
        let mut word = [0; 4];
        TcpStream::connect(address).await?.read_exact(&mut word).await.map(|_| word)
    };
    matches!(tokio::time::timeout(Duration::from_secs(1), greeting).await, Ok(Ok(word)) if &word == b"INFO")
}

async fn pause_until(deadline: Instant) -> anyhow::Result<()> {
    sleep(Duration::from_millis(5)).await;
    anyhow::ensure!(Instant::now() < deadline, "gave up after {} s", START_TIMEOUT.as_secs());
    Ok(())
}
