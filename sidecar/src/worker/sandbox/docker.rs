//! Running a job in a container, through the `docker` command.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use futures_util::{FutureExt, future::BoxFuture};
use reach_schemas::DeviceId;
use rustix::process::{getgid, getuid};
use tokio::process::Command;

use super::{ENVIRONMENT, Environments, Exit, Run, Sandbox, words};
use crate::{
    digest::digest,
    host::{Plan, files},
    worker::outputs::{OUTPUT, WORK},
};

const DEFAULT_MEMORY: u64 = 4 << 30;

/// Where things are inside the container.
const WORK_INSIDE: &str = "/job/work";
const OUTPUT_INSIDE: &str = "/job/output";
const CACHE_INSIDE: &str = "/job/environments";
const ENVIRONMENT_INSIDE: &str = "/job/environment";

pub struct Docker {
    /// Marks this worker's containers.
    label: String,
    cache: PathBuf,
}

async fn docker(arguments: &[&str]) -> anyhow::Result<String> {
    let output =
        Command::new("docker").args(arguments).kill_on_drop(true).output().await.context("cannot run `docker`")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// `--mount` and `--gpus` take CSV, in which a value with a comma needs quotes of its own.
fn csv_field(name: &str, value: impl std::fmt::Display) -> String {
    format!("\"{name}={}\"", value.to_string().replace('"', "\"\""))
}

fn bind(source: &Path, target: &Path, is_read_only: bool) -> String {
    let (source, target) = (csv_field("source", source.display()), csv_field("target", target.display()));
    format!("--mount=type=bind,{source},{target}{}", if is_read_only { ",readonly" } else { "" })
}

impl Docker {
    /// Checks that the engine answers, and removes the containers that an earlier run of this worker left.
    pub async fn open(worker_id: u64, cache: PathBuf) -> anyhow::Result<Self> {
        let label = format!("agent-reach.worker={worker_id:016x}");
        let leftovers = docker(&["ps", "--all", "--quiet", "--filter", &format!("label={label}")]).await?;
        for container in leftovers.lines() {
            // It may be on its way out already.
            let _ = docker(&["rm", "--force", container]).await;
        }
        Ok(Self { label, cache })
    }

    async fn run_container(
        &self,
        run: &Run<'_>,
        step: &str,
        mut flags: Vec<String>,
        command: Vec<String>,
    ) -> anyhow::Result<Exit> {
        let request = &run.job.request;
        let name = format!("reach-{}-{:08x}-{step}", run.job.id, run.holder.claim as u32);
        let memory = request.memory.map_or(DEFAULT_MEMORY, |size| size.0);
        flags.extend(
            ["--init", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--log-driver=none"].map(String::from),
        );
        flags.extend([
            format!("--name={name}"),
            format!("--label={}", self.label),
            format!("--label=agent-reach.job={}", run.job.id),
            format!("--user={}:{}", getuid().as_raw(), getgid().as_raw()),
            format!("--memory={memory}"),
            format!("--memory-swap={memory}"),
            // Data loaders pass batches through it, and it counts against the memory limit anyway.
            format!("--shm-size={memory}"),
            format!("--workdir={WORK_INSIDE}"),
            bind(&run.folder.join(WORK), WORK_INSIDE.as_ref(), false),
            bind(&run.folder.join(OUTPUT), OUTPUT_INSIDE.as_ref(), false),
        ]);
        // The image has no account for our user, and libraries look these up first.
        let mut env =
            std::collections::BTreeMap::from([("HOME".into(), "/tmp".into()), ("USER".into(), "reach".into())]);
        env.extend(run.env.clone());
        env.insert("REACH_OUTPUT_DIR".into(), OUTPUT_INSIDE.into());
        match &run.holder.gpus[..] {
            // Where NVIDIA's runtime is the default, a CUDA image would otherwise get every card.
            [] => drop(env.insert("NVIDIA_VISIBLE_DEVICES".into(), "void".into())),
            cards => {
                // By UUID: the engine counts all of the host's cards, and a worker under Slurm only its own.
                flags.extend(["--gpus".into(), csv_field("device", run.card_uuids.join(","))]);
                // Inside, the cards are counted from 0.
                env.extend(DeviceId::variables(&Vec::from_iter((0..cards.len() as u32).map(DeviceId::Index))));
            }
        }
        // A job's variables must not act on the `docker` command itself, and secrets must not show in its arguments.
        flags.extend(env.iter().map(|(name, value)| format!("--env={name}={value}")));
        flags.extend(run.secrets().map(|(name, _)| format!("--env={name}")));
        flags.extend(run.profile().map(|profile| bind(profile, profile, true)));
        let image = request.image.clone().unwrap_or(run.settings.image.clone());
        let plan = Plan {
            command: words([vec!["docker".into(), "run".into()], flags, vec!["--".into(), image], command].concat()),
            env: run
                .settings
                .own_env
                .iter()
                .cloned()
                .chain(run.secrets().map(|(name, value)| (name.into(), OsString::from(value))))
                .collect(),
            at_stop: words(["docker", "stop", "-t", &run.settings.kill_after.as_secs().to_string(), &name]),
            at_end: words(["docker", "rm", "--force", &name]),
            ..Default::default()
        };
        Ok(match run.supervise(plan).await? {
            Exit::Code(137) => {
                run.log
                    .note(format!(
                        "it was killed; perhaps it needed more than its {} of memory",
                        reach_schemas::Size(memory)
                    ))
                    .await;
                Exit::Code(137)
            }
            exit => exit,
        })
    }
}

impl Sandbox for Docker {
    fn run<'a>(&'a self, run: &'a Run<'_>) -> BoxFuture<'a, anyhow::Result<Exit>> {
        async move {
            let request = &run.job.request;
            let inside = |name: &reach_schemas::Name| Path::new("/mnt").join(name.as_str());
            run.link_mounts(|name, _| inside(name))?;
            let mut flags: Vec<_> =
                run.mounts().map(|(name, mount)| bind(&mount.path, &inside(name), mount.is_read_only)).collect();
            if request.network != Some(true) {
                flags.push("--network=none".into());
            }
            let environments = Environments { cache: CACHE_INSIDE.into(), own: ENVIRONMENT_INSIDE.into() };
            if !request.requirements.is_empty() {
                // Installing runs a package's own code, so no sender shares a cache with another.
                let image = request.image.as_ref().unwrap_or(&run.settings.image);
                let cache =
                    self.cache.join(format!("{:032x}", digest(&[run.sender_key().as_bytes(), image.as_bytes()])));
                files::create_private_folder(&cache)?;
                std::fs::create_dir_all(run.folder.join(ENVIRONMENT))?;
                let own = bind(&run.folder.join(ENVIRONMENT), ENVIRONMENT_INSIDE.as_ref(), false);
                flags.push(own.clone());
                // A container of its own, which has a network and no mounts.
                let writable = vec![bind(&cache, CACHE_INSIDE.as_ref(), false), own];
                match self.run_container(run, "install", writable, run.preamble(&environments, false)).await? {
                    Exit::Code(0) => flags.push(bind(&cache, CACHE_INSIDE.as_ref(), true)),
                    Exit::Code(code) => {
                        return Ok(Exit::NotStarted(code, "`requirements` needs python3 in the image".into()));
                    }
                    exit => return Ok(exit),
                }
            }
            self.run_container(run, "run", flags, run.command(&environments, false)).await
        }
        .boxed()
    }
}
