//! A copy of a bucket in memory, kept current by the server, so that reading it costs no request.

use std::{sync::Arc, time::Duration};

use async_nats::jetstream::{
    self,
    consumer::{AckPolicy, push},
};
use futures_util::StreamExt;
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::{
    sync::{broadcast, watch},
    time::{Instant, sleep, timeout},
};

use super::{ANSWER_TIMEOUT, BusError, Entry, Store, store::Written};
use crate::retry::Backoff;

/// Retention removes entries without telling anyone, so the copy is made afresh now and then.
const REBUILD_EVERY: Duration = Duration::from_secs(6 * 3600);

/// What a mirror builds from a bucket's entries.
pub trait Replica: Default + Send + Sync + 'static {
    fn apply(&mut self, entry: Entry<'_>);
}

#[derive(Clone)]
pub enum Change {
    Key(Arc<str>),
    /// Anything may have changed.
    Rebuilt,
}

pub struct Mirror<R> {
    store: Store,
    replica: RwLock<R>,
    /// The last revision applied. `None` from losing the feed until the next copy is in place.
    position: watch::Sender<Option<u64>>,
    changes: broadcast::Sender<Change>,
}

impl<R: Replica> Mirror<R> {
    /// Returns once the copy is complete.
    pub async fn start(store: Store) -> Result<Arc<Self>, BusError> {
        let (position, changes) = (watch::Sender::new(None), broadcast::Sender::new(1024));
        let mirror = Arc::new(Self { store, replica: RwLock::default(), position, changes });
        let feed = mirror.rebuild().await?;
        tokio::spawn(mirror.clone().keep_current(feed));
        Ok(mirror)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn read(&self) -> RwLockReadGuard<'_, R> {
        self.replica.read()
    }

    pub fn is_current(&self) -> bool {
        self.position.borrow().is_some()
    }

    pub fn changes(&self) -> broadcast::Receiver<Change> {
        self.changes.subscribe()
    }

    /// Waits until the copy holds the write that got `revision`.
    pub async fn reach(&self, revision: u64) -> Result<(), BusError> {
        let mut position = self.position.subscribe();
        let reached = timeout(ANSWER_TIMEOUT, position.wait_for(|at| *at >= Some(revision))).await;
        reached.map(drop).map_err(|_| BusError::NoAnswer)
    }

    /// Waits until the copy holds every write that the server has acknowledged so far.
    pub async fn catch_up(&self) -> Result<(), BusError> {
        self.reach(self.store.open().await?.last_seq).await
    }

    /// Builds a new copy and swaps it in. Resuming the old feed could skip keys without an error.
    async fn rebuild(&self) -> Result<Feed, BusError> {
        let state = self.store.open().await?;
        let mut feed = Feed::open(&self.store).await?;
        let mut replica = R::default();
        let mut position = if state.messages == 0 { state.last_seq } else { 0 };
        while position < state.last_seq {
            let update = timeout(ANSWER_TIMEOUT, feed.next()).await.map_err(|_| BusError::NoAnswer)??;
            replica.apply(update.entry(&self.store));
            position = if update.is_last { update.revision.max(state.last_seq) } else { update.revision };
        }
        *self.replica.write() = replica;
        self.position.send_replace(Some(position));
        let _ = self.changes.send(Change::Rebuilt);
        Ok(feed)
    }

    async fn keep_current(self: Arc<Self>, mut feed: Feed) {
        loop {
            if let Ok(Err(error)) = timeout(REBUILD_EVERY, self.follow(feed)).await {
                tracing::debug!(%error, bucket = self.store.config.name, "mirror lost its feed");
                self.position.send_replace(None);
            }
            let mut backoff = Backoff::up_to(Duration::from_secs(1));
            feed = loop {
                self.store.bus.until_connected().await;
                match self.rebuild().await {
                    Ok(feed) => break feed,
                    Err(error) => tracing::debug!(%error, bucket = self.store.config.name, "cannot mirror yet"),
                }
                sleep(backoff.next_delay()).await;
            };
        }
    }

    async fn follow(&self, mut feed: Feed) -> Result<(), BusError> {
        loop {
            let update = feed.next().await?;
            let entry = update.entry(&self.store);
            let key = entry.key.into();
            self.replica.write().apply(entry);
            self.position.send_replace(Some(update.revision));
            let _ = self.changes.send(Change::Key(key));
        }
    }
}

/// Every entry of a bucket, then every new write, in order and without a gap.
struct Feed {
    messages: push::Messages,
    link: watch::Receiver<super::Link>,
    delivered: u64,
    /// When the feed was opened: here, and in nanoseconds on the server's clock.
    opened: (Instant, i128),
}

struct Update {
    message: jetstream::Message,
    revision: u64,
    is_last: bool,
    written: Written,
}

impl Update {
    fn entry(&self, store: &Store) -> Entry<'_> {
        let key = &self.message.subject[store.prefix.len()..];
        Entry { key, value: &self.message.payload, revision: self.revision, written: self.written }
    }
}

impl Feed {
    async fn open(store: &Store) -> Result<Self, BusError> {
        let link = store.bus.watch_link();
        let client = &store.bus.0.client;
        // In a cluster the node that feeds us can die while our own connection stays up.
        let heartbeat = if client.server_info().cluster.is_some() { 2 } else { 60 };
        let config = push::Config {
            deliver_subject: client.new_inbox(),
            ack_policy: AckPolicy::None,
            flow_control: true,
            idle_heartbeat: Duration::from_secs(heartbeat),
            memory_storage: true,
            num_replicas: 1,
            ..Default::default()
        };
        let refused = |error: &dyn std::error::Error| BusError::Refused(error.to_string());
        let context = jetstream::new(client.clone());
        let consumer = context.create_consumer_on_stream(config, &store.config.name).await.map_err(|e| refused(&e))?;
        let opened = (Instant::now(), consumer.cached_info().created.unix_timestamp_nanos());
        Ok(Self { messages: consumer.messages().await.map_err(|e| refused(&e))?, link, delivered: 0, opened })
    }

    async fn next(&mut self) -> Result<Update, BusError> {
        let message = tokio::select! {
            message = self.messages.next() => message.and_then(Result::ok).ok_or(BusError::NoAnswer)?,
            _ = self.link.changed() => return Err(BusError::Disconnected),
        };
        self.delivered += 1;
        let info = message.info().ok().filter(|info| info.consumer_sequence == self.delivered);
        let info = info.ok_or_else(|| BusError::Refused("the feed skipped an entry".into()))?;
        // Ages come from the server's clock alone, so that hosts' clocks need not agree.
        let written = match u64::try_from(self.opened.1 - info.published.unix_timestamp_nanos()) {
            Ok(age) => Written { seen: self.opened.0, age: Duration::from_nanos(age) },
            Err(_) => Written { seen: Instant::now(), age: Duration::ZERO },
        };
        Ok(Update { revision: info.stream_sequence, is_last: info.pending == 0, written, message })
    }
}
