//! Results and errors as HTTP.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::StreamExt;
use http::{HeaderName, HeaderValue, StatusCode, header};
use hyper::body::{Frame, SizeHint};
use reach_schemas::{Error, ErrorCode};
use serde::Serialize;

use crate::{call::Body, stored::to_json};

pub const JSON: &str = "application/json";

/// Holds `agent_error` on an agent's own error, and otherwise the sidecar's code.
pub const REACH_ERROR: HeaderName = HeaderName::from_static("reach-error");

pub const REACH_REPLAYED: HeaderName = HeaderName::from_static("reach-replayed");

pub type Response = http::Response<Body>;

pub fn bytes(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Body::Whole(body.into()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn json(value: &impl Serialize) -> Response {
    bytes(JSON, to_json(value))
}

pub fn with_status(status: u16, mut response: Response) -> Response {
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    response
}

pub fn no_content() -> Response {
    with_status(204, Response::new(Body::Whole(Bytes::new())))
}

pub fn set_header(response: &mut Response, name: HeaderName, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().insert(name, value);
    }
}

pub fn marked_if(is_replay: bool, mut response: Response) -> Response {
    if is_replay {
        set_header(&mut response, REACH_REPLAYED, "true");
    }
    response
}

pub fn error(error: &Error) -> Response {
    let mut response = with_status(error.status(), json(error));
    set_header(&mut response, REACH_ERROR, error.code.as_str());
    if let Some(wait) = error.facts.retry_after {
        set_header(&mut response, header::RETRY_AFTER, &wait.0.as_secs_f64().ceil().max(1.0).to_string());
    }
    if error.facts.replayed.is_some() {
        set_header(&mut response, REACH_REPLAYED, "true");
    }
    if error.status() == 401 {
        set_header(&mut response, header::WWW_AUTHENTICATE, "Bearer");
    }
    response
}

pub fn wrong_method(allowed: &str) -> Response {
    let mut response = error(&ErrorCode::MethodNotAllowed.because(format!("This route takes {allowed}.")));
    set_header(&mut response, header::ALLOW, allowed);
    response
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes))))),
            Self::Streamed(chunks) => chunks.poll_next_unpin(context).map_ok(Frame::data),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        self.length().map(SizeHint::with_exact).unwrap_or_default()
    }
}
