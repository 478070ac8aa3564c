//! `/v1/route` and `/v1/call`: two ways to write one call.

use bytes::Bytes;
use http::{HeaderName, header};
use reach_schemas::{
    AgentId, CallRequest, Delivered, Error, ErrorCode, Reply, ReplyStatus, ReplyType, RequestId, Result, TaskId,
    TraceId, strict,
};
use serde_json::value::RawValue;

use super::{
    Api,
    order::Order,
    request::{Request, too_large},
    response::{self, JSON, REACH_ERROR, REACH_REPLAYED, Response, marked_if, set_header},
};
use crate::{
    access::Principal,
    call::{ANSWERS, Answer, AnswerHead, Payload, a2a::MESSAGE_TYPE, agent_error, as_reply},
    routing::Routed,
    stored::write_json,
    tasks::Terms,
    work::sized_work,
};

/// Room for the fields around a payload.
pub const ENVELOPE_SIZE: usize = 64 * 1024;

/// What a reply says beside the agent's answer.
struct Receipt {
    agent: AgentId,
    request_id: RequestId,
    trace_id: TraceId,
    task_id: Option<TaskId>,
    is_replay: bool,
}

impl Api {
    pub(super) async fn route(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let refusal = || too_large("The payload", self.max_body);
        let body = request.body(self.max_body + ENVELOPE_SIZE, refusal).await?;
        let (fields, payload) = sized_work(body.len(), move || open_envelope(&body)).await?;
        if payload.len() > self.max_body {
            return Err(refusal());
        }
        let order = self.take_order(request, caller, fields, Some(JSON), Payload::new(payload).await).await?;
        let answering = async {
            if let Some(terms) = order.async_terms() {
                return Box::pin(self.submit(&order, terms)).await;
            }
            let (receipt, Answer { head, body }) = self.place(&order).await?;
            let body = body.collect(&ANSWERS, self.max_body, || reply_too_large(self.max_body)).await?;
            sized_work(body.len(), move || close_envelope(receipt, &head, &body)).await
        };
        answering.await.map_err(|error| order.traced(error))
    }

    pub(super) async fn call(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let fields = request.query()?;
        let payload = request.body(self.max_body, || too_large("The payload", self.max_body)).await?;
        let payload = Payload::new(payload).await;
        // Only `/a2a` may label a payload as a message whose ids are checked already.
        let label = request.header(header::CONTENT_TYPE)?.map(|label| if label == MESSAGE_TYPE { JSON } else { label });
        let mut order = self.take_order(request, caller, fields, label, payload).await?;
        order.call.takes_stream = true;
        if let Some(terms) = order.async_terms() {
            return Box::pin(self.submit(&order, terms)).await.map_err(|error| order.traced(error));
        }
        let (receipt, Answer { head, body }) = self.place(&order).await.map_err(|error| order.traced(error))?;

        let mut response = response::with_status(head.status, Response::new(body));
        let task_id = receipt.task_id.map(|id| id.to_string());
        let headers = [
            (header::CONTENT_TYPE, head.content_type.as_deref()),
            (header::RETRY_AFTER, head.retry_after.as_deref()),
            (REACH_ERROR, head.failure().map(ErrorCode::as_str)),
            (REACH_REPLAYED, receipt.is_replay.then_some("true")),
            (const { HeaderName::from_static("reach-agent") }, Some(receipt.agent.as_str())),
            (const { HeaderName::from_static("reach-trace-id") }, Some(receipt.trace_id.as_str())),
            (const { HeaderName::from_static("reach-task-id") }, task_id.as_deref()),
        ];
        for (name, value) in headers {
            value.inspect(|value| set_header(&mut response, name, value));
        }
        Ok(response)
    }

    async fn place(&self, Order { call, terms, .. }: &Order) -> Result<(Receipt, Answer)> {
        let Routed { agent, answer, replay_of } = self.router.call(call, terms.as_ref()).await?;
        let receipt = Receipt {
            agent,
            request_id: call.envelope.request_id.clone(),
            is_replay: replay_of.is_some(),
            trace_id: replay_of.unwrap_or_else(|| call.envelope.context.trace_id.clone()),
            task_id: terms.as_ref().map(|terms| terms.id),
        };
        Ok((receipt, answer))
    }

    async fn submit(&self, order: &Order, terms: &Terms) -> Result<Response> {
        let (task, is_repeat) = self.router.submit(&order.call, terms).await?;
        Ok(marked_if(is_repeat, response::with_status(202, self.task_response(&task).await?)))
    }
}

fn open_envelope(body: &Bytes) -> Result<(CallRequest<()>, Bytes)> {
    let fields: CallRequest<&RawValue> = strict::from_json(body)
        .map_err(|cause| ErrorCode::BadRequest.because(format!("The call is not valid: {cause}")))?;
    let (fields, payload) = fields.split();
    Ok((fields, payload.map_or(Bytes::from_static(b"{}"), |json| body.slice_ref(json.get().as_bytes()))))
}

fn close_envelope(receipt: Receipt, head: &AnswerHead, body: &[u8]) -> Result<Response> {
    let Receipt { agent, request_id, trace_id, task_id, is_replay } = receipt;
    if head.failure().is_some() {
        return Err(agent_error(&agent, head, body).with(|facts| {
            (facts.agent, facts.trace_id, facts.task_id) = (Some(agent), Some(trace_id), task_id);
            facts.replayed = is_replay.then_some(true);
        }));
    }
    let (reply, reply_encoding) = as_reply(head, body);
    let mut json = Vec::with_capacity(reply.get().len() + 384);
    let (kind, status) = (ReplyType::Reply, ReplyStatus::Delivered);
    write_json(&mut json, &Reply { kind, status, agent, request_id, trace_id, task_id, reply_encoding, reply });
    Ok(marked_if(is_replay, response::bytes(JSON, json)))
}

fn reply_too_large(limit: usize) -> Error {
    let message =
        format!("The agent's answer is larger than the limit of {limit} bytes. /v1/call streams answers of any size.");
    ErrorCode::TooLarge.because(message).delivered(Delivered::Yes)
}
