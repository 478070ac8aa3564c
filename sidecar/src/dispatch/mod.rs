//! Keeping tasks moving: a worker for each local instance that has some, and a sweep for those nobody pulls.
//!
//! All of it sleeps while no queue holds anything.

mod retention;
mod sweeper;
mod worker;

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures_util::future::join_all;
use parking_lot::Mutex;
use reach_schemas::{AgentId, TaskId};
pub use retention::Retention;
use tokio::{
    sync::{Notify, broadcast::error::RecvError},
    time::{Instant, sleep},
};

use crate::{
    bus::{BusError, Change, Notices, ServerTime, log_retry},
    hosting::Hosting,
    ledger::Duties,
    registry::{InstanceId, Presence, parse_lease_key},
    routing::Router,
    tasks::{NOTICE_INTERVAL, SHARDS, WORK, shard_of},
    work::{spawn_loop, spawn_vital},
};

/// How often queues that hold something are counted.
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

const REMINDER_INTERVAL: Duration = Duration::from_secs(2);

pub struct Dispatcher {
    router: Arc<Router>,
    hosting: Arc<Hosting>,
    duties: Duties,
    backlog: Mutex<Backlog>,
    has_backlog: Notify,
    workers: Mutex<HashSet<InstanceId>>,
    /// The claims that the sweep is waiting out.
    watched: Mutex<HashSet<TaskId>>,
}

#[derive(Default)]
struct Backlog {
    agents: HashMap<AgentId, Waiting>,
    oldest: [Option<ServerTime>; SHARDS],
    /// Notices may have been missed, so every queue must be counted.
    is_unknown: bool,
}

/// An agent that has pointers, or lately had.
struct Waiting {
    depth: u64,
    announced: Instant,
    next_sweep: Instant,
}

impl Waiting {
    fn new() -> Self {
        Self { depth: 0, announced: Instant::now(), next_sweep: Instant::now() }
    }
}

impl Dispatcher {
    pub async fn start(router: Arc<Router>, hosting: Arc<Hosting>) -> Result<Arc<Self>, BusError> {
        let notices = router.bus.notices(WORK).await?;
        let (backlog, has_backlog, workers, watched) = Default::default();
        let duties = Duties::new(&router.bus);
        let dispatcher = Arc::new(Self { router, hosting, duties, backlog, has_backlog, workers, watched });
        dispatcher.forget_what_was_known();
        spawn_loop("the listener for tasks", dispatcher.clone().listen(notices));
        spawn_loop("the count of queues", dispatcher.clone().survey_while_needed());
        spawn_loop("the sweep of queues", dispatcher.clone().sweep_while_needed());
        Ok(dispatcher)
    }

    /// Unsettled tasks by agent, and the age of the oldest.
    pub fn queues(&self) -> (Vec<(AgentId, u64)>, Duration) {
        let backlog = self.backlog.lock();
        let oldest = backlog.oldest.iter().flatten().min().map(|oldest| self.router.bus.now().since(*oldest));
        (
            backlog.agents.iter().map(|(agent, waiting)| (agent.clone(), waiting.depth)).collect(),
            oldest.unwrap_or_default(),
        )
    }

    fn has_work(&self, agent: &AgentId) -> bool {
        self.backlog.lock().agents.contains_key(agent)
    }

    fn forget_what_was_known(&self) {
        self.backlog.lock().is_unknown = true;
        self.has_backlog.notify_waiters();
    }

    async fn listen(self: Arc<Self>, mut notices: Notices) {
        let (mut changes, mut own_notices) = (self.router.registry.changes(), self.router.tasks.own_notices());
        loop {
            tokio::select! {
                notice = notices.next() => if let Some(agent) = str::from_utf8(&notice).ok().and_then(|id| id.parse().ok()) {
                    self.note_work(&agent);
                },
                notice = own_notices.recv() => match notice {
                    Ok(agent) => self.note_work(&agent),
                    Err(_) => self.forget_what_was_known(),
                },
                change = changes.recv() => match change {
                    Ok(Change::Key(key)) => if let Some((agent, _)) = parse_lease_key(&key).filter(|(agent, _)| self.has_work(agent)) {
                        // A registration enters the mirror just before its instance moves in.
                        sleep(Duration::from_millis(1)).await;
                        self.start_workers(&agent);
                    },
                    Ok(Change::Rebuilt) => self.forget_what_was_known(),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return,
                },
            }
        }
    }

    fn note_work(self: &Arc<Self>, agent: &AgentId) {
        self.backlog.lock().agents.entry(agent.clone()).or_insert_with(Waiting::new).announced = Instant::now();
        self.has_backlog.notify_waiters();
        self.start_workers(agent);
    }

    /// The notice for a task may have been lost, and an idle sidecar does not look for itself. Every sidecar hears the
    /// reminder, so only one of them sends it.
    async fn remind_of_work(&self) {
        let silence = REMINDER_INTERVAL.mul_f64(rand::random_range(1.0..2.0));
        let is_due = |(agent, waiting): (&AgentId, &Waiting)| {
            (waiting.depth > 0 && waiting.announced.elapsed() > silence).then(|| agent.clone())
        };
        let due: Vec<_> = self.backlog.lock().agents.iter().filter_map(is_due).collect();
        for agent in due.iter().filter(|agent| !self.live_instances(agent).is_empty()) {
            self.router.tasks.announce_work(agent).await;
        }
    }

    fn start_workers(self: &Arc<Self>, agent: &AgentId) {
        for resident in self.hosting.residents_of(agent) {
            if resident.presence() == Presence::Live && self.workers.lock().insert(resident.id) {
                spawn_vital("a puller of tasks", self.clone().work(resident));
            }
        }
    }

    async fn until_backlog(&self) {
        loop {
            let notified = self.has_backlog.notified();
            if Some(self.backlog.lock()).is_some_and(|backlog| backlog.is_unknown || !backlog.agents.is_empty()) {
                return self.router.bus.until_connected().await;
            }
            notified.await;
        }
    }

    async fn survey_while_needed(self: Arc<Self>) {
        loop {
            self.until_backlog().await;
            let shards: HashSet<_> = match &mut *self.backlog.lock() {
                Backlog { is_unknown: is_unknown @ true, .. } => (*is_unknown = false, (0..SHARDS).collect()).1,
                backlog => backlog.agents.keys().map(shard_of).collect(),
            };
            let surveys = join_all(shards.into_iter().map(|shard| self.survey(shard))).await;
            if let Some(error) = surveys.into_iter().find_map(Result::err) {
                log_retry("count the queues", &error);
                self.forget_what_was_known();
            }
            self.remind_of_work().await;
            sleep(SURVEY_INTERVAL).await;
        }
    }

    async fn survey(self: &Arc<Self>, shard: usize) -> Result<(), BusError> {
        let asked = Instant::now();
        let (depths, oldest) = self.router.tasks.depths(shard).await?;
        let mut backlog = self.backlog.lock();
        backlog.oldest[shard] = oldest;
        let counted: HashMap<_, _> = depths.iter().cloned().collect();
        // A pointer that follows a notice this closely gets no notice of its own.
        backlog.agents.retain(|agent, waiting| {
            let is_empty = !counted.contains_key(agent) && shard_of(agent) == shard;
            waiting.depth *= u64::from(!is_empty);
            !is_empty || asked < waiting.announced + NOTICE_INTERVAL * 3
        });
        for (agent, depth) in &depths {
            backlog.agents.entry(agent.clone()).or_insert_with(Waiting::new).depth = *depth;
        }
        drop(backlog);
        depths.iter().for_each(|(agent, _)| self.start_workers(agent));
        self.has_backlog.notify_waiters();
        Ok(())
    }
}
