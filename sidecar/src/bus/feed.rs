//! A store's messages as the server pushes them: those it has, then each new one, in order and without a gap.

use std::{ops::Range, time::Duration};

use async_nats::{
    Subscriber,
    jetstream::consumer::{self, AckPolicy, DeliverPolicy},
};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{Bus, BusError, Link, Store};

/// A scan that gets nothing for this long asks whether anything is left.
const QUIET: Duration = Duration::from_millis(50);

pub struct Feed {
    bus: Bus,
    messages: Subscriber,
    link: watch::Receiver<Link>,
    heartbeat: Duration,
    delivered: u64,
    /// How many messages were stored when it was opened.
    backlog: u64,
    prefix_length: usize,
    /// When the feed was opened: here, and in nanoseconds on the server's clock.
    opened: (Instant, i128),
}

/// What a consumer says of a message, in its reply subject.
pub(super) struct Delivery {
    pub count: u64,
    pub revision: u64,
    number: u64,
    written_nanos: u64,
    pending: u64,
}

impl Delivery {
    /// From `$JS.ACK.[domain.account.]stream.consumer.count.revision.number.written.pending[.…]`
    pub fn parse(reply: &str) -> Option<Self> {
        let mut tokens = reply.split('.').skip(if reply.split('.').count() > 9 { 6 } else { 4 });
        let mut next = || tokens.next()?.parse().ok();
        Some(Self { count: next()?, revision: next()?, number: next()?, written_nanos: next()?, pending: next()? })
    }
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
        let (bus, link) = (self.bus(), self.bus().watch_link());
        // In a cluster the node that feeds us can die while our own connection stays up.
        let heartbeat = Duration::from_secs(if bus.is_cluster() { 2 } else { 60 });
        let inbox = bus.0.client.new_inbox();
        let messages = bus.subscribe(inbox.clone()).await?;
        let config = consumer::Config {
            deliver_subject: Some(inbox),
            filter_subject: if filter == ">" { String::new() } else { self.subject(filter) },
            deliver_policy: if from > 1 {
                DeliverPolicy::ByStartSequence { start_sequence: from }
            } else {
                DeliverPolicy::All
            },
            ack_policy: AckPolicy::None,
            flow_control: true,
            idle_heartbeat: heartbeat,
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        let made: consumer::Info =
            self.api("CONSUMER.CREATE", &json!({"stream_name": self.0.stream, "config": config})).await?;
        let opened = (Instant::now(), made.created.unix_timestamp_nanos());
        Ok(Feed {
            bus: bus.clone(),
            messages,
            link,
            heartbeat,
            delivered: 0,
            backlog: made.num_pending + made.delivered.consumer_sequence,
            prefix_length: self.0.prefix.len(),
            opened,
        })
    }
}

impl Store {
    /// Visits the stored messages at these revisions whose keys match `filter`, oldest first.
    pub async fn scan(
        &self,
        filter: &str,
        revisions: Range<u64>,
        mut visit: impl FnMut(Entry),
    ) -> Result<(), BusError> {
        if revisions.is_empty() || self.next(revisions.start, filter).await?.is_none() {
            return Ok(());
        }
        let (mut feed, mut unread) = (self.feed(filter, revisions.start).await?, revisions.start);
        loop {
            let entry = match timeout(QUIET, feed.next()).await {
                Ok(entry) => entry?,
                // When the last messages are replaced or removed during the scan, none is marked as the last.
                Err(_) if self.next(unread, filter).await?.is_none() => return Ok(()),
                Err(_) => timeout(super::ANSWER_TIMEOUT, feed.next()).await.map_err(|_| BusError::NoAnswer)??,
            };
            let (revision, is_last) = (entry.revision, entry.is_last);
            unread = revision + 1;
            if revision < revisions.end {
                visit(entry);
            }
            if is_last || unread >= revisions.end {
                return Ok(());
            }
        }
    }
}

impl Feed {
    pub async fn next(&mut self) -> Result<Entry, BusError> {
        let skipped = || BusError::Unavailable("a feed skipped an entry".into());
        let message = loop {
            let message = tokio::select! {
                message = timeout(self.heartbeat * 2, self.messages.next()) => message.ok().flatten().ok_or(BusError::NoAnswer)?,
                _ = self.link.changed() => return Err(BusError::Disconnected),
            };
            if message.status.is_none() {
                break message;
            }
            // A heartbeat, or the server asking whether we have read this far.
            let header = |name| Some(message.headers.as_ref()?.get(name)?.as_str());
            if header("Nats-Last-Consumer").and_then(|number| number.parse().ok()) > Some(self.delivered) {
                return Err(skipped());
            }
            if let Some(asker) = message.reply.clone().or(header("Nats-Consumer-Stalled").map(Into::into)) {
                let _ = self.bus.0.client.publish(asker, Bytes::new()).await;
            }
        };
        self.delivered += 1;
        let delivery = message.reply.as_deref().and_then(Delivery::parse);
        let delivery = delivery.filter(|delivery| delivery.number == self.delivered).ok_or_else(skipped)?;
        // Ages come from the server's clock alone, so that hosts' clocks need not agree.
        let seen = match u64::try_from(self.opened.1 - i128::from(delivery.written_nanos)) {
            // A later message is new, even if the server's clock has been set back since.
            Ok(age) if self.delivered <= self.backlog => (self.opened.0, Duration::from_nanos(age)),
            _ => (Instant::now(), Duration::ZERO),
        };
        let (revision, is_last) = (delivery.revision, delivery.pending == 0);
        Ok(Entry {
            subject: message.subject,
            prefix_length: self.prefix_length,
            value: message.payload,
            revision,
            is_last,
            seen,
        })
    }
}
