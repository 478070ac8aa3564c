//! The metrics that have an agent as a label. Callers can register any number of names, so only so many get a series.

use std::{hash::BuildHasher, time::Duration};

use foldhash::HashMap;
use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec};
use tokio::time::Instant;

/// Pairs of agent and capability.
pub const MOST_SERIES: usize = 1000;

/// Stands for all further names. No agent can have it.
pub const OTHERS: &str = "(other)";

/// While there is no room, a pair that has had no call for this long gives up its own.
const IDLE_LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq)]
pub enum Counted {
    Calls,
    Deliveries,
    Retries,
}

pub struct Families {
    /// In the order of [`Counted`]. Each has the labels agent, capability, and an outcome or cause.
    pub counters: [IntCounterVec; 3],
    pub durations: HistogramVec,
}

pub struct AgentSeries {
    families: Families,
    pairs: HashMap<u64, Pair>,
}

/// Its handles are kept, so that counting a call looks up no labels.
struct Pair {
    names: [String; 2],
    counters: Vec<(Counted, &'static str, IntCounter)>,
    duration: Option<Histogram>,
    idle_since: Option<Instant>,
}

impl AgentSeries {
    pub fn new(families: Families) -> Self {
        Self { families, pairs: HashMap::default() }
    }

    pub fn count(&mut self, what: Counted, mut names: [&str; 2], word: &'static str, took: Option<Duration>) {
        if self.pairs.len() >= MOST_SERIES && !self.pairs.contains_key(&self.pairs.hasher().hash_one(names)) {
            names = [OTHERS; 2];
        }
        let fresh = || Pair { names: names.map(String::from), counters: Vec::new(), duration: None, idle_since: None };
        let pair = self.pairs.entry(self.pairs.hasher().hash_one(names)).or_insert_with(fresh);
        let known = pair.counters.iter().position(|(kind, label, _)| (*kind, *label) == (what, word));
        let index = known.unwrap_or_else(|| {
            pair.counters.push((
                what,
                word,
                self.families.counters[what as usize].with_label_values(&[names[0], names[1], word]),
            ));
            pair.counters.len() - 1
        });
        pair.counters[index].2.inc();
        pair.idle_since = None;
        if let Some(took) = took {
            pair.duration
                .get_or_insert_with(|| self.families.durations.with_label_values(&names))
                .observe(took.as_secs_f64());
        }
    }

    pub fn make_room(&mut self, now: Instant) {
        if self.pairs.len() < MOST_SERIES {
            return;
        }
        let is_stale = |_: &u64, pair: &mut Pair| now - *pair.idle_since.get_or_insert(now) >= IDLE_LIFETIME;
        for (_, Pair { names: [agent, capability], counters, .. }) in self.pairs.extract_if(is_stale) {
            let _ = self.families.durations.remove_label_values(&[&agent, &capability]);
            for (what, word, _) in counters {
                let _ = self.families.counters[what as usize].remove_label_values(&[&agent[..], &capability, word]);
            }
        }
    }
}
