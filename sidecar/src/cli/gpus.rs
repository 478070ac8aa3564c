//! `reach gpus` and `reach workers`

use std::{num::NonZeroU32, process::ExitCode};

use reach_schemas::{AllocationRequest, GpuView, Name, Seconds, Size, WorkerView};

use super::{
    options::{ClientOptions, Place},
    output,
};

const NO_WORKERS: &str = "No workers. `reach worker` starts one.";

#[derive(clap::Args)]
pub struct Gpus {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Hold GPUs for a process that you start yourself, and print its variables. `reach job cancel` gives them back
    Allocate {
        #[arg(long, env = "REACH_COUNT", value_name = "N", default_value = "1")]
        count: NonZeroU32,
        /// How long to hold them
        #[arg(long, env = "REACH_TTL", value_name = "DURATION", default_value = "1h")]
        ttl: Seconds,
        /// How long to wait for them
        #[arg(long, env = "REACH_WAIT", value_name = "DURATION", default_value = "10s")]
        wait: Seconds,
        #[arg(long, env = "REACH_JOB_GPU_MEMORY", value_name = "SIZE")]
        gpu_memory: Option<Size>,
        #[arg(long, env = "REACH_JOB_GPU_MODEL", value_name = "MODEL")]
        gpu_model: Option<String>,
        #[arg(long, env = "REACH_JOB_QUEUE", value_name = "NAME")]
        queue: Option<Name>,
        #[arg(long, env = "REACH_JOB_WORKER", value_name = "NAME")]
        worker: Option<Name>,
    },
}

#[derive(clap::Args)]
pub struct Workers {
    #[command(flatten)]
    client: ClientOptions,
}

impl Gpus {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let (client, as_json) = (self.client.client(place)?, self.client.json);
        match self.action {
            None => match output::or_json_error(client.gpus().await, as_json)? {
                listed if as_json => output::json(&listed)?,
                listed => {
                    let header = ["WORKER", "HOST", "GPU", "MODEL", "FREE MEMORY", "STATE", "JOB"];
                    output::table(header, listed.gpus.into_iter().map(gpu_row), "No worker has a GPU.")?;
                }
            },
            Some(Action::Allocate { count, ttl, wait, gpu_memory, gpu_model, queue, worker }) => {
                let (count, ttl, wait, request_id) =
                    (Some(count), Some(ttl), Some(wait), Some(rand::random::<u128>().into()));
                let request = AllocationRequest {
                    count,
                    ttl,
                    wait,
                    gpu_memory,
                    gpu_model,
                    queue,
                    worker,
                    priority: None,
                    request_id,
                };
                let held = output::or_json_error(client.allocate_gpus(&request).await, as_json)?;
                if as_json {
                    return output::json(&held).map(|()| ExitCode::SUCCESS);
                }
                let machine = held.host.unwrap_or(held.worker.to_string());
                eprintln!("Held on {} until {}, as job {}.", output::plain(&machine), held.expires_at, held.job_id);
                held.cuda_env.iter().try_for_each(|(name, value)| output::line(format!("export {name}={value}")))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn gpu_row(GpuView { worker, host, gpu }: GpuView) -> [String; 7] {
    let known = |mib: Option<u64>| mib.map_or("?".into(), |mib| mib.to_string());
    let memory = format!("{} of {} MiB", known(gpu.memory_free_mib), known(gpu.memory_total_mib));
    let state = <&str>::from(gpu.state).into();
    [
        worker.to_string(),
        output::or_dash(host),
        gpu.device_id.to_string(),
        gpu.model,
        memory,
        state,
        output::or_dash(gpu.job_id),
    ]
}

impl Workers {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        match output::or_json_error(self.client.client(place)?.workers().await, self.client.json)? {
            listed if self.client.json => output::json(&listed)?,
            listed => {
                let header = ["WORKER", "QUEUES", "RUNNING", "GPUS", "SANDBOXES"];
                output::table(header, listed.workers.iter().map(worker_row), NO_WORKERS)?;
                listed.workers.iter().flat_map(troubles).try_for_each(|line| output::line(output::plain(&line)))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn worker_row(worker: &WorkerView) -> [String; 5] {
    let sandboxes = worker.sites.iter().flat_map(|site| {
        let host =
            site.host.as_ref().map(|host| format!(" {host}{}", if site.reachable { "" } else { " (unreachable)" }));
        site.sandboxes.iter().map(move |kind| format!("{kind}{}", host.as_deref().unwrap_or_default()))
    });
    [
        worker.name.to_string(),
        worker.queues.join(", "),
        format!("{} of {}{}", worker.running, worker.slots, if worker.draining { ", draining" } else { "" }),
        worker.sites.iter().map(|site| site.gpus.len()).sum::<usize>().to_string(),
        sandboxes.collect::<Vec<_>>().join(", "),
    ]
}

/// What its operator should look at, a line each.
pub fn troubles(worker: &WorkerView) -> impl Iterator<Item = String> {
    worker.sites.iter().flat_map(|site| {
        let name = site.host.as_ref().map_or(worker.name.to_string(), |host| format!("{} on {host}", worker.name));
        let mut lines: Vec<_> = site.paused.iter().map(|pause| format!("{name} is {pause}")).collect();
        lines.extend(site.gpu_warning.as_ref().map(|warning| format!("{name}: {warning}")));
        lines
    })
}
