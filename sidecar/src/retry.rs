//! Exponential backoff with jitter. The only user of the `backoff` crate, and only of its schedule.

use std::time::Duration;

use backoff::{ExponentialBackoff, ExponentialBackoffBuilder, backoff::Backoff as _};

/// Delays that double from about 20 ms up to a ceiling, each varied by half either way.
pub struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn up_to(ceiling: Duration) -> Self {
        Self(
            ExponentialBackoffBuilder::new()
                .with_initial_interval(Duration::from_millis(20))
                .with_multiplier(2.0)
                .with_randomization_factor(0.5)
                .with_max_interval(ceiling)
                .with_max_elapsed_time(None)
                .build(),
        )
    }

    pub fn next_delay(&mut self) -> Duration {
        self.0.next_backoff().unwrap_or(self.0.max_interval)
    }
}

/// The delay after so many failures, for callers that keep only the count.
pub fn delay(failures: u32, ceiling: Duration) -> Duration {
    let mut backoff = Backoff::up_to(ceiling);
    (0..failures.min(32)).map(|_| backoff.next_delay()).last().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_with_jitter_up_to_the_ceiling() {
        let ceiling = Duration::from_secs(1);
        assert_eq!(delay(0, ceiling), Duration::ZERO);
        for (failures, middle) in [(1, 20), (2, 40), (4, 160), (1000, 1000)] {
            let samples: Vec<_> = (0..50).map(|_| delay(failures, ceiling)).collect();
            assert!(samples.iter().all(|sample| (middle / 2..=middle * 3 / 2).contains(&sample.as_millis())));
            assert!(samples.iter().any(|sample| *sample != samples[0]));
        }
    }
}
