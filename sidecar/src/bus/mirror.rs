//! A copy of a bucket in memory, kept current by the server, so that reading it costs no request.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::{
    sync::{Notify, broadcast, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{ANSWER_TIMEOUT, BusError, Entry, Feed, Retries, Store, while_starting};
use crate::work::spawn_vital;

/// Retention removes entries without telling anyone, so the copy is made afresh now and then.
const REBUILD_EVERY: Duration = Duration::from_secs(6 * 3600);

/// A feed that takes this long to bring an acknowledged write is given up for a new one.
const STALLED_AFTER: Duration = Duration::from_secs(1);

/// What a mirror builds from a bucket's entries.
pub trait Replica: Default + Send + Sync + 'static {
    fn apply(&mut self, entry: &Entry);

    /// The revision before which no entry matters to it.
    fn first_needed(_: &Store) -> impl Future<Output = Result<u64, BusError>> + Send {
        std::future::ready(Ok(0))
    }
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
    is_stalled: Notify,
    closed: CancellationToken,
}

impl<R: Replica> Mirror<R> {
    /// Returns once the copy is complete.
    pub async fn start(store: Store) -> Result<Arc<Self>, BusError> {
        let (position, changes) = (watch::Sender::new(None), broadcast::Sender::new(1024));
        let (replica, is_stalled, closed) = Default::default();
        let mirror = Arc::new(Self { store, replica, position, changes, is_stalled, closed });
        let feed = while_starting(|| mirror.rebuild()).await?;
        let following = mirror.closed.clone().run_until_cancelled_owned(mirror.clone().keep_current(feed));
        spawn_vital("a mirror", following.map(drop));
        Ok(mirror)
    }

    /// Stops following the bucket.
    pub fn close(&self) {
        self.closed.cancel();
    }

    /// Wakes once after any number of changes.
    pub fn watch(&self) -> watch::Receiver<Option<u64>> {
        self.position.subscribe()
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
        for patience in [STALLED_AFTER, ANSWER_TIMEOUT] {
            if timeout(patience, position.wait_for(|at| *at >= Some(revision))).await.is_ok() {
                return Ok(());
            }
            self.is_stalled.notify_waiters();
        }
        Err(BusError::NoAnswer)
    }

    /// Waits until the copy holds every write that the server has acknowledged so far.
    pub async fn catch_up(&self) -> Result<(), BusError> {
        self.reach(self.store.open().await?.state.last_seq).await
    }

    /// Builds a new copy and swaps it in. Resuming the old feed could skip keys without an error.
    async fn rebuild(&self) -> Result<Feed, BusError> {
        let state = self.store.open().await?.state;
        let mut feed = self.store.feed(">", R::first_needed(&self.store).await?).await?;
        let mut replica = R::default();
        let mut position = if state.messages == 0 { state.last_seq } else { 0 };
        while position < state.last_seq {
            let update = timeout(ANSWER_TIMEOUT, feed.next()).await.map_err(|_| BusError::NoAnswer)??;
            replica.apply(&update);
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
                tracing::debug!(%error, bucket = self.store.0.stream, "mirror lost its feed");
                self.position.send_replace(None);
            }
            let mut retries = Retries::to("mirror a bucket");
            feed = loop {
                self.store.bus().until_connected().await;
                match self.rebuild().await {
                    Ok(feed) => break feed,
                    Err(error) => retries.pause(&error).await,
                }
            };
        }
    }

    async fn follow(&self, mut feed: Feed) -> Result<(), BusError> {
        loop {
            let update = tokio::select! {
                update = feed.next() => update?,
                () = self.is_stalled.notified() => return Err(BusError::NoAnswer),
            };
            self.replica.write().apply(&update);
            self.position.send_replace(Some(update.revision));
            let _ = self.changes.send(Change::Key(update.key().into()));
        }
    }
}
