//! How well each provider does.
//!
//! An instance's own sidecar measures it. Callers get the figures with each answer, and everyone else from a
//! bucket that is written at a bounded rate, so the traffic does not grow with the number of calls.

mod figures;
mod pick;
mod search;
mod shared;
mod stats;
mod terms;

use std::{sync::Arc, time::Duration};

use figures::Ratings;
pub use figures::{Figures, Verdict};
use foldhash::HashMap;
use indexmap::IndexSet;
use parking_lot::Mutex;
use pick::Contender;
pub use pick::Pick;
use reach_schemas::{AgentId, CapabilityName};
use shared::Shared;
use tokio::sync::Notify;

use crate::{
    bus::{Bus, BusError, Mirror, ServerTime, Store, StoreName},
    registry::{Instance, InstanceId, Registry},
};

pub struct Ranking {
    bus: Bus,
    registry: Arc<Registry>,
    shared: Arc<Mirror<Shared>>,
    local: Mutex<Local>,
    has_news: Notify,
}

/// One capability at one instance.
#[derive(Clone)]
pub struct Seat {
    pub agent: AgentId,
    pub instance: InstanceId,
    pub capability: Option<CapabilityName>,
}

#[derive(Default)]
struct Local {
    standings: HashMap<AgentId, Vec<Standing>>,
    /// Our own instances whose figures have changed, longest waiting first.
    unshared: IndexSet<(AgentId, InstanceId)>,
}

/// This sidecar's knowledge of a seat.
struct Standing {
    instance: InstanceId,
    capability: Option<CapabilityName>,
    figures: Figures,
    /// Calls that the instance is serving, if it is ours.
    serving: u32,
    /// Calls that we have sent it and that have not ended.
    sent: u32,
    passed_over: u32,
    /// When we last tried it or had news of it.
    seen: ServerTime,
    is_promising: bool,
    /// About when it will have started the tasks that we have queued for it, in microseconds of server time.
    booked_until: u64,
}

impl Standing {
    /// The time between two calls when all its slots are busy. A second for each call until that is known.
    fn pace_micros(&self, slots: u32) -> u64 {
        ((self.figures.latency_ms.unwrap_or(1000.0) * 1000.0) as u64 / u64::from(slots)).max(1)
    }

    fn learn(&mut self, news: Figures) {
        if news.is_newer_than(&self.figures) {
            (self.figures, self.passed_over, self.seen) = (news, 0, self.seen.max(news.updated));
        }
    }
}

impl Ranking {
    pub async fn open(bus: &Bus, registry: Arc<Registry>) -> Result<Arc<Self>, BusError> {
        let shared = Mirror::start(Store::new(bus, StoreName::Ranking)).await?;
        let ranking =
            Arc::new(Self { bus: bus.clone(), registry, shared, local: Mutex::default(), has_news: Notify::new() });
        crate::work::spawn_loop("the sharing of figures", ranking.clone().share_while_there_is_news());
        Ok(ranking)
    }

    /// Our standing for a seat, made from the shared figures when it is first needed.
    fn standing<'l>(
        &self,
        local: &'l mut Local,
        agent: &AgentId,
        instance: InstanceId,
        capability: Option<&CapabilityName>,
    ) -> &'l mut Standing {
        let standings = local.standings.entry(agent.clone()).or_default();
        let at = standings
            .iter()
            .position(|each| each.instance == instance && each.capability.as_ref() == capability)
            .unwrap_or_else(|| {
                let shared = self
                    .shared
                    .read()
                    .0
                    .get(agent)
                    .and_then(|known| Some(known.measured(instance, capability)?.figures));
                let figures = shared.unwrap_or_default();
                let (capability, is_promising) = (capability.cloned(), shared.is_none());
                standings.push(Standing {
                    instance,
                    capability,
                    figures,
                    serving: 0,
                    sent: 0,
                    passed_over: 0,
                    seen: figures.updated,
                    is_promising,
                    booked_until: 0,
                });
                standings.len() - 1
            });
        &mut standings[at]
    }

    fn update<T>(&self, seat: &Seat, is_ours: bool, change: impl FnOnce(&mut Standing) -> T) -> T {
        let mut local = self.local.lock();
        if is_ours && local.unshared.insert((seat.agent.clone(), seat.instance)) {
            self.has_news.notify_one();
        }
        change(self.standing(&mut local, &seat.agent, seat.instance, seat.capability.as_ref()))
    }

    /// A local instance has been handed a call.
    pub fn note_serving(&self, seat: &Seat) {
        self.update(seat, true, |standing| standing.serving += 1);
    }

    pub fn note_served(&self, seat: &Seat, verdict: Verdict, took: Duration) {
        let now = self.bus.now();
        self.update(seat, true, |standing| {
            standing.serving -= 1;
            standing.figures.record(verdict, took, now);
        });
    }

    pub fn figures(&self, seat: &Seat) -> Figures {
        self.update(seat, false, |standing| standing.figures)
    }

    /// This sidecar sends a call there. Returns what it is expected to cost.
    pub fn note_sent(&self, seat: &Seat) -> Option<f32> {
        self.update(seat, false, |standing| {
            (standing.sent, standing.passed_over, standing.is_promising) = (standing.sent + 1, 0, false);
            standing.figures.expected_ms()
        })
    }

    /// This sidecar has queued a task there, which no figures show yet.
    pub fn note_queued(&self, seat: &Seat, slots: u32) {
        let now = self.bus.now().0 * 1000;
        self.update(seat, false, |standing| {
            standing.booked_until = standing.booked_until.max(now) + standing.pace_micros(slots);
            (standing.passed_over, standing.is_promising) = (0, false);
        });
    }

    /// `news` came with the answer. `was_lost` is what only a caller can see: contact broke off.
    pub fn note_ended(&self, seat: &Seat, expected_ms: Option<f32>, news: Option<Figures>, was_lost: bool) {
        self.update(seat, false, |standing| {
            standing.sent -= 1;
            news.inspect(|news| standing.learn(*news));
            if was_lost {
                standing.figures.record(Verdict::Failed, Duration::ZERO, self.bus.now());
            }
            standing.seen = standing.seen.max(standing.figures.updated);
            let has_improved = |(before, after): (f32, f32)| after < 0.97 * before;
            standing.is_promising =
                standing.sent == 0 && expected_ms.zip(standing.figures.expected_ms()).is_some_and(has_improved);
        });
    }

    /// Picks among live instances. `full` are those that have just refused for want of a slot.
    pub fn pick<'i>(
        &self,
        among: impl Iterator<Item = (&'i Instance, Option<&'i CapabilityName>)>,
        full: &[InstanceId],
    ) -> Pick {
        let (mut local, now) = (self.local.lock(), self.bus.now());
        let contender = |(instance, capability): (&Instance, Option<&CapabilityName>)| {
            let standing = self.standing(&mut local, instance.agent(), instance.id, capability);
            let shared = self.shared.read();
            let reputation = shared.0.get(instance.agent());
            let measured = reputation.and_then(|known| known.measured(instance.id, capability));
            measured.inspect(|measured| standing.learn(measured.figures));
            standing.passed_over = standing.passed_over.saturating_add(1);
            let slots = instance.manifest().agent.max_concurrency.get();
            let booked =
                standing.booked_until.saturating_sub(now.0 * 1000).div_ceil(standing.pace_micros(slots)) as u32;
            let ours = standing.serving.max(standing.sent.saturating_add(booked));
            let rating = reputation.map_or(1.0, |known| known.ratings_of(capability).cost_factor());
            Contender {
                cost: standing.figures.expected_ms().map(|expected| expected * rating),
                slots,
                in_flight: ours.max(measured.map_or(0, |measured| measured.in_flight)),
                is_full: ours >= slots || full.contains(&instance.id),
                passed_over: standing.passed_over,
                unseen_for: now.since(standing.seen),
                is_promising: standing.is_promising,
            }
        };
        pick::pick(&Vec::from_iter(among.map(contender)), rand::random())
    }

    /// Drops what this sidecar keeps of instances that the registry no longer has.
    pub fn forget_the_departed(&self) {
        let directory = self.registry.directory();
        self.local.lock().standings.retain(|agent, standings| {
            standings.retain(|each| each.serving + each.sent > 0 || directory.instance(agent, each.instance).is_some());
            !standings.is_empty()
        });
    }
}
