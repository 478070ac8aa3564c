//! An agent that speaks A2A: its manifest from its card, and a call to it as a message.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use a2a::{AgentCard, JsonRpcError, StreamResponse, error_code, methods};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderValue, Method, Request, header, request::Parts};
use http_body_util::{BodyExt, Full, Limited};
use reach_schemas::{AgentId, Delivered, Error, ErrorCode, Result, as_name, strict::quoted};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tokio::time::{sleep, timeout};
use url::Url;

use super::{Connection, Endpoint, Hosting, a2a_ids::PrivateIds, connection_lost};
use crate::{
    access::{Provenance, Tokens},
    call::{
        Answer, AnswerHead, Body,
        a2a::{CancelOrder, EVENTS_TYPE, MESSAGE_TYPE, Progress, SKILL_KEYS},
        agent_error,
    },
    retry::Backoff,
    stored::to_json,
    work::sized_work,
};

/// The key of a manifest's `metadata` for [`A2aAgent::skill_ids`].
pub const SKILL_IDS: &str = "a2a_skill_ids";

const CARD_PATH: &str = ".well-known/agent-card.json";
const LARGEST_CARD: usize = 1 << 20;
const CARD_TIMEOUT: Duration = Duration::from_secs(10);

/// Of all that the agent says about one call.
const LARGEST_ANSWER: usize = 128 << 20;

/// An error is kept in its task's record, which has to stay small.
const LONGEST_FAILURE: usize = 2000;

impl Hosting {
    /// Fills in, from the card that a manifest names, what the manifest leaves out. Any other stays as it is.
    pub async fn complete_from_card(&self, mut document: Value, from: Provenance) -> Result<Value> {
        let is_full_form = document.get("agent").is_some();
        let Some(written) = document.get("agent").unwrap_or(&document).get("a2a_card").and_then(Value::as_str) else {
            return Ok(document);
        };
        let unusable = |cause: &dyn std::fmt::Display| {
            ErrorCode::BadManifest.because(format!("The A2A card cannot be used: {cause}."))
        };
        let mut url = Url::parse(written)
            .ok()
            .filter(|url| url.scheme().starts_with("http"))
            .ok_or_else(|| unusable(&"a2a_card is no http or https URL"))?;
        if !url.path().ends_with(".json") {
            url.set_path(&format!("{}/{CARD_PATH}", url.path().trim_end_matches('/')));
        }
        let endpoint = Endpoint::new(url.clone(), None, from, self.policy.clone()).map_err(|cause| unusable(&cause))?;
        let fetching = async {
            let mut connection = endpoint.connect().await?;
            let (head, body) = connection.send(Request::default()).await?.into_parts();
            let body = connection.into_body(&head.headers, body)?;
            let body = Limited::new(body, LARGEST_CARD).collect().await.map_err(|cause| unusable(&cause))?.to_bytes();
            if head.status.is_success() {
                Ok(body)
            } else {
                Err(unusable(&format_args!("{url} answers {}", head.status)))
            }
        };
        let body =
            timeout(CARD_TIMEOUT, fetching).await.map_err(|_| unusable(&format_args!("{url} does not answer")))?;
        let body =
            body.map_err(
                |error| if error.code == ErrorCode::AgentUnreachable { unusable(&error.message) } else { error },
            )?;
        let card: AgentCard =
            serde_json::from_slice(&body).map_err(|cause| unusable(&format_args!("it is not of A2A 1.0 ({cause})")))?;

        let skill = |skill: &a2a::AgentSkill| json!({"name": as_name(&skill.id), "description": skill.description, "tags": skill.tags});
        if document.get("capabilities").is_none() {
            document["capabilities"] = card.skills.iter().map(skill).collect();
        }
        let agent = if is_full_form { &mut document["agent"] } else { &mut document };
        if agent.get("endpoint").is_none() {
            agent["endpoint"] = interface(&card, &url).map_err(|cause| unusable(&cause))?.as_str().into();
        }
        let renamed =
            card.skills.iter().map(|skill| (as_name(&skill.id), skill.id.as_str())).filter(|(name, id)| name != id);
        let skill_ids: BTreeMap<_, _> = renamed.collect();
        if !skill_ids.is_empty() && (agent["metadata"].is_null() || agent["metadata"].is_object()) {
            agent["metadata"][SKILL_IDS] = json!(skill_ids);
        }
        let id = agent.get("name").cloned().unwrap_or(as_name(&card.name).into());
        for (field, value) in [
            ("id", id),
            ("name", card.name.into()),
            ("description", card.description.into()),
            ("health", url.as_str().into()),
        ] {
            agent[field] = agent.get(field).cloned().unwrap_or(value);
        }
        Ok(document)
    }
}

/// A card must not send our calls, and the agent's token, to another host than its own.
fn interface(card: &AgentCard, card_url: &Url) -> Result<Url, String> {
    let is_usable = |offered: &&a2a::AgentInterface| {
        offered.protocol_binding == a2a::TRANSPORT_PROTOCOL_JSONRPC && offered.protocol_version.starts_with('1')
    };
    let offered = card.supported_interfaces.iter().find(is_usable).ok_or("it has no JSONRPC interface of A2A 1.0")?;
    let mut url = card_url.join(&offered.url).map_err(|cause| format!("its interface's URL is malformed ({cause})"))?;
    if matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "0.0.0.0" | "[::1]")) {
        url.set_host(card_url.host_str()).map_err(|cause| cause.to_string())?;
    }
    let is_same_host = url.host() == card_url.host() && (url.scheme() == "https" || card_url.scheme() == "http");
    is_same_host.then_some(url).ok_or_else(|| {
        format!(
            "its interface {} is not where the card is; if that is right, give it as `endpoint`",
            quoted(&offered.url)
        )
    })
}

pub struct A2aAgent {
    pub id: AgentId,
    pub tokens: Arc<Tokens>,
    pub endpoint: Arc<Endpoint>,
    pub authorization: Option<HeaderValue>,
    /// Its own ids for the skills that have other names here.
    pub skill_ids: Value,
    /// Until it has said otherwise.
    pub streams: AtomicBool,
}

/// One call. Dropping it before the agent's task is over cancels that.
struct Exchange {
    agent: Arc<A2aAgent>,
    headers: HeaderMap,
    events: BoxStream<'static, Result<Result<Value, JsonRpcError>>>,
    progress: Progress,
    pauses: Backoff,
}

#[derive(Deserialize)]
struct RpcAnswer {
    #[serde(default)]
    result: Value,
    error: Option<JsonRpcError>,
}

fn head(status: u16, content_type: &str) -> AnswerHead {
    AnswerHead { status, content_type: Some(content_type.into()), retry_after: None }
}

#[derive(Default, Deserialize)]
struct Written<'a> {
    #[serde(borrow)]
    message: Option<BTreeMap<String, &'a RawValue>>,
}

/// A payload as a message: text as text, other JSON as data, and anything else as a file. `{"message": …}` is one already.
/// Also returns the id that it came with. Without `ids`, those in the message are the agent's own already.
fn message_of(
    headers: &HeaderMap,
    skill: Option<&str>,
    payload: &[u8],
    ids: Option<&mut PrivateIds>,
) -> Result<(Vec<u8>, Value)> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let json = serde_json::from_slice::<&RawValue>(payload)
        .ok()
        .filter(|_| !text("content-type").is_some_and(|label| label.starts_with("text/")));
    let written = json.filter(|json| json.get().starts_with('{') && json.get().contains("\"parts\""));
    let written: Written<'_> = written.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default();
    let mut given = written.message.filter(|fields| fields.contains_key("parts")).unwrap_or_default();
    // As they were written, so that numbers keep their digits.
    let parts = match (given.remove("parts"), json) {
        (Some(parts), _) => parts.get().into(),
        (None, Some(json)) if json.get().starts_with('"') => format!("[{{\"text\":{json}}}]"),
        (None, Some(json)) => format!("[{{\"data\":{json}}}]"),
        (None, None) => match str::from_utf8(payload) {
            Ok(text) => json!([{"text": text}]).to_string(),
            Err(_) => json!([{"raw": BASE64_STANDARD.encode(payload), "mediaType": text("content-type")}]).to_string(),
        },
    };
    let mut message = json!({"role": "ROLE_USER"});
    let fields = given.into_iter().map(|(name, value)| (name, serde_json::from_str(value.get()).unwrap_or_default()));
    let fields = match ids {
        Some(ids) => ids.for_agent(fields.collect())?,
        None => fields.collect(),
    };
    fields.into_iter().for_each(|(name, value)| message[name] = value);
    // The caller must not name another skill than the one whose rules it has passed.
    if let Some(skill) = skill {
        let mut metadata = message["metadata"].as_object().cloned().unwrap_or_default();
        metadata.retain(|key, _| !SKILL_KEYS.contains(&key.as_str()));
        metadata.insert("skill".into(), skill.into());
        message["metadata"] = metadata.into();
    }
    // The same for each run of one call, and never the same for two senders.
    let their_id = std::mem::replace(&mut message["messageId"], text("idempotency-key").into());
    Ok(([b"{\"parts\":", parts.as_bytes(), b",", &to_json(&message)[1..]].concat(), their_id))
}

impl A2aAgent {
    /// `request` is what any other agent would get.
    pub async fn answer(self: Arc<Self>, connection: Connection, request: Request<Bytes>) -> Result<Answer> {
        let (Parts { mut headers, .. }, payload) = request.into_parts();
        let wants_events = headers.get(header::CONTENT_TYPE).is_some_and(|label| label == MESSAGE_TYPE);
        let to_cancel = serde_json::from_slice::<CancelOrder>(&payload).ok().filter(|_| wants_events);
        let capability = headers.get("reach-capability").and_then(|name| name.to_str().ok());
        let skill = capability.map(|name| self.skill_ids[name].as_str().unwrap_or(name).to_owned());
        let for_message = headers.clone();
        let mut ids = PrivateIds::new(self.tokens.salt().await?, &self.id, &headers);
        let writing = move |payload: Bytes| {
            // Only `/a2a` sends that type, and it has ids of its own for its callers.
            let written = message_of(&for_message, skill.as_deref(), &payload, (!wants_events).then_some(&mut ids));
            written.map(|written| (written, ids))
        };
        let ((message, their_id), ids) = sized_work(payload.len(), move || writing(payload)).await?;
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("a2a-version", HeaderValue::from_static(a2a::VERSION));
        headers.extend(self.authorization.clone().map(|token| (header::AUTHORIZATION, token)));
        let pauses = Backoff::up_to(Duration::from_secs(2));
        let mut exchange =
            Exchange { agent: self, headers, events: stream::empty().boxed(), progress: Progress::default(), pauses };
        let first = match to_cancel {
            Some(order) => exchange.ask(Some(connection), methods::CANCEL_TASK, json!({"id": order.cancel})).await?,
            None => exchange.begin(connection, &message).await?,
        };
        if wants_events {
            let rest = stream::try_unfold(exchange, async |mut exchange| match exchange.next().await? {
                None if exchange.progress.has_failed() => Err(exchange.failure()),
                event => Ok(event.map(|event| (event, exchange))),
            });
            // The first line is no event. By it, a repeat of the message is known once the payload is gone.
            let lines = stream::iter([json!({"messageId": their_id}), first].map(Ok))
                .chain(rest)
                .map_ok(|event| [to_json(&event), vec![b'\n']].concat().into());
            return Ok(Answer { head: head(200, EVENTS_TYPE), body: Body::streamed(None, lines) });
        }
        while exchange.next().await?.is_some() {}
        let (task, is_message) = (ids.for_caller(exchange.progress.task.clone()), exchange.progress.is_message);
        let mut reply = json!({"state": task.status.state, "text": exchange.progress.text()});
        match is_message {
            true => reply["message"] = json!(task.status.message),
            false => reply["task"] = json!(task),
        }
        let status = if exchange.progress.has_failed() { 500 } else { 200 };
        Ok(Answer { head: head(status, "application/json"), body: Body::Whole(to_json(&reply).into()) })
    }
}

impl Exchange {
    async fn begin(&mut self, connection: Connection, message: &[u8]) -> Result<Value> {
        let mut connection = Some(connection);
        if self.agent.streams.load(Relaxed) {
            self.send(connection.take(), methods::SEND_STREAMING_MESSAGE, &[b"{\"message\":", message, b"}"].concat())
                .await?;
            match self.events.try_next().await? {
                Some(Err(refusal))
                    if refusal.code == error_code::UNSUPPORTED_OPERATION
                        && refusal.message.to_lowercase().contains("stream") =>
                {
                    self.agent.streams.store(false, Relaxed)
                }
                Some(first) => return self.take(first),
                None => return Err(self.broken_off()),
            }
        }
        // At once, since only then is there an id to cancel it by.
        let params = [b"{\"configuration\":{\"returnImmediately\":true},\"message\":", message, b"}"].concat();
        self.send(connection, methods::SEND_MESSAGE, &params).await?;
        let first = self.events.try_next().await?.ok_or_else(|| self.broken_off())?;
        self.take(first)
    }

    /// `None` once the task is over. Without a stream, or after one has ended early, the agent is asked.
    async fn next(&mut self) -> Result<Option<Value>> {
        while !self.progress.is_over() {
            if let Ok(Some(event)) = self.events.try_next().await {
                return self.take(event).map(Some);
            }
            sleep(self.pauses.next_delay()).await;
            let (before, params) =
                (self.progress.task.status.clone(), json!({"id": self.progress.task.id, "historyLength": 0}));
            let event = self.ask(None, methods::GET_TASK, params).await?;
            if self.progress.task.status != before {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// For a method that answers with the task.
    async fn ask(&mut self, connection: Option<Connection>, method: &str, params: Value) -> Result<Value> {
        self.send(connection, method, &to_json(&params)).await.map_err(|_| self.broken_off())?;
        let answer = self.events.try_next().await?.ok_or_else(|| self.broken_off())?;
        self.events = stream::empty().boxed();
        self.take(answer.map(|task| json!({"task": task})))
    }

    fn take(&mut self, event: Result<Value, JsonRpcError>) -> Result<Value> {
        let event = event.map_err(|error| {
            self.error(
                json!({"code": error.code, "message": error.message.chars().take(LONGEST_FAILURE).collect::<String>()}),
            )
        })?;
        let parsed = StreamResponse::deserialize(&event).map_err(|cause| {
            self.error(format!("its answer is not of A2A 1.0: {}", quoted(&cause.to_string())).into())
        })?;
        self.progress.apply(parsed);
        Ok(event)
    }

    fn request(&self, method: &str, params: &[u8]) -> Request<Full<Bytes>> {
        let body =
            [format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":"#).as_bytes(), params, b"}"].concat();
        let mut headers = self.headers.clone();
        headers.insert(header::CONTENT_LENGTH, body.len().into());
        let mut request = Request::new(Full::new(body.into()));
        (*request.method_mut(), *request.headers_mut()) = (Method::POST, headers);
        request
    }

    /// Its answers then come from `events`.
    async fn send(&mut self, connection: Option<Connection>, method: &str, params: &[u8]) -> Result<()> {
        let mut connection = match connection {
            Some(connection) => connection,
            None => self.agent.endpoint.connect().await?,
        };
        let (answer, body) = connection.send(self.request(method, params)).await?.into_parts();
        let body = connection.into_body(&answer.headers, body)?;
        let (body, id, status) = (Limited::new(body, LARGEST_ANSWER), self.agent.id.clone(), answer.status.as_u16());
        let lost = |cause: &dyn std::fmt::Display| connection_lost(cause, Delivered::Yes);
        let parse = move |json: &[u8]| match serde_json::from_slice::<RpcAnswer>(json) {
            Ok(RpcAnswer { result, error }) if error.is_some() || !result.is_null() => {
                Ok(error.map_or(Ok(result), Err))
            }
            _ => Err(agent_error(&id, &head(status.max(400), "text/plain"), &json[..json.len().min(LONGEST_FAILURE)])),
        };
        self.events = if answer
            .headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|label| label.as_bytes().starts_with(b"text/event-stream"))
        {
            let events =
                sse_stream::SseStream::new(body.map_err(std::io::Error::other)).map_err(move |cause| lost(&cause));
            events
                .try_filter_map(move |event| {
                    std::future::ready(event.data.map(|json| parse(json.as_bytes())).transpose())
                })
                .boxed()
        } else {
            let whole = body.collect().await.map_err(|cause| lost(&cause))?.to_bytes();
            stream::iter([parse(&whole)]).boxed()
        };
        Ok(())
    }

    fn error(&self, reply: Value) -> Error {
        agent_error(&self.agent.id, &head(500, "application/json"), &to_json(&reply))
    }

    fn failure(&self) -> Error {
        self.error(json!({"state": self.progress.task.status.state, "text": self.progress.text().chars().take(LONGEST_FAILURE).collect::<String>()}))
    }

    fn broken_off(&self) -> Error {
        connection_lost(&"its task is not over", Delivered::Yes)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.progress.is_over() && !self.progress.task.id.is_empty() {
            let (endpoint, request) = (
                self.agent.endpoint.clone(),
                self.request(methods::CANCEL_TASK, &to_json(&json!({"id": self.progress.task.id}))),
            );
            tokio::spawn(timeout(CARD_TIMEOUT, async move { endpoint.connect().await?.send(request).await }));
        }
    }
}
