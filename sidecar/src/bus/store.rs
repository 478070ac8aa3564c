//! A JetStream key-value bucket.
//!
//! It is driven through the JetStream API directly: the client's own bucket creation fails on 2.9 servers.

use std::{sync::Arc, time::Duration};

use async_nats::{
    HeaderMap, header,
    jetstream::{self, stream},
};
use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{Bus, BusError};

pub struct StoreSpec {
    pub name: &'static str,
    /// Entries vanish, in silence, this long after their last write.
    pub retention: Option<Duration>,
}

#[derive(Clone)]
pub struct Store {
    pub(super) bus: Bus,
    pub(super) config: Arc<stream::Config>,
    pub(super) prefix: Arc<str>,
}

/// One write to a key.
pub struct Entry<'a> {
    pub key: &'a str,
    /// Empty when the key was deleted.
    pub value: &'a [u8],
    pub revision: u64,
    /// When it was written, on this process's monotonic clock.
    pub written: Written,
}

/// An instant that may lie before this machine's clock began.
#[derive(Clone, Copy)]
pub struct Written {
    pub(super) seen: Instant,
    pub(super) age: Duration,
}

impl Written {
    /// The moment `lifetime` after the write, or when it was seen if that moment had passed.
    pub fn after(self, lifetime: Duration) -> Instant {
        self.seen + lifetime.saturating_sub(self.age)
    }
}

/// A name as one token of a key or subject. `=` is valid there, and never in a name.
pub fn key_token(name: &str) -> String {
    name.replace('.', "=")
}

/// The reverse of [`key_token`].
pub fn name_in_key(token: &str) -> String {
    token.replace('=', ".")
}

#[derive(Deserialize)]
pub(super) struct State {
    pub messages: u64,
    pub last_seq: u64,
}

impl Bus {
    pub(super) async fn api<T: DeserializeOwned>(&self, call: String, body: &impl Serialize) -> Result<T, BusError> {
        let body = serde_json::to_vec(body).map_err(|error| BusError::Refused(error.to_string()))?;
        decode_answer(&self.request(format!("$JS.API.{call}"), None, body.into()).await?.payload)
    }
}

fn decode_answer<T: DeserializeOwned>(answer: &[u8]) -> Result<T, BusError> {
    #[derive(Deserialize)]
    struct Verdict {
        error: Option<jetstream::Error>,
    }

    let unreadable = |error| BusError::Refused(format!("its answer cannot be read: {error}"));
    match serde_json::from_slice::<Verdict>(answer).map_err(unreadable)?.error {
        Some(error) => Err(error.into()),
        None => serde_json::from_slice(answer).map_err(unreadable),
    }
}

impl Store {
    pub fn new(bus: &Bus, spec: StoreSpec) -> Self {
        let bucket = format!("reach-{}-{}", bus.mesh(), spec.name);
        let config = stream::Config {
            name: format!("KV_{bucket}"),
            subjects: vec![format!("$KV.{bucket}.>")],
            max_messages_per_subject: 1,
            max_age: spec.retention.unwrap_or_default(),
            discard: stream::DiscardPolicy::New,
            ..Default::default()
        };
        Self { bus: bus.clone(), config: Arc::new(config), prefix: format!("$KV.{bucket}.").into() }
    }

    /// The bucket's state. It is created if the server does not have it.
    pub(super) async fn open(&self) -> Result<State, BusError> {
        #[derive(Deserialize)]
        struct Info {
            state: State,
        }

        let name = &self.config.name;
        let info = match self.bus.api(format!("STREAM.INFO.{name}"), &()).await {
            Err(BusError::Missing) => self.bus.api(format!("STREAM.CREATE.{name}"), &*self.config).await,
            found => found,
        };
        info.map(|Info { state }| state)
    }

    /// Writes a value, and returns its revision.
    pub async fn put(&self, key: &str, value: Bytes) -> Result<u64, BusError> {
        self.write(key, None, value).await
    }

    /// Writes only if the key is still at `revision`; 0 stands for a key never written.
    pub async fn replace(&self, key: &str, revision: u64, value: Bytes) -> Result<u64, BusError> {
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, header::HeaderValue::from(revision));
        self.write(key, Some(headers), value).await
    }

    pub async fn delete(&self, key: &str) -> Result<u64, BusError> {
        let mut headers = HeaderMap::new();
        headers.insert("KV-Operation", "DEL");
        self.write(key, Some(headers), Bytes::new()).await
    }

    async fn write(&self, key: &str, headers: Option<HeaderMap>, value: Bytes) -> Result<u64, BusError> {
        #[derive(Deserialize)]
        struct Stored {
            seq: u64,
        }

        let answer = self.bus.request([&self.prefix, key].concat(), headers, value).await?;
        decode_answer(&answer.payload).map(|Stored { seq }| seq)
    }
}
