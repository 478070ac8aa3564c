//! What is known of one capability at one instance, and what that makes a call to it cost. It reads no clock.

use std::time::Duration;

use reach_schemas::ErrorCode;
use serde::{Deserialize, Serialize};

use crate::bus::ServerTime;

/// How many calls each mean remembers. Latency follows a change quickly; a failure rate needs more to be fair.
const LATENCY_MEMORY: f32 = 10.0;
const FAILURE_MEMORY: f32 = 50.0;

/// While no calls come, what is known counts half as much after each of these, so a few tries can overturn it.
const HALF_LIFE: Duration = Duration::from_secs(2);
const LEAST_MEMORY: f32 = 3.0;

/// A failure goes back to the caller, which costs far more than the moment it took.
const FAILURE_COST_MS: f32 = 30_000.0;

/// A timeout shorter than this says of a new agent only that it takes at least that long.
const FAIR_FIRST_WAIT_MS: f32 = 10_000.0;

/// Differences below this are noise.
const BASE_COST_MS: f32 = 1.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub calls: u64,
    pub failure_rate: f32,
    /// Failures do not count here, so failing fast never helps.
    pub latency_ms: Option<f32>,
    /// How many calls the means rest on.
    pub weight: f32,
    pub updated: ServerTime,
}

/// What the end of a call says about its agent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Succeeded,
    Failed,
    /// Its caller stopped waiting, perhaps too early.
    TimedOut,
    /// "No such thing" or "not for you": the caller's doing, unless the agent has never said anything else.
    TurnedAway,
    /// The caller's own doing.
    Nothing,
}

impl Verdict {
    pub fn of(failure: Option<ErrorCode>, agent_status: Option<u16>) -> Self {
        match (failure, agent_status) {
            (None, _) => Self::Succeeded,
            (Some(ErrorCode::AgentError), Some(401 | 403..=405)) => Self::TurnedAway,
            (Some(ErrorCode::AgentError), Some(400..=407 | 409..=428 | 430..=499)) => Self::Nothing,
            (Some(ErrorCode::AgentError | ErrorCode::ConnectionLost), _) => Self::Failed,
            (Some(ErrorCode::DeadlineExceeded), _) => Self::TimedOut,
            _ => Self::Nothing,
        }
    }
}

impl Figures {
    pub fn is_known(&self) -> bool {
        self.weight > 0.0
    }

    pub fn record(&mut self, verdict: Verdict, took: Duration, now: ServerTime) {
        let (took_ms, idle) = (took.as_secs_f32() * 1000.0, now.since(self.updated));
        self.calls += 1;
        // It also says which of two copies is the newer, so it never goes back.
        self.updated = now.max(self.updated);
        let had_fair_time = took_ms > self.latency_ms.map_or(FAIR_FIRST_WAIT_MS, |usual| 2.0 * usual);
        let (failed, latency) = match verdict {
            Verdict::Succeeded => (0.0, Some(took_ms)),
            Verdict::Failed => (1.0, None),
            Verdict::TimedOut if had_fair_time => (1.0, Some(took_ms)),
            Verdict::TimedOut => return self.latency_ms = self.latency_ms.or(Some(took_ms)),
            Verdict::TurnedAway if self.latency_ms.is_none() => (1.0, None),
            Verdict::TurnedAway | Verdict::Nothing => return,
        };
        let faded = self.weight * 0.5_f32.powf(idle.as_secs_f32() / HALF_LIFE.as_secs_f32());
        self.weight = (faded.max(self.weight.min(LEAST_MEMORY)) + 1.0).min(FAILURE_MEMORY);
        self.failure_rate += (failed - self.failure_rate) / self.weight;
        if let Some(latency) = latency {
            let mean = self.latency_ms.get_or_insert(latency);
            *mean += (latency - *mean) / self.weight.min(LATENCY_MEMORY);
        }
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        (self.updated, self.calls) > (other.updated, other.calls)
    }

    /// The expected time to a good answer. The failure rate is squared, so that a rare failure costs little.
    pub fn expected_ms(&self) -> Option<f32> {
        let one_try = BASE_COST_MS + self.latency_ms.unwrap_or(0.0) + FAILURE_COST_MS * self.failure_rate.powi(2);
        (self.is_known() || self.latency_ms.is_some()).then(|| one_try / (1.0 - self.failure_rate).max(0.01).powi(2))
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Ratings {
    pub count: u64,
    pub sum: u64,
}

impl Ratings {
    pub fn mean(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum as f64 / self.count as f64)
    }

    /// From a half for many fives to double for many ones. A few ratings count for less.
    pub fn cost_factor(self) -> f32 {
        let stars_above_middle = (self.sum as f32 - 3.0 * self.count as f32) / (self.count as f32 + 1.0);
        if self.count == 0 { 1.0 } else { 0.5_f32.powf(stars_above_middle / 2.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(calls: impl IntoIterator<Item = (Verdict, u64)>) -> Figures {
        let mut figures = Figures::default();
        calls
            .into_iter()
            .for_each(|(verdict, millis)| figures.record(verdict, Duration::from_millis(millis), ServerTime(1)));
        figures
    }

    #[test]
    fn failing_fast_never_beats_answering_slowly() {
        let half_failing = after([(Verdict::Failed, 0), (Verdict::Succeeded, 1)].repeat(20));
        assert!(half_failing.expected_ms() > after([(Verdict::Succeeded, 20_000)]).expected_ms());
    }

    #[test]
    fn a_callers_own_mistakes_change_nothing() {
        let bad_request = (Verdict::of(Some(ErrorCode::AgentError), Some(422)), 1);
        let figures = after([(Verdict::Succeeded, 100), bad_request, (Verdict::TimedOut, 5)]);
        assert_eq!(figures.expected_ms(), after([(Verdict::Succeeded, 100)]).expected_ms());
        assert_eq!(after([(Verdict::TimedOut, 30)]).failure_rate, 0.0);
        assert_eq!(after([(Verdict::Succeeded, 1), (Verdict::TurnedAway, 1)]).failure_rate, 0.0);
        assert_eq!(after([(Verdict::TurnedAway, 1)]).failure_rate, 1.0);
        assert_eq!(Verdict::of(Some(ErrorCode::AgentError), Some(429)), Verdict::Failed);
    }
}
