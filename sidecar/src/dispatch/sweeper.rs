//! The queues of agents that are gone, which nobody pulls: expiring, moving and failing what waits in them.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::future::join_all;
use reach_schemas::{AgentId, Result};
use tokio::time::{Instant, sleep};

use super::{Dispatcher, SURVEY_INTERVAL};
use crate::{
    bus::log_retry,
    call::Payload,
    registry::{self, Instance},
    routing::{Ask, Choice},
    tasks::{Duty, Lying, Record, Update, shard_of},
};

const TERM: Duration = Duration::from_secs(4);

/// Of a long queue, only so many records are read in one pass unless their pointers give a reason to.
const ALWAYS_READ: usize = 500;

/// A queue rests this many times as long as its last pass took, so that a long one cannot occupy the broker.
const REST_FACTOR: u32 = 10;

impl Dispatcher {
    pub(super) async fn sweep_while_needed(self: Arc<Self>) {
        loop {
            self.until_backlog().await;
            sleep(SURVEY_INTERVAL / 2).await;
            let due = |(agent, waiting): (&AgentId, &super::Waiting)| {
                (waiting.depth > 0 && waiting.next_sweep <= Instant::now()).then(|| agent.clone())
            };
            let agents: Vec<_> = self.backlog.lock().agents.iter().filter_map(due).collect();
            if agents.is_empty() || self.router.registry.is_settling() || !self.duties.take("sweep", TERM).await {
                continue;
            }
            self.check_on_sidecars(&agents).await;
            for agent in &agents {
                let started = Instant::now();
                let swept = if self.live_instances(agent).is_empty() {
                    self.sweep(agent).await
                } else {
                    self.expire_in_line(agent).await
                };
                if let Err(error) = swept {
                    log_retry("sweep a queue", &error);
                }
                if let Some(waiting) = self.backlog.lock().agents.get_mut(agent) {
                    waiting.next_sweep =
                        Instant::now() + (started.elapsed() * REST_FACTOR).min(Duration::from_secs(60));
                }
            }
        }
    }

    pub(super) fn live_instances(&self, agent: &AgentId) -> Vec<Arc<Instance>> {
        let (registry, now) = (&self.router.registry, self.router.registry.now());
        registry.directory().instances_of(agent).iter().filter(|instance| instance.is_live(now)).cloned().collect()
    }

    /// A killed sidecar's leases look live until their TTL, unless somebody knocks.
    async fn check_on_sidecars(&self, agents: &[AgentId]) {
        let mut by_sidecar = HashMap::<_, Vec<_>>::default();
        for instance in agents.iter().flat_map(|agent| self.live_instances(agent)) {
            by_sidecar.entry(instance.lease.sidecar).or_default().push(instance);
        }
        join_all(by_sidecar.values().map(|instances| self.router.check_on(instances))).await;
    }

    /// One pass over the queue of an agent, for as long as it has no live instance.
    pub async fn sweep(self: &Arc<Self>, agent: &AgentId) -> Result<()> {
        let (tasks, mut from, mut seen) = (&self.router.tasks, 0, 0);
        while self.live_instances(agent).is_empty()
            && let Some(lying) = tasks.pointer_from(shard_of(agent), Some(agent), from).await?
        {
            let copy = &lying.pointer.record.value;
            let is_forgotten = self.router.registry.directory().instances_of(agent).is_empty();
            if seen < ALWAYS_READ || is_forgotten || copy.terms.may_move() || copy.is_overdue(self.router.bus.now()) {
                self.tend(&lying).await?;
            }
            (from, seen) = (lying.revision + 1, seen + 1);
        }
        Ok(())
    }

    /// A busy agent's worker would find an overdue task only at its turn, too late for a callback.
    async fn expire_in_line(&self, agent: &AgentId) -> Result<()> {
        let (tasks, shard, now) = (&self.router.tasks, shard_of(agent), self.router.bus.now());
        if self.backlog.lock().oldest[shard].is_none_or(|oldest| now.since(oldest) < SURVEY_INTERVAL) {
            return Ok(());
        }
        let mut from = 0;
        for _ in 0..ALWAYS_READ {
            let Some(lying) = tasks.pointer_from(shard, Some(agent), from).await? else { break };
            if lying.pointer.record.is_overdue(now) {
                tasks.current(lying.pointer.record.id()).await?;
            }
            from = lying.revision + 1;
        }
        Ok(())
    }

    async fn tend(self: &Arc<Self>, lying: &Lying) -> Result<()> {
        let tasks = &self.router.tasks;
        match tasks.duty(&lying.pointer, lying.revision, false).await? {
            Duty::Discard(listed) => {
                tasks.flush().await;
                listed.stored().await?;
                tasks.discard(lying).await?;
            }
            Duty::Watch(record) | Duty::Check(record) => {
                let (dispatcher, id) = (self.clone(), record.id());
                if self.watched.lock().insert(id) {
                    tokio::spawn(async move {
                        dispatcher.router.tasks.outlast(record, false).await;
                        dispatcher.watched.lock().remove(&id);
                    });
                }
            }
            Duty::Offer(record) => {
                if let Some(Update::Changed(_)) = self.find_a_future(record).await? {
                    tasks.flush().await;
                    tasks.discard(lying).await?;
                }
            }
        }
        Ok(())
    }

    /// Moves the task to a live provider if it may, or fails it if its agent was forgotten. Otherwise it waits on.
    async fn find_a_future(&self, record: Record) -> Result<Option<Update>> {
        let (tasks, registry, agent) = (&self.router.tasks, &self.router.registry, record.agent.clone());
        let is_forgotten = || registry.directory().instances_of(&agent).is_empty();
        if record.terms.may_move() {
            // The payload matters only to checks that the new provider's sidecar makes again.
            let payload = Payload::new(Default::default()).await;
            let choice = self.router.choose(&Ask::for_task(&record.value, &payload));
            if let Choice::Try(other) | Choice::Wait(other) = choice
                && (other.instance.is_live(registry.now()) || is_forgotten())
            {
                return Ok(Some(tasks.change(record, |task, _| task.moved(&agent, other.instance.agent())).await?));
            }
        }
        if !is_forgotten() || registry.catch_up().await.map(|()| !is_forgotten())? {
            return Ok(None);
        }
        let gone = registry::absent(&registry.directory(), &agent);
        Ok(Some(tasks.change(record, |task, now| task.refused(gone.clone(), now)).await?))
    }
}
