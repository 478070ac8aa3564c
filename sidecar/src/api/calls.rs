//! `/v1/route` and `/v1/call`: two ways to write one call.

use bytes::Bytes;
use http::{HeaderName, header};
use reach_schemas::{
    AgentId, CallRequest, Delivered, Error, ErrorCode, Reply, ReplyStatus, ReplyType, RequestId, Result, strict,
};
use serde_json::value::RawValue;

use super::{
    Api,
    request::{Request, too_large},
    response::{self, JSON, REACH_ERROR, Response, set_header},
};
use crate::{
    access::Principal,
    call::{Answer, AnswerHead, Call, Context, Envelope, Payload, TraceParent, agent_error, as_reply},
    work::sized_work,
};

/// Room for the fields around a payload.
const ENVELOPE_SIZE: usize = 64 * 1024;

const REACH_CONTEXT: HeaderName = HeaderName::from_static("reach-context");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

impl Api {
    pub(super) async fn route(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let refusal = || too_large("The payload", self.max_body);
        let body = request.body(self.max_body + ENVELOPE_SIZE, refusal).await?;
        let (fields, payload) = sized_work(body.len(), move || open_envelope(&body)).await?;
        if payload.len() > self.max_body {
            return Err(refusal());
        }
        let call = self.build_call(request, caller, fields, Some(JSON), Payload::new(payload).await)?;
        let answering = async {
            let (agent, Answer { head, body }) = self.router.call(&call).await?;
            let body = body.collect(self.max_body, || reply_too_large(self.max_body)).await?;
            let (request_id, trace_id) = (call.envelope.request_id.clone(), call.envelope.context.trace_id.clone());
            sized_work(body.len(), move || close_envelope(agent, &head, &body, request_id, trace_id)).await
        };
        answering.await.map_err(|error| traced(error, &call))
    }

    pub(super) async fn call(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let fields = request.query()?;
        let payload = request.body(self.max_body, || too_large("The payload", self.max_body)).await?;
        let payload = Payload::new(payload).await;
        let call = self.build_call(request, caller, fields, request.header(header::CONTENT_TYPE)?, payload)?;
        let (agent, Answer { head, body }) = self.router.call(&call).await.map_err(|error| traced(error, &call))?;

        let mut response = response::with_status(head.status, Response::new(body));
        let headers = [
            (header::CONTENT_TYPE, head.content_type.as_deref()),
            (header::RETRY_AFTER, head.retry_after.as_deref()),
            (REACH_ERROR, head.failure().map(ErrorCode::as_str)),
            (const { HeaderName::from_static("reach-agent") }, Some(agent.as_str())),
            (const { HeaderName::from_static("reach-trace-id") }, Some(call.envelope.context.trace_id.as_str())),
        ];
        for (name, value) in headers {
            value.inspect(|value| set_header(&mut response, name, value));
        }
        Ok(response)
    }

    fn build_call(
        &self,
        request: &Request,
        caller: &Principal,
        mut fields: CallRequest<()>,
        content_type: Option<&str>,
        payload: Payload,
    ) -> Result<Call> {
        let timeout = fields.timeout.map(|seconds| seconds.0);
        if timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(ErrorCode::BadRequest.because("timeout must be more than 0."));
        }
        let mut context = self.context_of(request, &mut fields)?;
        if let Some(claim) = &fields.sender {
            self.tokens.authorize(caller, claim)?;
        }
        // A caller without a name that passes on an agent's context is taken to claim that agent's.
        let serving =
            || context.chain.last().filter(|id| *caller == Principal::Unverified && !self.tokens.is_protected(id));
        let sender = caller.sender(fields.sender.or_else(|| serving().cloned()));
        context.extend(fields.visited_agents.map(|list| list.0).unwrap_or_default(), fields.hops, fields.max_hops)?;
        sender.id.iter().for_each(|id| context.sent_by(id));
        let request_id = key_of(request, fields.request_id)?.unwrap_or_else(|| rand::random::<u128>().into());
        let envelope = Envelope { sender, request_id, content_type: content_type.map(String::from), context };
        Ok(Call { target: fields.target, capability: fields.capability, timeout, envelope, payload })
    }

    /// The context of the call that this one serves, or a new one.
    fn context_of(&self, request: &Request, fields: &mut CallRequest<()>) -> Result<Context> {
        if let Some(passed_on) = request.head.headers.get(REACH_CONTEXT).filter(|value| !value.is_empty()) {
            return Context::from_header(passed_on.as_bytes());
        }
        let parent =
            request.head.headers.get(TRACEPARENT).and_then(|value| value.to_str().ok()?.parse::<TraceParent>().ok());
        Ok(parent.and_then(|parent| self.delivery.context_of(parent.span)).unwrap_or_else(|| {
            let trace_id = fields
                .trace_id
                .take()
                .unwrap_or_else(|| parent.map_or_else(rand::random, |parent| parent.trace).into());
            Context::root(trace_id, parent.is_some_and(|parent| parent.sampled))
        }))
    }
}

fn key_of(request: &Request, in_fields: Option<RequestId>) -> Result<Option<RequestId>> {
    // Our own keys come back when an agent copies its inbound headers. They belong to the call that it serves.
    let is_own = |key: &str| key.starts_with("reach:");
    match (in_fields, request.header(IDEMPOTENCY_KEY)?) {
        (Some(key), _) if !is_own(key.as_str()) => Ok(Some(key)),
        (_, Some(key)) if !is_own(key) => key.parse().map(Some).map_err(|cause| ErrorCode::BadRequest.because(cause)),
        _ => Ok(None),
    }
}

fn open_envelope(body: &Bytes) -> Result<(CallRequest<()>, Bytes)> {
    let fields: CallRequest<&RawValue> = strict::from_json(body)
        .map_err(|cause| ErrorCode::BadRequest.because(format!("The call is not valid: {cause}")))?;
    let (fields, payload) = fields.split();
    Ok((fields, payload.map_or(Bytes::from_static(b"{}"), |json| body.slice_ref(json.get().as_bytes()))))
}

fn close_envelope(
    agent: AgentId,
    head: &AnswerHead,
    body: &[u8],
    request_id: RequestId,
    trace_id: reach_schemas::TraceId,
) -> Result<Response> {
    if head.failure().is_some() {
        return Err(agent_error(&agent, head, body).with(|facts| facts.agent = Some(agent)));
    }
    let (reply, reply_encoding) = as_reply(head, body);
    let mut json = Vec::with_capacity(reply.get().len() + 384);
    let reply = Reply {
        kind: ReplyType::Reply,
        status: ReplyStatus::Delivered,
        agent,
        request_id,
        trace_id,
        reply_encoding,
        reply,
    };
    crate::stored::write_json(&mut json, &reply);
    Ok(response::bytes(JSON, json))
}

fn reply_too_large(limit: usize) -> Error {
    let message =
        format!("The agent's answer is larger than the limit of {limit} bytes. /v1/call streams answers of any size.");
    ErrorCode::TooLarge.because(message).delivered(Delivered::Yes)
}

fn traced(error: Error, call: &Call) -> Error {
    error.with(|facts| facts.trace_id = Some(call.envelope.context.trace_id.clone()))
}
