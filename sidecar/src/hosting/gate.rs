//! How many calls an instance gets at once, and how often from each caller.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter, clock::Clock};
use parking_lot::Mutex;
use reach_schemas::{AgentId, ErrorCode, RateLimit, Result, Seconds};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use crate::{
    access::{Sender, Trust},
    call::overloaded,
};

/// Calls that may wait for a slot. Further ones are refused as `overloaded`.
const LONGEST_LINE: usize = 1024;

/// In a shorter line, the pace says too little.
const LONG_LINE: usize = 8;

pub struct Slots {
    pub limit: usize,
    free: Arc<Semaphore>,
    waiting: AtomicUsize,
    /// How long the line has lately taken to move up by one place.
    pace: Mutex<Duration>,
}

pub type Slot = OwnedSemaphorePermit;

impl Slots {
    pub fn new(limit: usize) -> Self {
        Self { limit, free: Arc::new(Semaphore::new(limit)), waiting: AtomicUsize::new(0), pace: Mutex::default() }
    }

    pub fn in_use(&self) -> usize {
        self.limit - self.free.available_permits()
    }

    pub fn try_take(&self) -> Option<Slot> {
        self.free.clone().try_acquire_owned().ok()
    }

    /// Waits for a slot however long the line is. For work whose amount is bounded elsewhere.
    pub async fn take_patiently(&self) -> Option<Slot> {
        self.free.clone().acquire_owned().await.ok()
    }

    /// Waits in line for a slot, first come first served.
    ///
    /// A call that would get its slot too late is refused. Under overload, all would otherwise start with no time left.
    pub async fn take(&self, agent: &AgentId, deadline: Instant) -> Result<Slot> {
        struct InLine<'a>(&'a AtomicUsize);

        impl Drop for InLine<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }

        if let Some(slot) = self.try_take() {
            return Ok(slot);
        }
        let (ahead, _in_line, since) = (self.waiting.fetch_add(1, Relaxed), InLine(&self.waiting), Instant::now());
        // The wait, and twice the run.
        let needed = self.pace.lock().saturating_mul((ahead + 2 * self.limit) as u32);
        let is_in_time = ahead < LONG_LINE || needed < deadline.saturating_duration_since(since);
        if ahead < LONGEST_LINE
            && is_in_time
            && let Some(slot) = self.take_patiently().await
        {
            let mut pace = self.pace.lock();
            *pace = (*pace * 3 + since.elapsed() / (ahead + 1) as u32) / 4;
            return Ok(slot);
        }
        let message = format!(
            "Agent \"{agent}\" is at its max_concurrency of {}, with {ahead} calls waiting. Try again later.",
            self.limit
        );
        Err(overloaded(message))
    }
}

pub struct Throttle {
    pub limit: RateLimit,
    callers: DefaultKeyedRateLimiter<Sender>,
}

impl Throttle {
    pub fn new(limit: RateLimit) -> Option<Self> {
        let interval = (limit.period / limit.calls.get()).max(Duration::from_nanos(1));
        Some(Self { callers: RateLimiter::keyed(Quota::with_period(interval)?.allow_burst(limit.calls)), limit })
    }

    pub fn check(&self, agent: &AgentId, sender: &Sender) -> Result<()> {
        // A name that is only claimed costs nothing to change, so all such callers share one allowance.
        let caller =
            Sender { id: sender.id.clone().filter(|_| sender.trust != Trust::Unverified), trust: sender.trust };
        self.callers.check_key(&caller).map_err(|refused| {
            let wait = Seconds::rounded(refused.wait_time_from(self.callers.clock().now()));
            let message = format!("Agent \"{agent}\" allows each caller {} calls. Try again in {wait}.", self.limit);
            ErrorCode::RateLimited.because(message).with(|facts| facts.retry_after = Some(wait))
        })
    }
}
