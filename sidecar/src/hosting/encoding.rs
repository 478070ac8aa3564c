//! Unpacking an answer that its agent has compressed. A request without `Accept-Encoding` does not forbid that.

use std::io;

use async_compression::tokio::bufread::{GzipDecoder, ZlibDecoder};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::HeaderValue;
use reach_schemas::{Delivered, Error, ErrorCode, Result, strict::quoted};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::call::Body;

/// Unpacking goes a piece at a time, so the limits on a body's size hold for what it unpacks to.
const PIECE: usize = 64 * 1024;

pub fn decode(encoding: &HeaderValue, chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Result<Body> {
    let name = String::from_utf8_lossy(encoding.as_bytes()).trim().to_ascii_lowercase();
    let reader = |chunks| StreamReader::new(TryStreamExt::map_err(chunks, io::Error::other));
    match name.as_str() {
        "" | "identity" => Ok(Body::streamed(None, chunks)),
        "gzip" | "x-gzip" => {
            let mut decoder = GzipDecoder::new(reader(chunks));
            decoder.multiple_members(true);
            Ok(unpacked(decoder))
        }
        "deflate" => Ok(unpacked(ZlibDecoder::new(reader(chunks)))),
        _ => Err(unreadable(format!("its Content-Encoding is {}. Use gzip, deflate or none", quoted(&name)))),
    }
}

fn unpacked(decoder: impl AsyncRead + Send + 'static) -> Body {
    let explain = |error: io::Error| {
        error.downcast().unwrap_or_else(|fault| unreadable(format!("it does not match its Content-Encoding ({fault})")))
    };
    Body::streamed(None, ReaderStream::with_capacity(decoder, PIECE).map_err(explain))
}

fn unreadable(cause: String) -> Error {
    ErrorCode::AgentError.because(format!("The agent's answer cannot be read: {cause}.")).delivered(Delivered::Yes)
}
