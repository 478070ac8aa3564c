//! The HTTP request that an agent gets, and reading its answer.

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Body as _;
use reach_schemas::{CapabilityName, Delivered, Result, TaskId};

use crate::{
    call::{Answer, AnswerHead, Body, Context, Envelope, LONGEST_HEADER},
    hosting::{Connection, Door, connection_lost},
};

/// An answer of known length up to this size is passed on in one piece.
const SMALL_ANSWER: u64 = 256 * 1024;

/// What an agent is told of a call.
pub struct Handover<'a> {
    pub envelope: &'a Envelope,
    pub capability: Option<&'a CapabilityName>,
    pub payload: &'a Bytes,
    pub attempt: u32,
    pub task: Option<TaskId>,
    pub is_result: bool,
}

impl Handover<'_> {
    /// `context` is the one in which the agent serves the call, and `span` this delivery's own id.
    pub fn request(&self, context: &Context, span: u64) -> Request<Full<Bytes>> {
        let Self { envelope, capability, payload, attempt, task, is_result } = *self;
        let mut headers = HeaderMap::with_capacity(12);
        // The values share one allocation. Each is a checked name, our own text, or was itself a header.
        let mut text = BytesMut::with_capacity(512);
        macro_rules! set {
        ($name:literal, $($piece:expr),+) => {{
            $(text.extend_from_slice($piece.as_bytes());)+
            if let Ok(value) = HeaderValue::from_maybe_shared(text.split().freeze()) {
                headers.insert(const { HeaderName::from_static($name) }, value);
            }
        }};
    }
        set!("reach-sender", envelope.sender.name());
        set!("reach-sender-verified", if envelope.sender.is_verified() { "true" } else { "false" });
        set!("reach-request-id", envelope.request_id.as_str());
        set!("reach-attempt", attempt.to_string());
        set!("reach-context", context.to_header());
        set!("reach-chain", context.chain.join(","));
        match task.map(|id| id.to_string()) {
            Some(id) => {
                set!("reach-task-id", id);
                set!("idempotency-key", "reach:", id);
            }
            // Nobody chose this one, so it is random.
            None => set!("idempotency-key", "reach:", envelope.request_id.as_str()),
        }
        if is_result {
            set!("reach-kind", "result");
        }
        set!("traceparent", context.trace_parent(span).to_string());
        if let Some(capability) = capability {
            set!("reach-capability", capability.as_str());
        }
        if let Some(content_type) = &envelope.content_type {
            set!("content-type", content_type);
        }
        // hyper leaves it out for an empty body, which simple servers cannot read.
        headers.insert(header::CONTENT_LENGTH, payload.len().into());

        let mut request = Request::new(Full::new(payload.clone()));
        (*request.method_mut(), *request.headers_mut()) = (Method::POST, headers);
        request
    }
}

pub async fn exchange(door: Door, request: Request<Full<Bytes>>) -> Result<Answer> {
    match door {
        Door::Http(connection) => exchange_http(connection, request).await,
        Door::A2a(connection, agent) => Box::pin(agent.answer(connection, request.map(take_bytes))).await,
        Door::Command(command) => Box::pin(async move { command.answer(request.map(take_bytes)).await }).await,
    }
}

fn take_bytes(body: Full<Bytes>) -> Bytes {
    body.into_inner().unwrap_or_default()
}

async fn exchange_http(mut connection: Connection, request: Request<Full<Bytes>>) -> Result<Answer> {
    let (response, body) = connection.send(request).await?.into_parts();
    let text =
        |name| response.headers.get(name)?.to_str().ok().filter(|text| text.len() <= LONGEST_HEADER).map(String::from);
    let head = AnswerHead {
        status: response.status.as_u16(),
        content_type: text(header::CONTENT_TYPE),
        retry_after: text(header::RETRY_AFTER),
    };
    let is_event_stream =
        head.content_type.as_ref().is_some_and(|label| label.contains("event-stream") || label.contains("ndjson"));
    let is_small = body.size_hint().exact().is_some_and(|length| length <= SMALL_ANSWER);
    if is_small && !is_event_stream && !response.headers.contains_key(header::CONTENT_ENCODING) {
        let whole = body.collect().await.map_err(|cause| connection_lost(&cause, Delivered::Yes))?.to_bytes();
        connection.release();
        return Ok(Answer { head, body: Body::Whole(whole) });
    }
    Ok(Answer { head, body: connection.into_body(&response.headers, body)? })
}
