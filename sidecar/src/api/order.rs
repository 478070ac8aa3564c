//! From a request's fields and headers to the call that they ask for.

use http::HeaderName;
use reach_schemas::{CallRequest, Error, ErrorCode, Mode, RequestId, Result, TaskId};
use tokio::time::Instant;

use super::{Api, request::Request};
use crate::{
    access::{Principal, Sender},
    call::{Call, Context, Envelope, Payload, TraceParent},
    digest::digest,
    routing::by_deadline,
    stored::to_json,
    tasks::{DEFAULT_EXPIRY, DEFAULT_MAX_ATTEMPTS, LONGEST_LIFE, Providers, Terms},
    work::sized_work,
};

const REACH_CONTEXT: HeaderName = HeaderName::from_static("reach-context");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

const MOST_ATTEMPTS: u32 = 1000;

/// The list is kept in a task's record, which has to stay small.
const MOST_PROVIDERS: usize = 64;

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
            providers: fields.providers.take().map(|list| list.0),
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
        let (mut context, is_inherited) = self.context_of(request, fields)?;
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
        if !is_inherited {
            self.find_tree(&mut context, &sender);
        }
        let request_id = key.unwrap_or_else(|| rand::random::<u128>().into());
        Ok(Envelope { call: Envelope::new_call_id(), sender, request_id, content_type: None, context })
    }

    async fn terms_of(&self, call: &Call, fields: &CallRequest<()>) -> Result<Terms> {
        let callback = fields.callback.unwrap_or(false);
        if callback {
            by_deadline(call.early_deadline(), Box::pin(self.router.check_callback(&call.envelope.sender))).await?;
        }
        let (target, capability, payload) = (call.target.clone(), call.capability.clone(), call.payload.bytes.clone());
        let providers = call.providers.as_ref().map(to_json);
        let fingerprint = sized_work(payload.len(), move || {
            let names = [target.as_ref().map(|id| id.as_str()), capability.as_ref().map(|name| name.as_str())];
            let [target, capability] = names.map(|name| name.unwrap_or_default().as_bytes());
            let parts = [target, capability, &payload].into_iter().chain(providers.as_deref());
            digest(&Vec::from_iter(parts))
        });
        let naming = async { Ok(self.tasks.id_for(&call.envelope.sender, &call.envelope.request_id).await?) };
        let id: TaskId = by_deadline(call.early_deadline(), naming).await?;
        Ok(Terms {
            id,
            fingerprint: fingerprint.await,
            providers: match (&call.target, &call.providers) {
                (Some(_), _) => Providers::None,
                (None, None) => Providers::Any,
                (None, Some(listed)) => Providers::Only(listed.clone()),
            },
            callback,
            run_timeout: fields.run_timeout.map(|timeout| timeout.0),
            expires_in: fields.expires_in.map_or(DEFAULT_EXPIRY, |expiry| expiry.0),
            max_attempts: fields.max_attempts.map_or(DEFAULT_MAX_ATTEMPTS, |attempts| attempts.get()),
        })
    }

    /// The context of the call that this one serves and `true`, or a new one.
    fn context_of(&self, request: &Request, fields: &mut CallRequest<()>) -> Result<(Context, bool)> {
        let parent =
            request.head.headers.get(TRACEPARENT).and_then(|value| value.to_str().ok()?.parse::<TraceParent>().ok());
        let inherited = match request.head.headers.get(REACH_CONTEXT).filter(|value| !value.is_empty()) {
            Some(passed_on) => Some(Context::from_header(passed_on.as_bytes())?),
            None => parent.and_then(|parent| self.delivery.context_of(parent.span)),
        };
        let is_inherited = inherited.is_some();
        let mut context = inherited.unwrap_or_else(|| {
            let from_header = || parent.map_or_else(rand::random, |parent| parent.trace).into();
            Context::root(fields.trace_id.take().unwrap_or_else(from_header))
        });
        context.join(parent);
        Ok((context, is_inherited))
    }

    /// A trace belongs to the sender of its first call, unless that is an agent which goes on with a trace that it
    /// is serving, by the chain's fields or by a `traceparent` with a span of its own.
    fn find_tree(&self, context: &mut Context, sender: &Sender) {
        let goes_on = context.is_nested() || context.outer_span.is_some();
        let claimed = context.chain.last().filter(|id| sender.is_verified() || !self.tokens.is_protected(id));
        let agent = claimed.filter(|id| goes_on && (sender.id.as_ref() == Some(id) || !sender.is_verified()));
        match agent.and_then(|agent| self.delivery.context_in_trace(agent, &context.trace_id)) {
            Some(served) => {
                (context.tree, context.parent, context.is_verified) = (served.tree, served.parent, served.is_verified);
            }
            None => context.set_owner(self.router.trees.owner(&context.trace_id, &sender.actor())),
        }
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
    if fields.providers.as_ref().is_some_and(|list| !(1..=MOST_PROVIDERS).contains(&list.0.len())) {
        return Err(format!("providers must name 1 to {MOST_PROVIDERS} ids or prefixes. Leave it out to allow all."));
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
