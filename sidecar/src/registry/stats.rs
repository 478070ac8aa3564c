//! What this sidecar has seen of the calls that it routed.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use reach_schemas::{AgentId, CapabilityName, Stats};

#[derive(Clone, Copy, Default)]
struct Tally {
    started: u64,
    ended: u64,
    answered: u64,
    succeeded: u64,
    success_time: Duration,
}

#[derive(Default)]
pub struct Tallies(Mutex<HashMap<AgentId, HashMap<Option<CapabilityName>, Tally>>>);

impl Tallies {
    fn update(&self, agent: &AgentId, capability: Option<&CapabilityName>, change: impl FnOnce(&mut Tally)) {
        change(self.0.lock().entry(agent.clone()).or_default().entry(capability.cloned()).or_default());
    }

    pub fn start(&self, agent: &AgentId, capability: Option<&CapabilityName>) {
        self.update(agent, capability, |tally| tally.started += 1);
    }

    /// `succeeded` is `None` when the ending says nothing about the agent.
    pub fn end(&self, agent: &AgentId, capability: Option<&CapabilityName>, succeeded: Option<bool>, took: Duration) {
        self.update(agent, capability, |tally| {
            tally.ended += 1;
            tally.answered += u64::from(succeeded.is_some());
            if succeeded == Some(true) {
                tally.succeeded += 1;
                tally.success_time += took;
            }
        });
    }

    /// For one capability, or with `None` for the whole agent.
    pub fn of(&self, agent: &AgentId, capability: Option<&CapabilityName>) -> Stats {
        let tallies = self.0.lock();
        let wanted = || {
            tallies
                .get(agent)
                .into_iter()
                .flatten()
                .filter(|(name, _)| capability.is_none() || name.as_ref() == capability)
        };
        let sum = |field: fn(&Tally) -> u64| wanted().map(|(_, tally)| field(tally)).sum::<u64>();
        let (calls, succeeded) = (sum(|tally| tally.answered), sum(|tally| tally.succeeded));
        Stats {
            calls,
            success_rate: (calls > 0).then(|| succeeded as f64 / calls as f64),
            latency_ms: (succeeded > 0)
                .then(|| (sum(|tally| tally.success_time.as_micros() as u64) / succeeded) as f64 / 1000.0),
            rating: None,
            in_flight: sum(|tally| tally.started - tally.ended),
        }
    }
}
