//! A store's messages as the server pushes them: those it has, then each new one, in order and without a gap.

use std::time::Duration;

use async_nats::jetstream::{
    self,
    consumer::{AckPolicy, DeliverPolicy, push},
};
use bytes::Bytes;
use futures_util::StreamExt;
use tokio::{sync::watch, time::Instant};

use super::{BusError, Link, ServerTime, Store};

pub struct Feed {
    messages: push::Messages,
    link: watch::Receiver<Link>,
    delivered: u64,
    prefix_length: usize,
    /// When the feed was opened: here, and in nanoseconds on the server's clock.
    opened: (Instant, i128),
}

/// One write to a key.
pub struct Entry {
    subject: async_nats::Subject,
    prefix_length: usize,
    /// Empty when the key was deleted.
    pub value: Bytes,
    pub revision: u64,
    /// Nothing newer was stored when it was sent.
    pub is_last: bool,
    /// When it was seen here, and how old it was by then.
    seen: (Instant, Duration),
}

impl Entry {
    pub fn key(&self) -> &str {
        &self.subject[self.prefix_length..]
    }

    /// The moment `lifetime` after the write, or when it was seen if that moment had passed.
    pub fn expiry(&self, lifetime: Duration) -> Instant {
        self.seen.0 + lifetime.saturating_sub(self.seen.1)
    }
}

impl Store {
    /// The messages from revision `from` on whose keys match `filter`. It ends with the connection.
    pub async fn feed(&self, filter: &str, from: u64) -> Result<Feed, BusError> {
        let (link, client) = (self.bus().watch_link(), &self.bus().0.client);
        if !self.bus().is_connected() {
            return Err(BusError::Disconnected);
        }
        // In a cluster the node that feeds us can die while our own connection stays up.
        let heartbeat = if client.server_info().cluster.is_some() { 2 } else { 60 };
        let config = push::Config {
            deliver_subject: client.new_inbox(),
            filter_subject: if filter == ">" { String::new() } else { self.subject(filter) },
            deliver_policy: if from > 1 {
                DeliverPolicy::ByStartSequence { start_sequence: from }
            } else {
                DeliverPolicy::All
            },
            ack_policy: AckPolicy::None,
            flow_control: true,
            idle_heartbeat: Duration::from_secs(heartbeat),
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        let unavailable = |error: &dyn std::error::Error| BusError::Unavailable(error.to_string());
        let context = jetstream::new(client.clone());
        let consumer = context.create_consumer_on_stream(config, &self.0.stream).await.map_err(|e| unavailable(&e))?;
        let opened = (Instant::now(), consumer.cached_info().created.unix_timestamp_nanos());
        let messages = consumer.messages().await.map_err(|e| unavailable(&e))?;
        Ok(Feed { messages, link, delivered: 0, prefix_length: self.0.prefix.len(), opened })
    }
}

impl Feed {
    pub(super) fn opened_at(&self) -> ServerTime {
        ServerTime::from_nanos(self.opened.1) + self.opened.0.elapsed()
    }

    pub async fn next(&mut self) -> Result<Entry, BusError> {
        let message = tokio::select! {
            message = self.messages.next() => message.and_then(Result::ok).ok_or(BusError::NoAnswer)?,
            _ = self.link.changed() => return Err(BusError::Disconnected),
        };
        self.delivered += 1;
        let info = message.info().ok().filter(|info| info.consumer_sequence == self.delivered);
        let info = info.ok_or_else(|| BusError::Unavailable("a feed skipped an entry".into()))?;
        // Ages come from the server's clock alone, so that hosts' clocks need not agree.
        let seen = match u64::try_from(self.opened.1 - info.published.unix_timestamp_nanos()) {
            Ok(age) => (self.opened.0, Duration::from_nanos(age)),
            Err(_) => (Instant::now(), Duration::ZERO),
        };
        let (revision, is_last) = (info.stream_sequence, info.pending == 0);
        let async_nats::Message { subject, payload, .. } = message.message;
        Ok(Entry { subject, prefix_length: self.prefix_length, value: payload, revision, is_last, seen })
    }
}
