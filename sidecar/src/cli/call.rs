//! `reach call`

use std::{io, num::NonZeroU32, path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, bail};
use clap::builder::FalseyValueParser;
use reach_client::Client;
use reach_schemas::{
    AgentId, AgentList, AgentsQuery, CallRequest, CallerPattern, CapabilityName, ErrorCode, RequestId, Seconds,
    TaskStatus, strict,
};
use serde_json::value::{RawValue, to_raw_value};

use super::{
    options::{ClientOptions, Place},
    output,
    serving::StopSignals,
};
use crate::host::files;

/// Stands for "as long as the run takes".
const NO_TIMEOUT: Seconds = Seconds::new(7 * 86_400);

#[derive(clap::Args)]
#[command(
    override_usage = "reach call <AGENT_OR_CAPABILITY> [PAYLOAD]\n       reach call [--target <ID>] [--capability <NAME>] [PAYLOAD]",
    after_help = "PAYLOAD is JSON, or plain text for a JSON string; @FILE reads a file and - reads stdin."
)]
pub struct Call {
    #[arg(hide = true, num_args = 0..=2, allow_negative_numbers = true)]
    words: Vec<String>,
    /// The agent to call
    #[arg(long, env = "REACH_TARGET", value_name = "ID")]
    target: Option<AgentId>,
    /// What to ask for. Without a target, a provider is picked
    // Not REACH_CAPABILITY, which tells a command agent what it is serving.
    #[arg(long, env = "REACH_CALL_CAPABILITY", value_name = "NAME")]
    capability: Option<CapabilityName>,
    /// Let only this agent get the call, or those with a prefix such as 'team-*' (repeatable)
    #[arg(long, env = "REACH_CALL_PROVIDERS", value_name = "ID", value_delimiter = ',')]
    providers: Vec<CallerPattern>,
    /// Speak as this agent
    #[arg(long, env = "REACH_CALL_SENDER", value_name = "ID")]
    sender: Option<AgentId>,
    /// Give up after this long [default: 7d]
    #[arg(long, env = "REACH_TIMEOUT", value_name = "DURATION")]
    timeout: Option<Seconds>,
    /// Print the answer as the agent writes it
    #[arg(long, env = "REACH_STREAM", value_parser = FalseyValueParser::new(), conflicts_with = "is_async")]
    stream: bool,
    /// Store the call and print its task's id, without waiting
    #[arg(long = "async", env = "REACH_ASYNC", value_parser = FalseyValueParser::new())]
    is_async: bool,
    /// The call's key: a repeat gets the same result, not a second run [default: a new one]
    #[arg(long, env = "REACH_CALL_REQUEST_ID", value_name = "KEY")]
    request_id: Option<RequestId>,
    /// Make a plain call, which is delivered at most once and stores nothing
    #[arg(long, env = "REACH_NO_REQUEST_ID", value_parser = FalseyValueParser::new())]
    no_request_id: bool,
    /// How long one run may take [default: the agent's run_timeout, else 1h]
    #[arg(long, env = "REACH_RUN_TIMEOUT", value_name = "DURATION")]
    run_timeout: Option<Seconds>,
    /// How long to wait for an agent that is away [default: 24h]
    #[arg(long, env = "REACH_EXPIRES_IN", value_name = "DURATION")]
    expires_in: Option<Seconds>,
    /// How many runs it gets when they are cut short [default: 5]
    #[arg(long, env = "REACH_MAX_ATTEMPTS", value_name = "N")]
    max_attempts: Option<NonZeroU32>,
    /// Deliver the finished task to the sender's own endpoint
    #[arg(long, env = "REACH_CALLBACK", value_parser = FalseyValueParser::new())]
    callback: bool,
    /// The longest chain of calls below this one [default: 8]
    #[arg(long, env = "REACH_MAX_HOPS", value_name = "N")]
    max_hops: Option<u32>,
    /// The most calls in the whole tree [default: 1000]
    #[arg(long, env = "REACH_MAX_CALLS", value_name = "N")]
    max_calls: Option<NonZeroU32>,
    /// The Reach-Context of the call being served, which makes this one a part of it
    #[arg(long, env = "REACH_CONTEXT", value_name = "CONTEXT")]
    context: Option<String>,
    /// A name that is an agent of this project means that agent
    #[arg(long, env = "REACH_PROJECT", value_name = "NAME")]
    project: Option<String>,
    #[command(flatten)]
    client: ClientOptions,
}

impl Call {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let client = self.client.client(place)?.within(self.context.as_deref())?;
        let is_addressed = self.target.is_some() || self.capability.is_some();
        let (name, payload) = match self.words.as_slice() {
            [] if !is_addressed => bail!("say whom to call: `reach call AGENT_OR_CAPABILITY [PAYLOAD]`"),
            [payload] if is_addressed => (None, Some(payload)),
            words => (words.first(), words.get(1)),
        };
        let mut request = CallRequest {
            target: self.target,
            capability: self.capability,
            providers: (!self.providers.is_empty()).then_some(AgentList(self.providers)),
            sender: self.sender,
            request_id: self.request_id.or_else(|| (!self.no_request_id).then(|| rand::random::<u128>().into())),
            run_timeout: self.run_timeout,
            expires_in: self.expires_in,
            max_attempts: self.max_attempts,
            max_hops: self.max_hops,
            max_calls: self.max_calls,
            callback: self.callback.then_some(true),
            timeout: Some(self.timeout.unwrap_or(NO_TIMEOUT)),
            payload: payload.map(|written| read_payload(written)).transpose()?,
            ..Default::default()
        };
        if let Some(name) = name {
            address(&mut request, name, self.project.as_deref(), &client).await?;
        }
        if self.is_async {
            let task = output::or_json_error(client.submit(request).await, self.client.json)?;
            return if self.client.json { output::json(&task) } else { output::line(task.task_id) }
                .map(|()| ExitCode::SUCCESS);
        }
        let mut signals = StopSignals::listen()?;
        let calling = async {
            if self.stream {
                return print_stream(&client, &request).await;
            }
            let reply = output::or_json_error(client.route(&request).await, self.client.json)?;
            if self.client.json { output::json(&reply) } else { output::reply(&reply.reply, reply.reply_encoding) }
        };
        tokio::select! {
            printed = calling => printed.map(|()| ExitCode::SUCCESS),
            () = signals.next() => cancel(&client, request.clone(), self.context.is_none()).await,
        }
    }
}

async fn print_stream(client: &Client, request: &CallRequest) -> anyhow::Result<()> {
    let (mut answer, mut relay) = (client.stream(request).await?, output::Relay::to(io::stdout()));
    loop {
        match answer.next().await {
            Ok(Some(chunk)) => relay.print(&chunk)?,
            Ok(None) => return Ok(()),
            // A stream cannot say why it broke off, but the call's record can.
            Err(broken) if request.request_id.is_some() => {
                return Err(client.route(request).await.err().unwrap_or(broken).into());
            }
            Err(_) => bail!("the answer broke off"),
        }
    }
}

/// A plain call ends with its connection. A recorded one would go on, so it is cancelled, with its tree.
async fn cancel(client: &Client, request: CallRequest, is_first_call: bool) -> anyhow::Result<ExitCode> {
    if request.request_id.is_some() {
        // A repeat names the task for any caller, with or without a token.
        let cancelling = async {
            let task = client.cancel_task(client.submit(request).await?.task_id).await?;
            if is_first_call && task.status == TaskStatus::Cancelled {
                client.cancel_trace(&task.trace_id).await?;
            }
            Ok::<_, reach_client::Error>(task)
        };
        let task =
            tokio::time::timeout(Duration::from_secs(5), cancelling).await.context("cannot cancel the call")??;
        eprintln!("Task {} is {}.", task.task_id, task.status.as_str());
    }
    Ok(ExitCode::from(130))
}

/// A bare name fills whichever of target and capability is open. If both are, an agent of that id wins, unless it
/// has no token and a protected agent offers that capability.
async fn address(request: &mut CallRequest, name: &str, project: Option<&str>, client: &Client) -> anyhow::Result<()> {
    let mut id: AgentId = name.parse().map_err(anyhow::Error::msg)?;
    if let Some(sibling) = project.and_then(|project| format!("{project}.{name}").parse().ok())
        && client.agent(&sibling).await.is_ok_and(|agent| agent.protected)
    {
        id = sibling;
    }
    let is_agent = match (&request.target, &request.capability) {
        (Some(_), Some(_)) => bail!("{} is one name too many beside --target and --capability", strict::quoted(name)),
        (Some(_), None) => false,
        (None, Some(_)) => true,
        (None, None) if request.providers.is_some() => false,
        (None, None) => match client.agent(&id).await {
            Ok(agent) => !agent.shadowed,
            Err(error) if error.code() == Some(ErrorCode::AgentExpired) => {
                let known = client.agents(&AgentsQuery { all: true }).await?.agents;
                !known.iter().any(|agent| agent.agent_id == id && agent.shadowed)
            }
            Err(error) => error.code() != Some(ErrorCode::AgentNotFound),
        },
    };
    match is_agent {
        true => request.target = Some(id),
        false => request.capability = name.parse().ok(),
    }
    Ok(())
}

fn read_payload(written: &str) -> anyhow::Result<Box<RawValue>> {
    let text = match written.strip_prefix('@') {
        Some(file) => files::read_text(Path::new(file))?,
        None if written == "-" => io::read_to_string(io::stdin()).context("cannot read the payload from stdin")?,
        None => written.to_owned(),
    };
    match strict::from_json(text.as_bytes()) {
        Ok(json) => Ok(json),
        // Broken JSON sent as a string would only confuse the agent.
        Err(cause) if text.trim_start().starts_with(['{', '[']) => bail!("the payload is not valid: {cause}"),
        Err(_) => Ok(to_raw_value(&text)?),
    }
}
