//! The HTTP request that an agent gets, and reading its answer.

use bytes::{Bytes, BytesMut};
use futures_util::stream;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, header};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use reach_schemas::{Capability, Delivered, Error, Result};
use tokio::time::{Instant, timeout_at};

use super::Parcel;
use crate::{
    call::{Answer, AnswerHead, Body, Context, LONGEST_HEADER},
    hosting::{Connection, connection_lost},
};

/// An answer of known length up to this size is passed on in one piece.
const SMALL_ANSWER: u64 = 256 * 1024;

/// `context` is the one in which the agent serves the call, and `span` this delivery's own id.
pub fn request(
    parcel: &Parcel<'_>,
    capability: Option<&Capability>,
    context: &Context,
    span: u64,
) -> Request<Full<Bytes>> {
    let (envelope, payload) = (parcel.envelope, &parcel.payload.bytes);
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
    set!("reach-attempt", "1");
    set!("reach-context", context.to_header());
    set!("reach-chain", context.chain.join(","));
    set!("idempotency-key", "reach:", envelope.request_id.as_str());
    set!("traceparent", context.trace_parent(span).to_string());
    if let Some(capability) = capability {
        set!("reach-capability", capability.name.as_str());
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

/// Sends the request. A streamed answer ends in `late()` if it is not complete by `deadline`.
pub async fn exchange(
    mut connection: Connection,
    request: Request<Full<Bytes>>,
    deadline: Instant,
    late: impl Fn() -> Error + Send + 'static,
) -> Result<Answer> {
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
    let length = body.size_hint().exact();
    if length.is_some_and(|length| length <= SMALL_ANSWER) && !is_event_stream {
        let whole = body.collect().await.map_err(|cause| connection_lost(&cause, Delivered::Yes))?.to_bytes();
        connection.release();
        return Ok(Answer { head, body: Body::Whole(whole) });
    }
    let chunks = stream::try_unfold((body, connection, late), move |(mut body, connection, late)| async move {
        let Ok(chunk) = timeout_at(deadline, next_chunk(&mut body)).await else { return Err(late()) };
        match chunk? {
            // An agent that never pauses would otherwise never meet the timer.
            Some(_) if Instant::now() > deadline => Err(late()),
            Some(chunk) => Ok(Some((chunk, (body, connection, late)))),
            None => {
                connection.release();
                Ok(None)
            }
        }
    });
    Ok(Answer { head, body: Body::streamed(length, chunks) })
}

async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>> {
    let frame = body.frame().await.transpose().map_err(|cause| connection_lost(&cause, Delivered::Yes))?;
    Ok(frame.and_then(|frame| frame.into_data().ok()))
}
