//! `reach mcp`: MCP on stdio. Each message goes to the sidecar's `/mcp`, so that the tools exist once.

use std::process::ExitCode;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::{
    StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{
    options::{ClientOptions, Place},
    output,
};
use crate::stored::to_json;

#[derive(clap::Args)]
pub struct Mcp {
    /// The Reach-Context of the call being served, which makes the tools' calls a part of it
    #[arg(long, env = "REACH_CONTEXT", value_name = "CONTEXT")]
    context: Option<String>,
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
        let (mut is_open, client) = (true, parking_lot::Mutex::new(None));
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
    async fn forward(
        &self,
        place: &Place,
        known: &parking_lot::Mutex<Option<reach_client::Client>>,
        message: Message,
        line: Bytes,
    ) -> Bytes {
        let params = message.params.unwrap_or_default();
        let headers = [
            ("mcp-method", message.method.as_deref()),
            ("mcp-name", params.name.as_deref()),
            ("mcp-protocol-version", params.meta["io.modelcontextprotocol/protocolVersion"].as_str()),
        ];
        let forwarding = async {
            let client = known
                .lock()
                .clone()
                .map_or_else(|| anyhow::Ok(self.client.client(place)?.within(self.context.as_deref())?), Ok)?;
            *known.lock() = Some(client.clone());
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
        forwarding.await.unwrap_or_else(|error| {
            *known.lock() = None;
            to_json(&json!({"jsonrpc": "2.0", "id": message.id, "error": {"code": -32603, "message": format!("{error:#}")}})).into()
        })
    }
}
