//! Staying awake between calls that follow each other within microseconds.
//!
//! Waking a sleeping core costs more than a whole hop, most of all in a virtual machine. So while calls are both
//! quick and back to back, the thread polls for a moment before it sleeps. Slower traffic never starts this.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Calls that take longer, or lie further apart, would gain too little.
const QUICK: Duration = Duration::from_micros(700);

pub struct BusyPoll {
    window: Duration,
    state: Mutex<State>,
}

struct State {
    last_end: Instant,
    awake_until: Option<Instant>,
}

impl BusyPoll {
    /// A `window` of zero turns it off.
    pub fn new(window: Duration) -> Arc<Self> {
        Arc::new(Self { window, state: Mutex::new(State { last_end: Instant::now(), awake_until: None }) })
    }

    pub fn note_call(self: &Arc<Self>, started: Instant, ended: Instant, is_recorded: bool) {
        let mut state = self.state.lock();
        let previous_end = std::mem::replace(&mut state.last_end, ended);
        // Plain calls that overlap keep the thread busy by themselves. Recorded ones all wait for the same writes.
        let is_next_in_a_run = (previous_end <= started || is_recorded) && ended - previous_end < QUICK;
        if is_next_in_a_run && !self.window.is_zero() && state.awake_until.replace(ended + self.window).is_none() {
            tokio::spawn(self.clone().stay_awake());
        }
    }

    async fn stay_awake(self: Arc<Self>) {
        while self.state.lock().awake_until.take_if(|until| *until <= Instant::now()).is_none() {
            // The first polls the sockets without sleeping; the second gives way to any process with work to do.
            tokio::task::yield_now().await;
            std::thread::yield_now();
        }
    }
}
