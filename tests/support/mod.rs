//! Fixtures. Each owns its processes and ports, and ends them when dropped.

mod agent;
mod http;
mod jobs;
mod link;
mod mesh;
mod nats;
mod process;
mod relay;

pub use std::time::{Duration, Instant};
use std::{
    net::TcpListener,
    sync::atomic::{AtomicU32, Ordering},
};

pub use agent::{Agent, Received};
pub use axum::response::IntoResponse;
pub use futures_util::future::join_all;
pub use http::Caller;
pub use jobs::*;
pub use link::{Link, Operation};
pub use mesh::{Mesh, Sidecar, Workspace};
pub use nats::*;
pub use process::Process;
pub use relay::Relay;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use tokio::time::sleep;

const PATIENCE: Duration = Duration::from_secs(30);

/// Waits for a fact, and fails the test with its name if it does not come about.
pub async fn until(fact: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "waited in vain until {fact}");
        sleep(Duration::from_millis(10)).await;
    }
}

pub fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

/// Below the range of outgoing connections, so that a port stays free while its process restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = (10_000 + (std::process::id() * 997 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 20_000) as u16;
        // Connecting and not binding: a child forked meanwhile would hold a bound port until it execs.
        if std::net::TcpStream::connect(("127.0.0.1", port)).is_err() {
            return port;
        }
    }
}

/// A port that is in use for as long as the listener lives.
pub fn busy_port() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// `base` with the fields of `more` added.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

#[track_caller]
pub fn assert_mentions(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in: {text}");
}

/// Bytes without a short period, so that a chunk out of place changes them.
pub fn noise(size: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = (0..100_003).map(|_| rand::random()).collect::<Vec<_>>().repeat(size / 100_003 + 1);
    bytes.truncate(size);
    bytes
}

pub fn allow_open_files(count: u64) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let enough = Rlimit { current: limit.current.max(Some(count)), ..limit };
    setrlimit(Resource::Nofile, enough).expect("the hard limit on open files is too low for this test");
}
