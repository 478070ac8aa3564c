//! From a request's fields and headers to the call that they ask for.

use http::HeaderName;
use reach_schemas::{CallRequest, Error, ErrorCode, Mode, RequestId, Result, TaskId};
use tokio::time::Instant;

use super::{Api, request::Request};
use crate::{
    access::Principal,
    call::{Call, Context, Envelope, Payload, TraceParent},
    digest::digest,
    routing::by_deadline,
    tasks::{DEFAULT_EXPIRY, DEFAULT_MAX_ATTEMPTS, LONGEST_LIFE, Terms},
    work::sized_work,
};

const REACH_CONTEXT: HeaderName = HeaderName::from_static("reach-context");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

const MOST_ATTEMPTS: u32 = 1000;

pub struct Order {
    pub call: Call,
    /// For a recorded call.
    pub terms: Option<Terms>,
    is_async: bool,
}

impl Order {
    pub fn async_terms(&self) -> Option<&Terms> {
        self.terms.as_ref().filter(|_| self.is_async)
    }

    pub fn traced(&self, error: Error) -> Error {
        error.with(|facts| _ = facts.trace_id.get_or_insert_with(|| self.call.envelope.context.trace_id.clone()))
    }
}

impl Api {
    pub(super) async fn take_order(
        &self,
        request: &Request,
        caller: &Principal,
        mut fields: CallRequest<()>,
        content_type: Option<&str>,
        payload: Payload,
    ) -> Result<Order> {
        let (key, is_async) = (key_of(request, fields.request_id.take())?, fields.mode == Some(Mode::Async));
        let is_recorded = key.is_some() || is_async;
        check_limits(&fields, is_recorded).map_err(|cause| ErrorCode::BadRequest.because(cause))?;
        let mut envelope = self.envelope_of(request, caller, &mut fields, key)?;
        envelope.content_type = content_type.map(String::from);
        // Nobody waits for an async call, so it may outlast its parent.
        envelope.context.deadline.take_if(|_| is_async);
        let (target, capability) = (fields.target.take(), fields.capability.take());
        let call = Call {
            target,
            capability,
            timeout: fields.timeout.map(|timeout| timeout.0),
            received: Instant::now(),
            takes_stream: false,
            envelope,
            payload,
        };
        let terms = if is_recorded { Some(self.terms_of(&call, &fields).await?) } else { None };
        Ok(Order { call, terms, is_async })
    }

    /// Who a call or job is from, and where in its tree it stands.
    pub(super) fn envelope_of(
        &self,
        request: &Request,
        caller: &Principal,
        fields: &mut CallRequest<()>,
        key: Option<RequestId>,
    ) -> Result<Envelope> {
        let mut context = self.context_of(request, fields)?;
        if let Some(claim) = &fields.sender {
            self.tokens.authorize(caller, claim)?;
        }
        // A caller without a name that passes on an agent's context is taken to claim that agent's.
        let serving =
            || context.chain.last().filter(|id| *caller == Principal::Unverified && !self.tokens.is_protected(id));
        let sender = caller.sender(fields.sender.take().or_else(|| serving().cloned()));
        context.extend(fields)?;
        context.is_verified |= sender.is_verified() && !context.is_nested();
        sender.id.iter().for_each(|id| context.sent_by(id));
        let request_id = key.unwrap_or_else(|| rand::random::<u128>().into());
        Ok(Envelope { call: Envelope::new_call_id(), sender, request_id, content_type: None, context })
    }

    async fn terms_of(&self, call: &Call, fields: &CallRequest<()>) -> Result<Terms> {
        let callback = fields.callback.unwrap_or(false);
        if callback {
            by_deadline(call.early_deadline(), Box::pin(self.router.check_callback(&call.envelope.sender))).await?;
        }
        let (target, capability, payload) = (call.target.clone(), call.capability.clone(), call.payload.bytes.clone());
        let fingerprint = sized_work(payload.len(), move || {
            let names = [target.as_ref().map(|id| id.as_str()), capability.as_ref().map(|name| name.as_str())];
            let [target, capability] = names.map(|name| name.unwrap_or_default().as_bytes());
            digest(&[target, capability, &payload])
        });
        let naming = async { Ok(self.tasks.id_for(&call.envelope.sender, &call.envelope.request_id).await?) };
        let id: TaskId = by_deadline(call.early_deadline(), naming).await?;
        Ok(Terms {
            id,
            fingerprint: fingerprint.await,
            may_move: call.target.is_none(),
            callback,
            run_timeout: fields.run_timeout.map(|timeout| timeout.0),
            expires_in: fields.expires_in.map_or(DEFAULT_EXPIRY, |expiry| expiry.0),
            max_attempts: fields.max_attempts.map_or(DEFAULT_MAX_ATTEMPTS, |attempts| attempts.get()),
        })
    }

    /// The context of the call that this one serves, or a new one.
    fn context_of(&self, request: &Request, fields: &mut CallRequest<()>) -> Result<Context> {
        let parent =
            request.head.headers.get(TRACEPARENT).and_then(|value| value.to_str().ok()?.parse::<TraceParent>().ok());
        let mut context = match request.head.headers.get(REACH_CONTEXT).filter(|value| !value.is_empty()) {
            Some(passed_on) => Context::from_header(passed_on.as_bytes())?,
            None => parent.and_then(|parent| self.delivery.context_of(parent.span)).unwrap_or_else(|| {
                Context::root(
                    fields
                        .trace_id
                        .take()
                        .unwrap_or_else(|| parent.map_or_else(rand::random, |parent| parent.trace).into()),
                )
            }),
        };
        context.join(parent);
        Ok(context)
    }
}

fn check_limits(fields: &CallRequest<()>, is_recorded: bool) -> Result<(), String> {
    let CallRequest { timeout, run_timeout, expires_in, max_attempts, callback, .. } = *fields;
    if [timeout, run_timeout, expires_in].iter().flatten().any(|limit| limit.0.is_zero()) {
        return Err("timeout, run_timeout and expires_in must be more than 0.".into());
    }
    if [run_timeout, expires_in].iter().flatten().any(|limit| limit.0 > LONGEST_LIFE) {
        return Err("run_timeout and expires_in can be 7 days at most.".into());
    }
    if max_attempts.is_some_and(|attempts| attempts.get() > MOST_ATTEMPTS) {
        return Err(format!("max_attempts can be {MOST_ATTEMPTS} at most."));
    }
    if !is_recorded && callback == Some(true) {
        return Err("A callback needs a recorded call: add a request_id, or set mode to \"async\".".into());
    }
    Ok(())
}

pub(super) fn key_of(request: &Request, in_fields: Option<RequestId>) -> Result<Option<RequestId>> {
    match (in_fields, request.header(IDEMPOTENCY_KEY)?) {
        (Some(key), _) => Ok(Some(key)),
        (None, Some(key)) if !is_inbound_key(key) => {
            key.parse().map(Some).map_err(|cause| ErrorCode::BadRequest.because(cause))
        }
        _ => Ok(None),
    }
}

/// Our own keys come back when an agent copies its inbound headers. They belong to the call that it serves.
fn is_inbound_key(key: &str) -> bool {
    key.strip_prefix("reach:").is_some_and(|id| id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
