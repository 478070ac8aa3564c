//! The agent of the benchmarks. It answers a POST with its own body, so that they measure the path and not the agent.
//!
//! `echo-agent PORT [DELAY_MS [FAIL_EVERY]]` waits before each answer, and fails each nth call at once.
//! `PUT /MILLISECONDS` changes the delay. `POST /stream` writes 500 lines, 2 ms apart, each holding the time of day.

use std::{
    convert::Infallible,
    env,
    error::Error,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, UNIX_EPOCH},
};

use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Either, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Frame, Incoming},
    header,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, time::sleep};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

static DELAY_MS: AtomicU64 = AtomicU64::new(0);
static CALLS: AtomicU64 = AtomicU64::new(0);

type Body = Either<Full<Bytes>, UnsyncBoxBody<Bytes, Infallible>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let number = |position| env::args().nth(position).map_or(Ok(0), |text| text.parse::<u64>());
    let (listener, fail_every) = (TcpListener::bind(("127.0.0.1", u16::try_from(number(1)?)?)).await?, number(3)?);
    DELAY_MS.store(number(2)?, Relaxed);
    loop {
        let (connection, _) = listener.accept().await?;
        connection.set_nodelay(true)?;
        let service = service_fn(move |request| answer(request, fail_every));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(connection), service));
    }
}

async fn answer(request: Request<Incoming>, fail_every: u64) -> hyper::Result<Response<Body>> {
    if request.uri().path() == "/stream" {
        return Ok(Response::new(Either::Right(timed_lines())));
    }
    if request.method() == Method::PUT {
        DELAY_MS.store(request.uri().path()[1..].parse().unwrap_or(0), Relaxed);
    }
    let mut response = Response::new(Either::Left(Full::new(request.collect().await?.to_bytes())));
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
    match DELAY_MS.load(Relaxed) {
        _ if CALLS.fetch_add(1, Relaxed).checked_rem(fail_every) == Some(0) => {
            *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR
        }
        0 => {}
        delay => sleep(Duration::from_millis(delay)).await,
    }
    Ok(response)
}

fn timed_lines() -> UnsyncBoxBody<Bytes, Infallible> {
    let lines = stream::iter(0..500).then(|_| async {
        sleep(Duration::from_millis(2)).await;
        Ok(Frame::data(format!("{}\n", UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()).into()))
    });
    StreamBody::new(lines).boxed_unsync()
}
