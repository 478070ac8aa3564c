//! An agent's figures as users see them: over all its instances, past ones included.

use parking_lot::{MutexGuard, RwLockReadGuard};
use reach_schemas::{AgentId, CapabilityName, Stats};
use tokio::time::Instant;

use super::{Figures, Local, Ranking, Ratings, Shared};
use crate::registry::Directory;

/// What an agent is taken to cost before its first call: behind the quick, ahead of the failing.
const UNKNOWN_COST_MS: f64 = 1000.0;

/// Holds the ranking still, for reading many agents' figures.
pub struct Scoreboard<'a> {
    local: MutexGuard<'a, Local>,
    shared: RwLockReadGuard<'a, Shared>,
    directory: &'a Directory,
    now: Instant,
}

impl Ranking {
    pub fn scoreboard<'a>(&'a self, directory: &'a Directory) -> Scoreboard<'a> {
        Scoreboard { local: self.local.lock(), shared: self.shared.read(), directory, now: self.registry.now() }
    }
}

/// From 0 to 1: a half for an agent that takes a second.
pub fn score(stats: &Stats) -> f64 {
    1000.0 / (1000.0 + stats.expected_ms.unwrap_or(UNKNOWN_COST_MS))
}

impl Scoreboard<'_> {
    /// For one capability, or with `None` for the whole agent.
    pub fn stats(&self, agent: &AgentId, capability: Option<&CapabilityName>) -> Stats {
        let (reputation, standings) = (self.shared.0.get(agent), self.local.standings.get(agent));
        if reputation.is_none() && standings.is_none() {
            return Stats::default();
        }
        let is_wanted = |name: &Option<CapabilityName>| capability.is_none() || name.as_ref() == capability;
        let shared = reputation.into_iter().flat_map(|known| &known.instances);
        let shared = shared
            .flat_map(|(id, all)| all.iter().map(move |each| (*id, &each.capability, each.figures, each.in_flight)));
        let mut seats: Vec<_> = shared.filter(|seat| is_wanted(seat.1)).collect();
        for ours in standings.into_iter().flatten().filter(|standing| is_wanted(&standing.capability)) {
            let in_flight = ours.serving.max(ours.sent);
            match seats.iter_mut().find(|seat| (seat.0, seat.1) == (ours.instance, &ours.capability)) {
                Some(seat) if ours.figures.is_newer_than(&seat.2) => (seat.2, seat.3) = (ours.figures, in_flight),
                Some(seat) => seat.3 = seat.3.max(in_flight),
                None => seats.push((ours.instance, &ours.capability, ours.figures, in_flight)),
            }
        }
        let is_live = |id| self.directory.instance(agent, id).is_some_and(|instance| instance.is_live(self.now));
        let in_flight: u32 = seats.iter().filter(|seat| is_live(seat.0)).map(|seat| seat.3).sum();
        let calls = seats.iter().map(|seat| seat.2.calls).sum();
        // After a restart on another port, the old instance's figures stand in until the new one has its own.
        let has_current = seats.iter().any(|seat| seat.2.is_known() && is_live(seat.0));
        seats.retain(|seat| seat.2.is_known() && (is_live(seat.0) || !has_current));
        let mean = |figure: fn(&Figures) -> Option<f32>| {
            let known = seats.iter().filter_map(|seat| Some((figure(&seat.2)?, seat.2.weight)));
            let (sum, weight) =
                known.fold((0.0, 0.0), |(sum, total), (value, weight)| (sum + value * weight, total + weight));
            (weight > 0.0).then(|| f64::from(sum / weight))
        };
        let rated = reputation.into_iter().flat_map(|known| &known.ratings).filter(|(name, _)| is_wanted(name));
        let ratings = rated.fold(Ratings::default(), |all, (_, each)| Ratings {
            count: all.count + each.count,
            sum: all.sum + each.sum,
        });
        let live = self.directory.instances_of(agent).iter().filter(|instance| instance.is_live(self.now));
        let slots =
            live.map(|instance| f64::from(instance.manifest().agent.max_concurrency.get())).sum::<f64>().max(1.0);
        let waiting = (f64::from(in_flight + 1) / slots).max(1.0);
        let expected = mean(Figures::expected_ms).or((ratings.count > 0).then_some(UNKNOWN_COST_MS));
        let rounded = |figure: f64| (figure * 1000.0).round() / 1000.0;
        Stats {
            calls,
            success_rate: mean(|figures| Some(1.0 - figures.failure_rate)).map(rounded),
            latency_ms: mean(|figures| figures.latency_ms).map(rounded),
            rating: ratings.mean().map(rounded),
            in_flight: in_flight.into(),
            expected_ms: expected.map(|expected| rounded(expected * waiting * f64::from(ratings.cost_factor()))),
        }
    }
}
