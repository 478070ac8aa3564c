//! `reach worker`

use std::{
    collections::BTreeMap, env, num::NonZeroUsize, path::PathBuf, process::ExitCode, str::FromStr, time::Duration,
};

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use reach_schemas::{CallerPattern, Name, SandboxKind, Seconds, is_variable_name};

use super::{compute::Compute, options::Place, serving::StopSignals};
use crate::{
    bus::Broker,
    data_dir::DataDir,
    host,
    node::{Limits, Node},
    telemetry::logs::LogOptions,
    worker::{self, GpuChoice, Home, INHERITED, Mount, Server, Settings},
};

#[derive(clap::Args)]
pub struct Worker {
    /// Its name on the mesh [default: the host's]
    #[arg(long, env = "REACH_WORKER_NAME")]
    name: Option<Name>,
    /// Take jobs from this queue (repeatable)
    #[arg(long = "queue", env = "REACH_QUEUE", value_name = "NAME", value_delimiter = ',', default_value = "default")]
    queues: Vec<Name>,
    /// The most jobs at a time [default: one for each core and each GPU]
    #[arg(long, env = "REACH_SLOTS", value_name = "N")]
    slots: Option<NonZeroUsize>,
    /// Offer only these GPUs of each machine, by index or UUID, or `none` [default: CUDA_VISIBLE_DEVICES, else all]
    #[arg(long, env = "REACH_GPUS", value_name = "0,1")]
    gpus: Option<String>,
    /// local, docker or ssh (repeatable). The first is for jobs that name none [default: local; ssh with --ssh]
    #[arg(long = "sandbox", env = "REACH_SANDBOX", value_name = "KIND", value_delimiter = ',')]
    sandboxes: Vec<SandboxKind>,
    /// Also run the code of this agent, or of those with a prefix such as 'team-*' (repeatable)
    #[arg(long, env = "REACH_ALLOW", value_name = "AGENT_ID", value_delimiter = ',')]
    allow: Vec<CallerPattern>,
    /// Give agents' jobs all the rights of this user, and so of an operator. For machines that cannot confine them
    #[arg(long, env = "REACH_UNCONFINED", value_parser = FalseyValueParser::new())]
    unconfined: bool,
    /// A data folder that jobs can ask for (repeatable)
    #[arg(long = "mount", env = "REACH_MOUNT", value_name = "NAME=PATH[:ro]", value_parser = named::<Mount>)]
    mounts: Vec<(Name, Mount)>,
    /// A conda or venv environment that jobs can ask for (repeatable)
    #[arg(long = "profile", env = "REACH_PROFILE", value_name = "NAME=PATH", value_parser = named::<PathBuf>)]
    profiles: Vec<(Name, PathBuf)>,
    /// A variable of this process that jobs can ask for. It is masked in their logs (repeatable)
    #[arg(long = "secret", env = "REACH_SECRET", value_name = "NAME", value_delimiter = ',')]
    secrets: Vec<Name>,
    /// A variable of this process that every local job gets (repeatable)
    #[arg(long, env = "REACH_PASS_ENV", value_name = "NAME", value_delimiter = ',')]
    pass_env: Vec<String>,
    /// Run jobs on this host, or on the one of that name in remote_servers (repeatable)
    #[arg(long, env = "REACH_SSH", value_name = "[USER@]HOST[:PORT]", value_delimiter = ',')]
    ssh: Vec<Server>,
    /// In place of ~/.ssh/config
    #[arg(long, env = "REACH_SSH_CONFIG", value_name = "FILE")]
    ssh_config: Option<PathBuf>,
    /// For Docker jobs that name none
    #[arg(long, env = "REACH_IMAGE", default_value = "python:3.12-slim")]
    image: String,
    /// The longest that any run may take [default: no limit]
    #[arg(long, env = "REACH_WORKER_TIMEOUT", value_name = "DURATION")]
    timeout: Option<Seconds>,
    /// Its jobs are given away once it has been silent for this long
    #[arg(long, env = "REACH_LEASE", value_name = "DURATION", default_value = "20s")]
    lease: Seconds,
    /// Between TERM and KILL when a job is stopped
    #[arg(long, env = "REACH_KILL_AFTER", value_name = "DURATION", default_value = "10s")]
    kill_after: Seconds,
    /// Where jobs' folders and cached environments go [default: workers/ in the data folder]
    #[arg(long, env = "REACH_WORK_DIR", value_name = "DIR")]
    work_dir: Option<PathBuf>,
    /// Where the workers of a host lock its GPUs. All of them must use the same
    #[arg(long, env = "REACH_GPU_LOCK_DIR", value_name = "DIR", default_value = "/tmp")]
    gpu_lock_dir: PathBuf,
    /// Settings, in place of the project's .openags/config.yaml
    #[arg(long, env = "REACH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    broker: Broker,
    #[command(flatten)]
    logs: LogOptions,
}

fn named<T: FromStr>(text: &str) -> Result<(Name, T), String> {
    let parts = text.split_once('=').filter(|(_, value)| !value.is_empty());
    let (name, value) = parts.and_then(|(name, value)| Some((name, value.parse().ok()?))).ok_or("give NAME=PATH")?;
    Ok((name.parse()?, value))
}

impl Worker {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        self.logs.install();
        let mut settings = self.settings()?;
        let broker = place.broker_soon(&self.broker).await?;
        let is_passed = |name: &std::ffi::OsStr| {
            INHERITED.iter().any(|own| name == *own) || self.pass_env.iter().any(|own| name == &own[..])
        };
        settings.own_env = broker.environment_for_children().collect();
        settings.inherited = settings.own_env.iter().filter(|(name, _)| is_passed(name)).cloned().collect();
        host::hide_from_own_user();
        if self.unconfined {
            tracing::warn!("--unconfined: an agent in --allow can read this user's files, and so act as an operator");
        } else if !settings.allow.is_empty() && settings.sandboxes.contains(&SandboxKind::Local) {
            settings.bwrap = worker::find_or_fetch_bwrap(&place.data_dir()?.program_folders()).await;
        }
        let data_folders = [place.data_dir(), DataDir::locate(None)].into_iter().flatten();
        let hidden = data_folders.map(|folder| folder.path().into()).chain(broker.credential_files());
        settings.hidden = hidden.map(std::path::absolute).collect::<Result<_, _>>()?;
        let folder = self.work_dir.map_or_else(|| place.data_dir().map(|folder| folder.worker_folder()), Ok)?;
        let home = Home::take(&folder, self.name).await?;
        let limits = Limits { max_body: 64 << 20, ..Default::default() };
        let Node { router, jobs, .. } =
            Node::join(&broker, place.mesh.clone(), None, Default::default(), limits).await?;
        let mut signals = StopSignals::listen()?;
        let starting = worker::Worker::start(settings, home, router.clone(), jobs);
        let worker = tokio::select! {
            worker = starting => worker?,
            () = signals.next() => return Ok(ExitCode::SUCCESS),
        };
        worker.serve(async || signals.next().await).await;
        let _ = tokio::time::timeout(Duration::from_secs(2), router.flush()).await;
        Ok(ExitCode::SUCCESS)
    }

    fn settings(&self) -> anyhow::Result<Settings> {
        let compute = Compute::load(self.config.as_deref(), ".".as_ref())?;
        let configured =
            |given: &Server| compute.servers.iter().find(|server| server.name == given.name).unwrap_or(given).clone();
        let mut servers =
            if self.ssh.is_empty() { compute.servers.clone() } else { self.ssh.iter().map(configured).collect() };
        let chosen = self.gpus.as_deref().map(GpuChoice::named);
        if let Some(GpuChoice::Named(names)) = &chosen {
            servers.iter_mut().for_each(|server| _ = server.gpus.get_or_insert_with(|| names.clone()));
        }
        let mut sandboxes = self.sandboxes.clone();
        if sandboxes.is_empty() && self.ssh.is_empty() {
            sandboxes.extend(compute.sandbox.or(servers.is_empty().then_some(SandboxKind::Local)));
        } else if self.ssh.is_empty() && !sandboxes.contains(&SandboxKind::Ssh) {
            servers.clear();
        }
        if !servers.is_empty() && !sandboxes.contains(&SandboxKind::Ssh) {
            sandboxes.push(SandboxKind::Ssh);
        }
        ensure!(
            !servers.is_empty() || !sandboxes.contains(&SandboxKind::Ssh),
            "the ssh sandbox needs a host: give --ssh HOST, or remote_servers"
        );
        ensure!(self.lease >= Seconds::new(2), "--lease must be 2s or more");

        // With only SSH hosts, the paths are theirs.
        let locate = |flag: &str, name: &Name, path: &PathBuf| {
            ensure!(
                servers.is_empty() || path.is_absolute(),
                "{flag} {name}: with SSH hosts, the path must be absolute"
            );
            let is_here = sandboxes == [SandboxKind::Ssh] || path.exists();
            ensure!(is_here, "{flag} {name}: there is no {}", path.display());
            Ok(std::path::absolute(path)?)
        };
        let mount = |(name, mount): &(Name, Mount)| {
            let path = locate("--mount", name, &mount.path)?;
            Ok((name.clone(), Mount { is_mount_point: host::files::is_mount_point(&path), path, ..*mount }))
        };
        let profile = |(name, path): &(Name, PathBuf)| Ok((name.clone(), locate("--profile", name, path)?));
        let secret = |name: &Name| {
            let value =
                env::var(name.as_str()).ok().filter(|value| !value.is_empty() && is_variable_name(name.as_str()));
            Ok((
                name.clone(),
                value.with_context(|| format!("--secret {name}: this process has no such variable"))?.as_str().into(),
            ))
        };
        Ok(Settings {
            queues: self.queues.clone(),
            slots: self.slots.map(NonZeroUsize::get),
            cores: std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
            // A scheduler such as Slurm says with that variable which cards are ours.
            gpus: chosen
                .or(env::var("CUDA_VISIBLE_DEVICES").ok().as_deref().map(GpuChoice::visible))
                .unwrap_or_default(),
            ssh_config: self.ssh_config.as_ref().map(std::path::absolute).transpose()?,
            allow: self.allow.clone(),
            unconfined: self.unconfined,
            bwrap: PathBuf::new(),
            hidden: Vec::new(),
            mounts: self.mounts.iter().map(mount).collect::<anyhow::Result<BTreeMap<_, _>>>()?,
            profiles: self.profiles.iter().map(profile).collect::<anyhow::Result<_>>()?,
            secrets: self.secrets.iter().map(secret).collect::<anyhow::Result<_>>()?,
            own_env: Vec::new(),
            inherited: Vec::new(),
            image: self.image.clone(),
            timeout: self.timeout.map(|timeout| timeout.0),
            lease: self.lease.0,
            kill_after: self.kill_after.0,
            lock_folder: self.gpu_lock_dir.clone(),
            sandboxes,
            servers,
        })
    }
}
