//! `reach mcp`: MCP on stdio. Each message goes to the sidecar's `/mcp`, so that the tools exist once.

use std::process::ExitCode;

use bytes::Bytes;
use clap::builder::FalseyValueParser;
use foldhash::HashMap;
use futures_util::{
    StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use reach_client::Client;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    sync::Mutex,
};

use super::{
    options::{ClientOptions, Place},
    output,
};
use crate::{access::Tokens, data_dir::Announcement, host::files, secret::Secret, stored::to_json};

/// Who a coding assistant is, unless it is given a token.
const ASSISTANT: &str = "assistant";

#[derive(clap::Args)]
pub struct Mcp {
    /// The Reach-Context of the call being served, which makes the tools' calls a part of it
    #[arg(long, env = "REACH_CONTEXT", value_name = "CONTEXT")]
    context: Option<String>,
    /// Without a token, act as operator and not as the agent `assistant`
    #[arg(long, env = "REACH_MCP_OPERATOR", value_parser = FalseyValueParser::new())]
    operator: bool,
    #[command(flatten)]
    client: ClientOptions,
}

/// What HTTP wants to have said again in headers.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    id: Option<Value>,
    method: Option<String>,
    params: Option<Params>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Params {
    name: Option<String>,
    #[serde(rename = "requestId")]
    request_id: Value,
    #[serde(rename = "_meta")]
    meta: Value,
}

impl Mcp {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let mut lines = BufReader::with_capacity(1 << 20, tokio::io::stdin()).split(b'\n');
        let (mut is_open, client) = (true, Mutex::new(None));
        let (mut under_way, mut stoppers) = (FuturesUnordered::new(), HashMap::<String, AbortHandle>::default());
        while is_open || !under_way.is_empty() {
            tokio::select! {
                line = lines.next_segment(), if is_open => match line? {
                    None => is_open = false,
                    Some(line) if line.trim_ascii().is_empty() => {}
                    Some(line) => {
                        // One that cannot be read goes on as a request, for the sidecar to say what is wrong with it.
                        let message = serde_json::from_slice(&line).unwrap_or(Message { id: Some(Value::Null), ..Default::default() });
                        if message.method.as_deref() == Some("notifications/cancelled") {
                            stoppers.remove(&message.params.unwrap_or_default().request_id.to_string()).inspect(AbortHandle::abort);
                        } else if let Some(id) = message.id.as_ref().map(Value::to_string) {
                            let (forwarding, stopper) = abortable(self.forward(place, &client, message, line.into()));
                            stoppers.insert(id.clone(), stopper);
                            under_way.push(async move { (id, forwarding.await) });
                        }
                    }
                },
                Some((id, answer)) = under_way.next() => {
                    stoppers.remove(&id);
                    answer.map_or(Ok(()), |answer| output::bytes(&[answer.trim_ascii(), b"\n"].concat()))?;
                }
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The sidecar is looked for again after a failure: it may be started after the assistant, or move.
    async fn forward(&self, place: &Place, known: &Mutex<Option<Client>>, message: Message, line: Bytes) -> Bytes {
        let params = message.params.unwrap_or_default();
        let headers = [
            ("mcp-method", message.method.as_deref()),
            ("mcp-name", params.name.as_deref()),
            ("mcp-protocol-version", params.meta["io.modelcontextprotocol/protocolVersion"].as_str()),
        ];
        let forwarding = async {
            let client = match &mut *known.lock().await {
                Some(client) => client.clone(),
                unknown => unknown.insert(self.connect(place).await?.within(self.context.as_deref())?).clone(),
            };
            anyhow::Ok(
                client
                    .mcp(
                        line,
                        headers
                            .into_iter()
                            .filter_map(|(name, value)| Some((name, value.filter(|value| value.is_ascii())?))),
                    )
                    .await?,
            )
        };
        match forwarding.await {
            Ok(answer) => answer,
            Err(error) => {
                *known.lock().await = None;
                let error = json!({"code": -32603, "message": format!("{error:#}")});
                to_json(&json!({"jsonrpc": "2.0", "id": message.id, "error": error})).into()
            }
        }
    }

    async fn connect(&self, place: &Place) -> anyhow::Result<Client> {
        let token = match (self.client.given_token()?, self.client.local_sidecar(place)) {
            (Some(token), _) => Some(token),
            (None, Some(sidecar)) if self.operator || place.as_operator => Some(sidecar.operator_token),
            (None, Some(sidecar)) if place.may_use_credentials() => Some(self.assistant_token(place, sidecar).await?),
            (None, _) => None,
        };
        self.client.client_with(place, token)
    }

    /// It is kept in the data folder, so that the assistant finds its tasks and jobs again after a restart.
    async fn assistant_token(&self, place: &Place, sidecar: Announcement) -> anyhow::Result<Secret> {
        let folder = place.data_dir()?.token_folder(&sidecar.mesh);
        if let Ok(kept) = files::read_text(&folder.join(format!("{ASSISTANT}.token"))).map(|text| Secret::from(&*text))
            && let Ok(client) = self.client.client_with(place, Some(kept.clone()))
            && client.status().await.is_ok_and(|status| status.caller == ASSISTANT)
        {
            return Ok(kept);
        }
        let tokens = Tokens::open(&sidecar.broker.connect(sidecar.mesh).await?, None).await?;
        let (token, _) = tokens.kept_in(&folder, &ASSISTANT.parse().map_err(anyhow::Error::msg)?).await?;
        Ok(token)
    }
}
