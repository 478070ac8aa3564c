//! Reading and writing a JetStream stream: a key-value bucket, a log or a work queue.
//!
//! Reads go to the stream's leader. Only around an election can they miss an acknowledged write.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use async_nats::{HeaderMap, header, jetstream::stream};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{Bus, BusError, ServerTime, StoreName, clock::Uptime, decode_answer, layout::StoreSpec};

#[derive(Clone)]
pub struct Store(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub bus: Bus,
    pub spec: StoreSpec,
    pub stream: String,
    pub prefix: String,
    /// One more than the number of reconnects when the stream was last known to exist.
    known_at: AtomicU64,
    opening: tokio::sync::Mutex<()>,
}

/// One message of a store.
pub struct Stored {
    pub key: String,
    pub value: Bytes,
    pub revision: u64,
    pub time: ServerTime,
}

/// A name as one token of a key or subject. `=` is valid there, and never in a name.
pub fn key_token(name: &str) -> String {
    name.replace('.', "=")
}

/// The reverse of [`key_token`].
pub fn name_in_key(token: &str) -> String {
    token.replace('=', ".")
}

fn unless_missing<T>(found: Result<T, BusError>) -> Result<Option<T>, BusError> {
    match found {
        Err(BusError::Missing) => Ok(None),
        found => found.map(Some),
    }
}

impl Store {
    /// The stream is created by the first write. Until then it reads as empty.
    pub fn new(bus: &Bus, name: StoreName) -> Self {
        let spec = name.spec();
        let (stream, prefix) = spec.names(bus.mesh());
        Self(Arc::new(Inner {
            bus: bus.clone(),
            spec,
            stream,
            prefix,
            known_at: 0.into(),
            opening: Default::default(),
        }))
    }

    pub fn bus(&self) -> &Bus {
        &self.0.bus
    }

    pub(super) fn subject(&self, key: &str) -> String {
        [&self.0.prefix, key].concat()
    }

    /// Leaf nodes keep the subjects of buckets within their own domain, unless they are sent through its API.
    fn write_subject(&self, key: &str) -> String {
        match &self.bus().0.domain {
            Some(_) if self.0.prefix.starts_with("$KV.") => self.bus().api_subject(self.subject(key)),
            _ => self.subject(key),
        }
    }

    /// Writes a value, and returns its revision.
    pub async fn put(&self, key: &str, value: Bytes) -> Result<u64, BusError> {
        self.write(key, None, value).await
    }

    /// Writes only if the key is still at `revision`; 0 stands for a key that does not exist.
    pub async fn replace(&self, key: &str, revision: u64, value: Bytes) -> Result<u64, BusError> {
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, header::HeaderValue::from(revision));
        self.write(key, Some(headers), value).await
    }

    /// Leaves an empty value, which mirrors see.
    pub async fn delete(&self, key: &str) -> Result<u64, BusError> {
        let mut headers = HeaderMap::new();
        headers.insert("KV-Operation", "DEL");
        self.write(key, Some(headers), Bytes::new()).await
    }

    async fn write(&self, key: &str, headers: Option<HeaderMap>, value: Bytes) -> Result<u64, BusError> {
        #[derive(Deserialize)]
        struct Acknowledged {
            seq: u64,
            error: Option<IgnoredAny>,
        }

        let connection = self.bus().link().reconnects + 1;
        if self.0.known_at.load(Relaxed) != connection {
            Box::pin(self.make_sure_it_exists(connection)).await?;
        }
        let answer = self.bus().request(self.write_subject(key), headers, value).await;
        let answer = answer.inspect_err(|_| self.0.known_at.store(0, Relaxed))?;
        match serde_json::from_slice(&answer.payload) {
            Ok(Acknowledged { seq, error: None }) => Ok(seq),
            _ => decode_answer::<IgnoredAny>(&answer.payload).and(Err(BusError::NoAnswer)),
        }
    }

    async fn make_sure_it_exists(&self, connection: u64) -> Result<(), BusError> {
        let _one_at_a_time =
            tokio::time::timeout(super::ANSWER_TIMEOUT, self.0.opening.lock()).await.map_err(|_| BusError::NoAnswer)?;
        if self.0.known_at.load(Relaxed) != connection {
            self.open().await?;
            self.0.known_at.store(connection, Relaxed);
        }
        Ok(())
    }

    /// The latest message of a key.
    pub async fn get(&self, key: &str) -> Result<Option<Stored>, BusError> {
        self.read(json!({"last_by_subj": self.subject(key)})).await
    }

    /// The first message from revision `from` on whose key matches `filter`, in which `*` and `>` are wildcards.
    pub async fn next(&self, from: u64, filter: &str) -> Result<Option<Stored>, BusError> {
        self.read(json!({"seq": from.max(1), "next_by_subj": self.subject(filter)})).await
    }

    /// The value and revision of [`Self::next`], without encoding on the way. For the large messages of a shelf.
    pub async fn next_value(&self, from: u64, key: &str) -> Result<Option<(Bytes, u64)>, BusError> {
        let query = json!({"seq": from.max(1), "next_by_subj": self.subject(key)}).to_string();
        let subject = self.bus().api_subject(format_args!("DIRECT.GET.{}", self.0.stream));
        let answer = self.bus().request(subject, None, query.into()).await?;
        match answer.headers.as_ref().and_then(|headers| headers.get(header::NATS_SEQUENCE)?.as_str().parse().ok()) {
            Some(revision) => Ok(Some((answer.payload, revision))),
            // Any replica may have answered, and it may be behind.
            None => Ok(self.next(from, key).await?.map(|found| (found.value, found.revision))),
        }
    }

    /// The last match below revision `before`. The server searches only forward, so this takes a few requests.
    pub async fn previous(&self, before: u64, filter: &str) -> Result<Option<Stored>, BusError> {
        // No match lies in `empty_from..before`.
        let (mut best, mut empty_from, mut stride) = (None::<Stored>, before, 1_u64);
        loop {
            let floor = best.as_ref().map_or(1, |best| best.revision + 1);
            if empty_from <= floor {
                return Ok(best);
            }
            let from =
                if best.is_some() { floor.midpoint(empty_from) } else { empty_from.saturating_sub(stride).max(1) };
            match self.next(from, filter).await?.filter(|found| found.revision < before) {
                Some(found) => best = Some(found),
                None => (empty_from, stride) = (from, stride.saturating_mul(4)),
            }
        }
    }

    /// The revision below which every message is older than `time`.
    pub async fn first_revision_since(&self, time: ServerTime) -> Result<u64, BusError> {
        let state = self.state().await?;
        let (mut low, mut high) = (state.first_seq.max(1), state.last_seq + 1);
        while low < high {
            let middle = low.midpoint(high);
            match self.next(middle, ">").await? {
                Some(found) if found.time < time => low = found.revision + 1,
                _ => high = middle,
            }
        }
        Ok(low)
    }

    async fn read(&self, query: Value) -> Result<Option<Stored>, BusError> {
        #[derive(Deserialize)]
        struct Found {
            message: stream::RawMessage,
        }

        let Some(Found { message }) = unless_missing(self.api("STREAM.MSG.GET", &query).await)? else {
            return Ok(None);
        };
        Ok(Some(Stored {
            key: message.subject[self.0.prefix.len()..].into(),
            value: BASE64_STANDARD
                .decode(&message.payload)
                .map_err(|error| BusError::Refused(error.to_string()))?
                .into(),
            revision: message.sequence,
            time: ServerTime::from_nanos(message.time.unix_timestamp_nanos()),
        }))
    }

    /// The message at this revision, if it is still there.
    pub async fn at(&self, revision: u64) -> Result<Option<Stored>, BusError> {
        self.read(json!({"seq": revision})).await
    }

    /// Removes one message. That it is already gone is no error.
    pub async fn remove(&self, revision: u64) -> Result<(), BusError> {
        match self.api::<IgnoredAny>("STREAM.MSG.DELETE", &json!({"seq": revision, "no_erase": true})).await {
            Ok(_) | Err(BusError::Missing | BusError::Refused(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub async fn purge_below(&self, revision: u64) -> Result<(), BusError> {
        // To the server, a purge below 1 is a purge of everything.
        if revision <= 1 {
            return Ok(());
        }
        unless_missing(self.api::<IgnoredAny>("STREAM.PURGE", &json!({"seq": revision})).await).map(drop)
    }

    pub async fn purge_key(&self, key: &str) -> Result<(), BusError> {
        unless_missing(self.api::<IgnoredAny>("STREAM.PURGE", &json!({"filter": self.subject(key)})).await).map(drop)
    }

    pub async fn info(&self) -> Result<Option<Info>, BusError> {
        let asked = Uptime::now();
        let info: Option<Info> = unless_missing(self.api("STREAM.INFO", &()).await)?;
        if let Some(stamp) = info.as_ref().and_then(|info| info.ts) {
            self.bus().0.clock.correct(stamp.0, asked);
        }
        Ok(info)
    }

    pub async fn state(&self) -> Result<State, BusError> {
        Ok(self.info().await?.map(|info| info.state).unwrap_or_default())
    }

    /// How many messages each key has that matches `filter`.
    pub async fn counts(&self, filter: &str) -> Result<Vec<(String, u64)>, BusError> {
        let mut counts = Vec::new();
        loop {
            let query = json!({"subjects_filter": self.subject(filter), "offset": counts.len()});
            let Some(info) = unless_missing(self.api::<Info>("STREAM.INFO", &query).await)? else { return Ok(counts) };
            let page = info.state.subjects.unwrap_or_default();
            let is_last = page.is_empty() || counts.len() + page.len() >= info.total;
            counts.extend(page.into_iter().map(|(subject, count)| (subject[self.0.prefix.len()..].into(), count)));
            if is_last {
                return Ok(counts);
            }
        }
    }

    pub(super) async fn api<T: serde::de::DeserializeOwned>(
        &self,
        call: &str,
        body: &impl serde::Serialize,
    ) -> Result<T, BusError> {
        self.bus().api(format!("{call}.{}", self.0.stream), body).await
    }
}

#[derive(Deserialize)]
pub struct Info {
    pub(super) config: Value,
    pub state: State,
    /// When the server answered.
    ts: Option<reach_schemas::Timestamp>,
    /// How many subjects match, on all pages.
    #[serde(default)]
    total: usize,
}

impl Info {
    pub fn capacity(&self) -> Option<u64> {
        self.config["max_bytes"].as_u64()
    }
}

#[derive(Default, Deserialize)]
pub struct State {
    pub messages: u64,
    pub bytes: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    subjects: Option<HashMap<String, u64>>,
}
