//! Reading a request: its query, headers and body, within limits.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::{header::AsHeaderName, request::Parts};
use http_body_util::{BodyDataStream, BodyExt};
use hyper::body::{Body as _, Incoming};
use reach_schemas::{Error, ErrorCode, Result, strict};
use serde::Deserialize;
use tokio::time::{error::Elapsed, timeout};

use crate::call::{Body, LONGEST_HEADER, PAYLOADS};

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(5);

pub const LONGEST_STALL: Duration = Duration::from_secs(30);

/// The other end of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    pub is_loopback: bool,
    pub uses_tls: bool,
}

pub struct Request {
    pub head: Parts,
    pub peer: Peer,
    body: Option<Incoming>,
    /// In place of that, for a request that this process has made.
    whole: Bytes,
}

pub fn too_large(what: &str, limit: usize) -> Error {
    ErrorCode::TooLarge.because(format!(
        "{what} is larger than the limit of {limit} bytes. Send less, or pass a reference to the data."
    ))
}

fn broken(cause: hyper::Error) -> Error {
    ErrorCode::BadRequest.because(format!("The request's body broke off: {cause}."))
}

fn stalled(_: Elapsed) -> Error {
    ErrorCode::BadRequest.because(format!("The request's body stalled for {} s.", LONGEST_STALL.as_secs()))
}

fn without_stalls(chunks: BodyDataStream<Incoming>) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold(Unread(Some(chunks)), move |mut unread| async move {
        let Some(chunks) = &mut unread.0 else { return Ok(None) };
        let chunk = timeout(LONGEST_STALL, chunks.try_next()).await.map_err(stalled)?.map_err(broken)?;
        unread.0.take_if(|_| chunk.is_none());
        Ok(chunk.map(|chunk| (chunk, unread)))
    })
}

/// The rest of a body. Many clients read no answer until they have sent all, and would see only a reset connection.
struct Unread(Option<BodyDataStream<Incoming>>);

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(mut chunks) = self.0.take() {
            tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
        }
    }
}

impl Request {
    pub fn new(request: http::Request<Incoming>, peer: Peer) -> Self {
        let (head, body) = request.into_parts();
        Self { head, peer, body: Some(body), whole: Bytes::new() }
    }

    pub fn made_here(request: http::Request<Bytes>, peer: Peer) -> Self {
        let (head, whole) = request.into_parts();
        Self { head, peer, body: None, whole }
    }

    pub fn query<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let query = self.head.uri.query().unwrap_or_default();
        let explained =
            |_| strict::parse(serde_urlencoded::Deserializer::new(url::form_urlencoded::parse(query.as_bytes())));
        let parsed = serde_urlencoded::from_str(query).or_else(explained);
        parsed.map_err(|cause| ErrorCode::BadRequest.because(format!("The query is not valid: {cause}")))
    }

    pub fn header(&self, name: impl AsHeaderName + std::fmt::Display + Clone) -> Result<Option<&str>> {
        let Some(value) = self.head.headers.get(name.clone()) else { return Ok(None) };
        let text = value.to_str().ok().filter(|text| text.len() <= LONGEST_HEADER);
        let unusable = || format!("The {name} header must be printable ASCII of at most {LONGEST_HEADER} characters.");
        text.map(Some).ok_or_else(|| ErrorCode::BadRequest.because(unusable()))
    }

    pub fn bearer(&self) -> Result<Option<&str>> {
        let Some(authorization) = self.head.headers.get(http::header::AUTHORIZATION) else { return Ok(None) };
        match authorization.to_str().ok().and_then(|value| value.split_once(' ')) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => Ok(Some(token.trim())),
            _ => Err(ErrorCode::BadToken.because("The Authorization header must be `Bearer` and a token.")),
        }
    }

    /// The body's length if it has one, and its chunks. `refusal` makes the error for more than `limit` bytes.
    fn take_body(
        &mut self,
        limit: u64,
        refusal: impl Fn() -> Error,
    ) -> Result<(Option<u64>, Option<BodyDataStream<Incoming>>)> {
        if self.header(http::header::CONTENT_ENCODING)?.is_some_and(|encoding| encoding != "identity") {
            return Err(ErrorCode::BadRequest.because("Content-Encoding is not supported. Send the body uncompressed."));
        }
        let length = self.body.as_ref().and_then(|body| body.size_hint().exact());
        if length.is_some_and(|length| length > limit) {
            return Err(refusal());
        }
        Ok((length, self.body.take().map(BodyExt::into_data_stream)))
    }

    /// The body as it arrives.
    pub fn chunks(&mut self, limit: u64, refusal: fn() -> Error) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let (chunks, mut size) = (stream::iter(self.take_body(limit, refusal)?.1).flat_map(without_stalls), 0);
        Ok(chunks.map(move |chunk| {
            size += chunk.as_ref().map_or(0, Bytes::len) as u64;
            if size > limit { Err(refusal()) } else { chunk }
        }))
    }

    /// The whole body.
    pub async fn body(&mut self, limit: usize, refusal: impl Fn() -> Error) -> Result<Bytes> {
        let (length, Some(mut chunks)) = self.take_body(limit as u64, &refusal)? else {
            return Some(std::mem::take(&mut self.whole)).filter(|whole| whole.len() <= limit).ok_or_else(refusal);
        };
        let first =
            timeout(LONGEST_STALL, chunks.try_next()).await.map_err(stalled)?.map_err(broken)?.unwrap_or_default();
        if length == Some(first.len() as u64) {
            return Ok(first);
        }
        let all = Body::streamed(length, stream::iter([Ok(first)]).chain(without_stalls(chunks)));
        Box::pin(all.collect(&PAYLOADS, limit, refusal)).await
    }

    pub fn discard_body(self) {
        let waits_for_leave = self.head.headers.contains_key(http::header::EXPECT);
        drop(Unread(self.body.filter(|body| !body.is_end_stream() && !waits_for_leave).map(BodyExt::into_data_stream)));
    }
}
