//! An agent's answer as a JSON value.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
use reach_schemas::{AgentId, Delivered, Error, ErrorCode, ReplyEncoding};
use serde_json::value::{RawValue, to_raw_value};

use super::AnswerHead;

/// JSON stays untouched, text becomes a string, nothing becomes `null`, and other bytes become base64.
pub fn as_reply<'a>(head: &AnswerHead, body: &'a [u8]) -> (Cow<'a, RawValue>, Option<ReplyEncoding>) {
    let string = |text: &str| Cow::Owned(to_raw_value(text).unwrap_or_default());
    let Ok(text) = str::from_utf8(body) else {
        return (string(&BASE64_STANDARD.encode(body)), Some(ReplyEncoding::Base64));
    };
    // Servers often mislabel JSON, so the label decides only between the text "42" and the number.
    let is_text = head.content_type.as_ref().is_some_and(|label| label.starts_with("text/plain"));
    let reply = match serde_json::from_str::<&RawValue>(text.strip_prefix('\u{feff}').unwrap_or(text)) {
        _ if text.is_empty() => Cow::Borrowed(RawValue::NULL),
        Ok(json) if !is_text || json.get().starts_with(['{', '[']) => Cow::Borrowed(json),
        _ => string(text),
    };
    (reply, None)
}

/// The error that carries an agent's own error, unchanged.
pub fn agent_error(agent: &AgentId, head: &AnswerHead, body: &[u8]) -> Error {
    let (reply, encoding) = as_reply(head, body);
    let message = format!("Agent \"{agent}\" answered with HTTP {}. Its own words are in agent_reply.", head.status);
    ErrorCode::AgentError.because(message).delivered(Delivered::Yes).with(|facts| {
        facts.agent_status = Some(head.status);
        facts.agent_reply = Some(reply.into_owned());
        facts.agent_reply_encoding = encoding;
    })
}
