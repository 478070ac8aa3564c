//! `reach call`

use std::{
    io::{self, IsTerminal},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, bail};
use reach_client::Client;
use reach_schemas::{AgentId, CallRequest, CapabilityName, ErrorCode, Seconds, strict};
use serde_json::value::{RawValue, to_raw_value};

use super::{
    options::{ClientOptions, Place},
    output,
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
    /// Speak as this agent
    #[arg(long, env = "REACH_CALL_SENDER", value_name = "ID")]
    sender: Option<AgentId>,
    /// Give up after this long [default: wait as long as the run takes]
    #[arg(long, env = "REACH_TIMEOUT", value_name = "DURATION")]
    timeout: Option<Seconds>,
    /// The Reach-Context of the call being served, which makes this one a part of it
    #[arg(long, env = "REACH_CONTEXT", value_name = "CONTEXT")]
    context: Option<String>,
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
            sender: self.sender,
            timeout: Some(self.timeout.unwrap_or(NO_TIMEOUT)),
            payload: payload.map(|written| read_payload(written)).transpose()?,
            ..Default::default()
        };
        if let Some(name) = name {
            address(&mut request, name, &client).await?;
        }
        let reply = output::or_json_error(client.route(&request).await, self.client.json)?;
        match serde_json::from_str::<String>(reply.reply.get()) {
            _ if self.client.json => output::json(&reply),
            Ok(text) if io::stdout().is_terminal() => output::line(output::plain(text.trim_end())),
            Ok(text) => output::line(text.strip_suffix('\n').unwrap_or(&text)),
            Err(_) => output::line(reply.reply),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A bare name fills whichever of target and capability is open. If both are, an agent of that id wins.
async fn address(request: &mut CallRequest, name: &str, client: &Client) -> anyhow::Result<()> {
    let id: AgentId = name.parse().map_err(anyhow::Error::msg)?;
    let is_agent = match (&request.target, &request.capability) {
        (Some(_), Some(_)) => bail!("{} is one name too many beside --target and --capability", strict::quoted(name)),
        (Some(_), None) => false,
        (None, Some(_)) => true,
        (None, None) => client.agent(&id).await.err().and_then(|error| error.code()) != Some(ErrorCode::AgentNotFound),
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
