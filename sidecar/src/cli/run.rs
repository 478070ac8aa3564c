//! `reach run`

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use foldhash::HashMap;
use reach_schemas::{AgentId, Manifest};
use tokio::{
    net::TcpStream,
    process::Command,
    time::{sleep, timeout},
};
use url::Url;

use super::{
    options::Place,
    roster::Roster,
    serving::{SidecarOptions, StopSignals},
};
use crate::{
    bus::Broker,
    folders::{Found, Source},
    host::{self, Child},
    hosting::CommandAgent,
    retry::Backoff,
    secret::Secret,
    sidecar::Sidecar,
};

const HINT_AFTER: Duration = Duration::from_secs(5);
const AGENT_STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// What one call tells a command agent. Another's must not show through where this one has none.
const OF_ONE_CALL: [&str; 5] = ["REACH_CAPABILITY", "REACH_CONTEXT", "REACH_KIND", "REACH_TASK_ID", "REACH_PROJECT"];

#[derive(clap::Args)]
pub struct Run {
    /// A JSON or YAML manifest, whose endpoint may be left out or be only a path; an agent's folder; or with --exec a project of such folders
    #[arg(value_name = "MANIFEST_OR_FOLDER")]
    path: PathBuf,
    /// The agent's command. It gets REACH_URL, REACH_TOKEN, REACH_AGENT_ID and, without --exec, REACH_AGENT_SECRET and PORT (also as {port} here)
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<String>,
    /// The command is no server: run it for each call, with the payload on stdin and the reply on stdout
    #[arg(long, env = "REACH_EXEC", value_parser = FalseyValueParser::new())]
    exec: bool,
    /// The name of the agent or project, in place of its folder's
    #[arg(long, env = "REACH_RUN_NAME")]
    name: Option<AgentId>,
    #[command(flatten)]
    sidecar: SidecarOptions,
}

/// A sidecar that is up, and what its agents' processes are told of it.
struct Launchpad<'a> {
    sidecar: &'a Sidecar,
    broker: Broker,
    token_dir: PathBuf,
}

impl Launchpad<'_> {
    async fn environment(&self, agent: &AgentId) -> anyhow::Result<Vec<(OsString, OsString)>> {
        let token = self.sidecar.token_in(&self.token_dir, agent).await?;
        let own = [
            ("REACH_URL", &self.sidecar.url()[..]),
            ("REACH_TOKEN", token.expose()),
            ("REACH_AGENT_ID", agent.as_str()),
        ]
        .map(|(name, value)| (name.into(), value.into()));
        Ok(self
            .broker
            .environment_for_children()
            .filter(|(name, _)| !OF_ONE_CALL.iter().any(|other| name == other))
            .chain(own)
            .collect())
    }
}

impl Run {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let source =
            Source { path: self.path.clone(), name: self.name.clone(), are_commands: self.exec, is_project: None };
        let (found, prepared) = (source.read()?, self.sidecar.prepare("127.0.0.1:0")?);
        ensure!(!found.agents.is_empty(), "{}", found.faults.join("; "));
        ensure!(
            self.exec || found.project.is_none(),
            "{} is a project of several agents: add --exec, or name one of its folders",
            self.path.display()
        );
        let broker = place.broker_soon(&self.sidecar.broker).await?;
        host::lineage::mark_descendants();
        let mut signals = StopSignals::listen()?;
        let sidecar = self.sidecar.start(prepared, broker.clone(), place, false).await?;
        let token_dir = self.sidecar.token_dir.clone().unwrap_or(place.data_dir()?.token_folder(&place.mesh));
        let (launchpad, mut server) = (Launchpad { sidecar: &sidecar, broker, token_dir }, None);
        let serving = async {
            if self.exec {
                self.serve_commands(&launchpad, source, found).await
            } else {
                self.serve_server(&launchpad, source, found, &mut server).await
            }
        };
        let outcome = tokio::select! {
            outcome = serving => outcome,
            () = signals.next() => Ok(ExitCode::SUCCESS),
        };
        self.sidecar.stop(sidecar, &mut signals).await;
        if let Some(server) = server {
            server.stop(AGENT_STOP_TIMEOUT).await;
        }
        outcome
    }

    async fn serve_commands(
        &self,
        launchpad: &Launchpad<'_>,
        source: Source,
        found: Found,
    ) -> anyhow::Result<ExitCode> {
        // One for each agent, whatever is edited, so that its runs take turns.
        let mut commands = HashMap::<AgentId, Arc<CommandAgent>>::default();
        let equip = async |manifest: &mut Manifest, folder: Option<&Path>, project: Option<&str>| {
            let id = &manifest.agent.id;
            let (is_own_folder, folder) = (folder.is_some(), std::path::absolute(folder.unwrap_or(".".as_ref()))?);
            if commands.get(id).is_none_or(|command| command.folder != folder) {
                let mut env = launchpad.environment(id).await?;
                env.extend(project.map(|project| ("REACH_PROJECT".into(), project.into())));
                let words =
                    [locate(&self.command[0], &folder)?].into_iter().chain(self.command[1..].iter().map(Into::into));
                commands.insert(id.clone(), CommandAgent::new(id.clone(), words.collect(), folder, is_own_folder, env));
            }
            Ok(commands.get(id).cloned())
        };
        Err(Roster::new(launchpad.sidecar, equip).follow(source, found).await)
    }

    async fn serve_server(
        &self,
        launchpad: &Launchpad<'_>,
        source: Source,
        found: Found,
        server: &mut Option<Child>,
    ) -> anyhow::Result<ExitCode> {
        let (first, free_port) = (found.agents[0].0.agent.clone(), host::free_port()?);
        let endpoint =
            endpoint_of(first.endpoint.as_deref(), free_port).with_context(|| self.path.display().to_string())?;
        let port = endpoint.port_or_known_default().unwrap_or_default().to_string();
        let mut command = Command::new(&self.command[0]);
        command.args(self.command[1..].iter().map(|argument| argument.replace("{port}", &port))).stdin(Stdio::null());
        command.env_clear().envs(launchpad.environment(&first.id).await?).env("PORT", &port);
        let secret = first.secret.clone().unwrap_or_else(|| Secret::generate("").expose().into());
        command.env("REACH_AGENT_SECRET", &secret);
        let started = Child::spawn(&mut command).map_err(|error| host::why_not_started(command.as_std(), &error));
        let server = server.insert(started.map_err(anyhow::Error::msg)?);
        let equip = async |manifest: &mut Manifest, _: Option<&Path>, _: Option<&str>| {
            ensure!(
                (&manifest.agent.id, &manifest.agent.endpoint, &manifest.agent.secret)
                    == (&first.id, &first.endpoint, &first.secret),
                "a new id, endpoint or secret takes a restart"
            );
            (manifest.agent.endpoint, manifest.agent.secret) = (Some(endpoint.to_string()), Some(secret.clone()));
            Ok(None)
        };
        let registering = async {
            until_listening(&endpoint).await;
            Roster::new(launchpad.sidecar, equip).follow(source, found).await
        };
        let status = tokio::select! {
            status = server.wait() => status?,
            error = registering => return Err(error),
        };
        tracing::info!(%status, "the agent exited");
        Ok(ExitCode::from(host::exit_code(status) as u8))
    }
}

/// A path is tried in the agent's folder, then in this one. A bare name is left to the PATH, if it is there.
fn locate(program: &str, folder: &Path) -> anyhow::Result<OsString> {
    if !program.contains('/') {
        let is_there = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(program).is_file());
        ensure!(is_there, "there is no program {program:?} on the PATH");
        return Ok(program.into());
    }
    if folder.join(program).exists() {
        return Ok(program.into());
    }
    let here = std::path::absolute(program)?;
    ensure!(here.exists(), "there is no program {program:?}, in {} or here", folder.display());
    Ok(here.into())
}

/// With the free port, unless the manifest names its own.
fn endpoint_of(written: Option<&str>, free_port: u16) -> anyhow::Result<Url> {
    let written = written.unwrap_or("/").replace("{port}", &free_port.to_string());
    // By name, since some servers listen on only one of 127.0.0.1 and ::1.
    let endpoint = Url::parse(&format!("http://localhost:{free_port}"))?.join(&written).ok().filter(Url::has_host);
    endpoint.context("the endpoint must be a path, or a URL such as http://127.0.0.1:8901/msg")
}

async fn until_listening(endpoint: &Url) {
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
            "the agent is not listening on {address} yet. It must use the port in $PORT, or {{port}} in its command; one that is no server needs --exec"
        );
        listening().await;
    }
}
