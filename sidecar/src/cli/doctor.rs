//! `reach doctor`

use std::{fs, os::unix::fs::PermissionsExt, process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use reach_client::Client;
use reach_schemas::{AgentState, AgentsQuery};
use serde::Serialize;
use serde_json::json;

use super::{
    compute::Compute,
    options::{ClientOptions, Place},
    output,
};
use crate::{access::Tokens, bus::Broker, nats_program::ProgramOptions};

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    client: ClientOptions,
    #[command(flatten)]
    broker: Broker,
    #[command(flatten)]
    program: ProgramOptions,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Verdict,
    detail: String,
}

impl Check {
    fn new(name: &'static str, if_wrong: Verdict, outcome: anyhow::Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self { name, status: Verdict::Ok, detail },
            Err(error) => Self { name, status: if_wrong, detail: format!("{error:#}") },
        }
    }
}

impl Doctor {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let client = || self.client.client(place);
        let sidecar = Check::new("sidecar", Verdict::Failed, async { check_sidecar(&client()?).await }.await);
        let is_up = sidecar.status == Verdict::Ok;
        let program_matters = if is_up || self.broker.is_given() { Verdict::Warning } else { Verdict::Failed };
        let mut checks = vec![
            Check::new("data folder", Verdict::Failed, check_data_dir(place)),
            Check::new("nats-server", program_matters, self.check_program(place).await),
            Check::new(
                "settings",
                Verdict::Warning,
                Compute::load(None, ".".as_ref()).map(|_| "none is faulty".into()),
            ),
        ];
        if let Ok(broker) = place.broker(&self.broker) {
            checks.push(Check::new("NATS", Verdict::Failed, check_broker(&broker, place).await));
        }
        checks.push(sidecar);
        checks.push(Check::new("GPUs", Verdict::Warning, check_gpus().await));
        if is_up {
            checks.push(Check::new("agents", Verdict::Warning, check_agents(&client()?).await));
            checks.push(Check::new("workers", Verdict::Warning, check_workers(&client()?).await));
        }

        let is_healthy = checks.iter().all(|check| check.status != Verdict::Failed);
        if self.client.json {
            output::json(&json!({"ok": is_healthy, "checks": checks}))?;
        } else {
            for Check { name, status, detail } in checks {
                let status = json!(status);
                output::line(format!(
                    "{:<8} {name:<12} {}",
                    status.as_str().unwrap_or_default(),
                    output::plain(&detail)
                ))?;
            }
        }
        Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    async fn check_program(&self, place: &Place) -> anyhow::Result<String> {
        let found = self.program.find(&place.data_dir()?.program_folders()).await?;
        let program = found.context("there is none of version 2.10 or newer; `reach setup` or `reach up` gets one")?;
        Ok(format!("{} at {}", program.version, program.path.display()))
    }
}

fn check_data_dir(place: &Place) -> anyhow::Result<String> {
    let data_dir = place.data_dir()?;
    let (path, name) = (data_dir.path(), data_dir.path().display());
    if !path.exists() {
        return Ok(format!("{name} will be created by `reach up`"));
    }
    tempfile::tempfile_in(path).with_context(|| format!("{name} is not writable"))?;
    for folder in fs::read_dir(path)?
        .flatten()
        .filter(|entry| ["homes", "nats", "sidecars", "tokens"].iter().any(|own| entry.file_name() == *own))
    {
        let is_private = folder.metadata()?.permissions().mode() & 0o077 == 0;
        ensure!(
            is_private,
            "other users can open {0}, which holds credentials: run `chmod 700 {0}`",
            folder.path().display()
        );
    }
    Ok(name.to_string())
}

async fn check_broker(broker: &Broker, place: &Place) -> anyhow::Result<String> {
    let bus = broker.connect(place.mesh.clone()).await?;
    bus.check_account().await?;
    Tokens::open(&bus, None).await?;
    Ok(format!("connected to version {}, with JetStream", bus.server_version()))
}

async fn check_sidecar(client: &Client) -> anyhow::Result<String> {
    let asking = async { client.ready().await.and(client.status().await) };
    let status =
        tokio::time::timeout(PATIENCE, asking).await.with_context(|| format!("{} does not answer", client.url()))??;
    Ok(format!(
        "{} is ready: version {}, mesh \"{}\"; you are {}",
        client.url(),
        status.version,
        status.mesh,
        status.caller
    ))
}

async fn check_agents(client: &Client) -> anyhow::Result<String> {
    let agents = client.agents(&AgentsQuery::default()).await?.agents;
    let silent: Vec<_> = agents
        .iter()
        .filter(|agent| agent.state == AgentState::Unreachable)
        .map(|agent| agent.agent_id.as_str())
        .collect();
    ensure!(
        silent.is_empty(),
        "registered but not answering: {}. Check that they run, and their endpoints",
        silent.join(", ")
    );
    Ok(format!("{} live", agents.iter().filter(|agent| agent.state == AgentState::Live).count()))
}

async fn check_gpus() -> anyhow::Result<String> {
    let found = crate::worker::detect_gpus(&Default::default()).await?;
    match found.warning {
        Some(warning) => anyhow::bail!(warning),
        None => Ok(format!("{} on this machine", found.cards.len())),
    }
}

async fn check_workers(client: &Client) -> anyhow::Result<String> {
    let workers = client.workers().await?.workers;
    let troubles: Vec<_> = workers.iter().flat_map(super::gpus::troubles).collect();
    ensure!(troubles.is_empty(), "{}", troubles.join("; "));
    Ok(format!("{} running", workers.len()))
}
