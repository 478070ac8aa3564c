//! A message as a call.

use a2a::{A2AError, SendMessageConfiguration};
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use reach_schemas::{CallRequest, Delivered, ErrorCode, Mode, Seconds, TraceId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use super::{
    Refusal, Rpc, parameters,
    task::{Shown, Turn, key_of_turn_after},
};
use crate::{
    api::{
        request::{Request, too_large},
        response::{self, JSON, Response},
        tasks::Intent,
    },
    call::{
        ANSWERS, Payload,
        a2a::{CancelOrder, MESSAGE_TYPE, SKILL_KEYS},
    },
    digest::digest,
    stored::to_json,
    tasks::LONGEST_LIFE,
    work::sized_work,
};

#[derive(Deserialize)]
struct Sending<'a> {
    #[serde(borrow)]
    message: Message<'a>,
    configuration: Option<SendMessageConfiguration>,
    #[serde(default)]
    metadata: Value,
}

/// With its parts as they were written, so that a payload keeps its digits.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message<'a> {
    message_id: String,
    role: a2a::Role,
    #[serde(borrow)]
    parts: Vec<Part<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    task_id: Option<String>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    metadata: Value,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    extensions: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Part<'a> {
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub text: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub data: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub raw: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filename: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Value>,
}

impl Message<'_> {
    /// One part is the payload itself, and several texts are one. Anything else goes as `{"parts": […]}`.
    fn payload(&self, source: &Bytes) -> Result<(Bytes, String), A2AError> {
        let text = |json: &RawValue| {
            serde_json::from_str::<String>(json.get())
                .map_err(|_| A2AError::invalid_params("`text` and `raw` must be strings."))
        };
        Ok(match &self.parts[..] {
            [Part { text: Some(json), .. }] if json.get().starts_with('"') => {
                (source.slice_ref(json.get().as_bytes()), JSON.into())
            }
            [Part { data: Some(json), .. }] => (source.slice_ref(json.get().as_bytes()), JSON.into()),
            [Part { raw: Some(json), media_type, .. }] => {
                let media_type = media_type.as_ref().filter(|label| *label != MESSAGE_TYPE);
                // ProtoJSON takes either alphabet, with or without padding.
                let bytes = BASE64_STANDARD_NO_PAD
                    .decode(text(json)?.trim_end_matches('=').replace('-', "+").replace('_', "/"))
                    .map_err(|_| A2AError::invalid_params("`raw` must be base64."))?;
                let is_label = |label: &&String| label.len() < 256 && http::HeaderValue::from_str(label).is_ok();
                (bytes.into(), media_type.filter(is_label).cloned().unwrap_or("application/octet-stream".into()))
            }
            parts if parts.iter().all(|part| part.text.is_some()) => (
                to_json(
                    &parts.iter().filter_map(|part| part.text).map(text).collect::<Result<Vec<_>, _>>()?.join("\n"),
                )
                .into(),
                JSON.into(),
            ),
            parts => ([b"{\"parts\":", &to_json(&parts)[..], b"}"].concat().into(), JSON.into()),
        })
    }
}

fn parsed<T: std::str::FromStr<Err = String>>(text: Option<&str>) -> Result<Option<T>, A2AError> {
    text.filter(|text| !text.is_empty()).map(str::parse).transpose().map_err(A2AError::invalid_params)
}

impl Rpc {
    /// Two callers who choose the same id must not share a conversation at the agent.
    async fn private_id(&self, chosen: &str) -> Result<TraceId, Refusal> {
        let key = digest(&[b"context", chosen.as_bytes()]).into();
        Ok(self.api.tasks.id_for(&self.caller.sender(None), &key).await?.0.into())
    }

    fn next_turn(&self, Turn { record, .. }: &Turn) -> Result<CallRequest<()>, A2AError> {
        // Its key is found again only under the same sender.
        if self.caller.sender(None) != *record.owner() {
            return Err(A2AError::unsupported_operation("Only the task's sender can answer or end its question."));
        }
        Ok(CallRequest {
            target: Some(self.agent.clone()),
            capability: record.capability.clone(),
            request_id: parsed(Some(&key_of_turn_after(record.id())))?,
            trace_id: Some(record.envelope.context.trace_id.clone()),
            timeout: Some(Seconds(LONGEST_LIFE)),
            ..Default::default()
        })
    }

    /// A task that waits for a message is ended by one more turn, which tells the agent.
    pub(super) async fn end_question(&self, turn: &Turn, theirs: String, request: &Request) -> Result<(), Refusal> {
        let payload = Payload::new(to_json(&CancelOrder { cancel: theirs }).into()).await;
        let order =
            self.api.take_order(request, &self.caller, self.next_turn(turn)?, Some(MESSAGE_TYPE), payload).await?;
        // The turn's record says what came of it.
        if let Ok(routed) = self.api.router.call(&order.call, order.terms.as_ref()).await {
            drop(routed.answer.body.whole(&ANSWERS).await);
        }
        Ok(())
    }

    pub(super) async fn send(&self, params: Bytes, request: &Request, as_stream: bool) -> Result<Response, Refusal> {
        let Sending { mut message, configuration, metadata } = parameters(&params)?;
        let is_empty = |part: &Part<'_>| part.text.or(part.data).or(part.raw).is_none() && part.url.is_none();
        if message.message_id.is_empty() || message.parts.is_empty() || message.parts.iter().any(is_empty) {
            return Err(A2AError::invalid_params(
                "A message needs a messageId, and parts that each have text, data, raw or url.",
            )
            .into());
        }
        if configuration.as_ref().is_some_and(|wanted| wanted.task_push_notification_config.is_some()) {
            return Err(A2AError::push_notification_not_supported().into());
        }
        let waits = !as_stream && configuration.is_none_or(|wanted| wanted.return_immediately != Some(true));
        let skill = [&message.metadata, &metadata]
            .into_iter()
            .find_map(|metadata| SKILL_KEYS.iter().find_map(|key| metadata[key].as_str()));
        let mut fields = CallRequest {
            target: Some(self.agent.clone()),
            capability: parsed(skill)?,
            request_id: parsed(Some(&message.message_id))?,
            trace_id: parsed(message.context_id.as_deref())?,
            mode: (!waits).then_some(Mode::Async),
            timeout: Some(Seconds(LONGEST_LIFE)),
            ..Default::default()
        };
        let mut first_id = None;
        if let Some(id) = message.task_id.take().filter(|id| !id.is_empty()) {
            let (turn, theirs) = self.turn_to_answer(&id, &message.message_id).await?;
            (message.task_id, message.context_id, first_id) = (Some(theirs.id), Some(theirs.context_id), Some(turn.id));
            fields = CallRequest { mode: fields.mode, ..self.next_turn(&turn)? };
        }
        let (payload, content_type) = match self.api.speaks_a2a(&self.agent).await? {
            true => {
                if first_id.is_none() {
                    let (context, trace) = (&mut message.context_id, &mut fields.trace_id);
                    let own = trace.get_or_insert(self.private_id(&message.message_id).await?).to_string();
                    *context = Some(self.private_id(&own).await?.to_string());
                }
                ([b"{\"message\":", &to_json(&message)[..], b"}"].concat().into(), MESSAGE_TYPE.into())
            }
            false => message.payload(&params)?,
        };
        if payload.len() > self.api.max_body {
            return Err(too_large("The message", self.api.max_body).into());
        }
        let order = self
            .api
            .take_order(request, &self.caller, fields, Some(&content_type), Payload::new(payload).await)
            .await?;
        let terms = order.terms.as_ref().ok_or_else(|| A2AError::invalid_params("A message needs a messageId."))?;
        let id = first_id.unwrap_or(terms.id);
        if waits {
            match self.api.router.call(&order.call, Some(terms)).await {
                // The usual case needs no look at the record.
                Ok(routed) if routed.answer.head.failure().is_none() && content_type != MESSAGE_TYPE => {
                    let body = routed.answer.body.whole(&ANSWERS).await?;
                    let context = routed.replay_of.unwrap_or(order.call.envelope.context.trace_id.clone());
                    let (rpc, now) = (self.clone(), self.api.bus.now());
                    let writing =
                        move || {
                            response::json(&rpc.answered(Sent {
                                task: Shown::completed(id, context, now, &routed.answer.head, &body),
                            }))
                        };
                    return Ok(sized_work(order.call.payload.bytes.len(), writing).await);
                }
                Err(refusal)
                    if refusal.delivered == Delivered::No
                        && (refusal.code != ErrorCode::Cancelled || refusal.facts.task_id.is_none())
                        || refusal.retryable =>
                {
                    return Err(refusal.into());
                }
                _ => {}
            }
        } else {
            self.api.router.submit(&order.call, terms).await?;
        }
        let turn = Turn { id, record: self.api.task_for(&self.caller, Intent::Read, terms.id).await? };
        if as_stream {
            self.stream(turn).await
        } else {
            Ok(response::json(&self.answered(Sent { task: self.show(&turn).await? })))
        }
    }
}

#[derive(Serialize)]
pub struct Sent {
    pub task: Shown,
}
