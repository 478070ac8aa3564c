//! `reach run`

use std::{
    path::PathBuf,
    process::{ExitCode, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::Context;
use reach_schemas::{ErrorCode, Manifest};
use tokio::{
    net::TcpStream,
    process::Command,
    time::{sleep, timeout},
};
use url::Url;

use super::{
    manifest_file,
    options::Place,
    serving::{SidecarOptions, StopSignals},
};
use crate::{
    host::{self, Child},
    retry::Backoff,
    sidecar::Sidecar,
};

const HINT_AFTER: Duration = Duration::from_secs(5);
const AGENT_STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Run {
    /// The agent's manifest, JSON or YAML. Its endpoint may be left out or be only a path
    manifest: PathBuf,
    /// The agent's command. It gets PORT (also as {port} here), REACH_URL, REACH_TOKEN and REACH_AGENT_ID
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<String>,
    #[command(flatten)]
    sidecar: SidecarOptions,
}

impl Run {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let mut manifest = manifest_file::load(&self.manifest)?;
        let prepared = self.sidecar.prepare("127.0.0.1:0")?;
        let endpoint = settle_endpoint(&mut manifest).with_context(|| self.manifest.display().to_string())?;
        let broker = place.broker_soon(&self.sidecar.broker).await?;
        let mut signals = StopSignals::listen()?;
        let sidecar = self.sidecar.start(prepared, broker.clone(), place, false).await?;
        let token_dir = self.sidecar.token_dir.clone().unwrap_or(place.data_dir()?.token_folder(&place.mesh));
        let token = sidecar.token_in(&token_dir, &manifest.agent.id).await?;

        let port = endpoint.port_or_known_default().unwrap_or_default().to_string();
        let mut command = Command::new(&self.command[0]);
        command.args(self.command[1..].iter().map(|argument| argument.replace("{port}", &port))).stdin(Stdio::null());
        command.env_clear().envs(broker.environment_for_children());
        command.env("PORT", &port).env("REACH_URL", sidecar.url()).env("REACH_TOKEN", token.expose());
        command.env("REACH_AGENT_ID", manifest.agent.id.as_str());
        let mut agent = Child::spawn(&mut command).with_context(|| format!("cannot start {:?}", self.command[0]))?;

        let outcome = tokio::select! {
            status = agent.wait() => status.map(exit_code_of).map_err(Into::into),
            () = signals.next() => Ok(ExitCode::SUCCESS),
            Err(error) = register_once_listening(&sidecar, manifest, &endpoint) => Err(error),
        };
        self.sidecar.stop(sidecar, &mut signals).await;
        agent.stop(AGENT_STOP_TIMEOUT).await;
        outcome
    }
}

/// Completes the endpoint with a free port, unless the manifest names its own.
fn settle_endpoint(manifest: &mut Manifest) -> anyhow::Result<Url> {
    let port = host::free_port()?.to_string();
    let written = manifest.agent.endpoint.as_deref().unwrap_or("/").replace("{port}", &port);
    // By name, since some servers listen on only one of 127.0.0.1 and ::1.
    let endpoint = Url::parse(&format!("http://localhost:{port}"))?.join(&written).ok().filter(Url::has_host);
    let endpoint = endpoint.context("the endpoint must be a path, or a URL such as http://127.0.0.1:8901/msg")?;
    manifest.agent.endpoint = Some(endpoint.to_string());
    Ok(endpoint)
}

async fn register_once_listening(sidecar: &Sidecar, manifest: Manifest, endpoint: &Url) -> anyhow::Result<()> {
    let address =
        format!("{}:{}", endpoint.host_str().unwrap_or_default(), endpoint.port_or_known_default().unwrap_or_default());
    let listening = async || {
        let mut backoff = Backoff::up_to(Duration::from_millis(50));
        while TcpStream::connect(&address).await.is_err() {
            sleep(backoff.next_delay()).await;
        }
    };
    if timeout(HINT_AFTER, listening()).await.is_err() {
        tracing::warn!(
            "the agent is not listening on {address} yet. It must use the port in $PORT, or {{port}} in its command"
        );
        listening().await;
    }
    loop {
        match sidecar.host(manifest.clone()).await {
            Err(error) if error.code == ErrorCode::BrokerUnavailable => sleep(Duration::from_millis(250)).await,
            outcome => return Ok(outcome?),
        }
    }
}

fn exit_code_of(status: ExitStatus) -> ExitCode {
    tracing::info!(%status, "the agent exited");
    ExitCode::from(host::exit_code(status) as u8)
}
