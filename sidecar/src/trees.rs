//! The state that the calls of one tree share: how many there have been, and whether they were cancelled.

use std::sync::Arc;

use foldhash::HashMap;
use reach_schemas::{Error, ErrorCode, Result, TraceId};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, broadcast};

use crate::{
    access::Tokens,
    bus::{Bus, BusError, Change, Entry, Mirror, Replica, Store, StoreName},
    call::Context,
    digest::digest,
    stored,
    telemetry::Actor,
};

const COUNTERS: usize = 64;

pub struct Trees {
    tokens: Arc<Tokens>,
    cancelled: Arc<Mirror<Cancelled>>,
    counts: Store,
    /// Calls of one tree take turns here, so that only other sidecars can get in their way.
    last_written: [Mutex<Counter>; COUNTERS],
}

#[derive(Default)]
struct Cancelled(HashMap<TraceId, Vec<Whose>>);

#[derive(Serialize, Deserialize)]
struct Cancellation {
    trace_id: TraceId,
    #[serde(flatten)]
    whose: Whose,
}

/// Which of the traces with one id is cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Whose {
    Owner(u32),
    /// As version 0.1.0 stored it: all that began without a token, and if true all others.
    VerifiedToo(bool),
}

#[derive(Default, Serialize, Deserialize)]
struct Count {
    nested_calls: u32,
}

#[derive(Clone, Copy, Default)]
struct Counter {
    tree: u64,
    nested_calls: u32,
    revision: u64,
}

impl Replica for Cancelled {
    fn apply(&mut self, entry: &Entry) {
        if let Some(Cancellation { trace_id, whose }) = stored::decode(&entry.value) {
            self.0.entry(trace_id).or_default().push(whose);
        }
    }
}

pub fn cancelled() -> Error {
    ErrorCode::Cancelled.because("This call's tree was cancelled. Stop working on it; a new call needs a new trace.")
}

impl Trees {
    pub async fn open(bus: &Bus, tokens: Arc<Tokens>) -> Result<Self, BusError> {
        Ok(Self {
            tokens,
            cancelled: Mirror::start(Store::new(bus, StoreName::Cancelled)).await?,
            counts: Store::new(bus, StoreName::Budgets),
            last_written: std::array::from_fn(|_| Mutex::default()),
        })
    }

    /// For [`Context::owner`]. It is made with the mesh's secret, so that nobody can write another's into a context.
    pub fn owner(&self, trace: &TraceId, first_sender: &Actor) -> u32 {
        let salt = self.tokens.known_salt().unwrap_or_default().to_be_bytes();
        digest(&[&salt, first_sender.proven_name().as_bytes(), trace.as_str().as_bytes()]) as u32
    }

    pub fn is_cancelled(&self, context: &Context) -> bool {
        self.stops(&context.trace_id, context.owner(), context.is_verified)
    }

    pub fn is_trace_cancelled(&self, trace: &TraceId, first_sender: &Actor) -> bool {
        self.stops(trace, self.owner(trace, first_sender), first_sender.is_verified)
    }

    fn stops(&self, trace: &TraceId, owner: u32, is_verified: bool) -> bool {
        let applies = |whose: &Whose| match *whose {
            Whose::Owner(cancelled) => cancelled == owner,
            Whose::VerifiedToo(verified_too) => verified_too || !is_verified,
        };
        self.cancelled.read().0.get(trace).is_some_and(|all| all.iter().any(applies))
    }

    pub fn cancellations(&self) -> broadcast::Receiver<Change> {
        self.cancelled.changes()
    }

    pub async fn cancel(&self, trace: &TraceId, first_sender: &Actor) -> Result<(), BusError> {
        let owner = self.owner(trace, first_sender);
        let key = format!("{:032x}.{owner:08x}", digest(&[trace.as_str().as_bytes()]));
        let value = stored::encode(&Cancellation { trace_id: trace.clone(), whose: Whose::Owner(owner) });
        self.cancelled.reach(self.cancelled.store().put(&key, value).await?).await
    }

    /// Takes one call from the budget of a nested call's tree. A first call is never counted here.
    pub async fn spend(&self, context: &Context) -> Result<()> {
        let (mut known, key) =
            (self.last_written[context.tree as usize % COUNTERS].lock().await, format!("{:016x}", context.tree));
        if known.tree != context.tree {
            *known = Counter { tree: context.tree, ..Default::default() };
        }
        loop {
            // With the first call, and this one.
            if known.nested_calls + 2 > context.max_calls {
                let message = format!(
                    "This call tree has used its {} calls. Answer with what you have instead of calling on.",
                    context.max_calls
                );
                return Err(ErrorCode::CallBudgetSpent.because(message));
            }
            let nested_calls = known.nested_calls + 1;
            match self.counts.replace(&key, known.revision, stored::encode(&Count { nested_calls })).await {
                Err(BusError::Conflict) => {
                    let found = self.counts.get(&key).await?;
                    let count: Count =
                        found.as_ref().and_then(|found| stored::decode(&found.value)).unwrap_or_default();
                    (known.nested_calls, known.revision) =
                        (count.nested_calls, found.map_or(0, |found| found.revision));
                }
                written => {
                    (known.nested_calls, known.revision) = (nested_calls, written?);
                    return Ok(());
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_entries_open() {
        assert_eq!(stored::decode::<Count>(br#"{"v":1,"nested_calls":7}"#).unwrap().nested_calls, 7);
        let stored: Cancellation = stored::decode(br#"{"v":1,"trace_id":"t","verified_too":true}"#).unwrap();
        assert_eq!((stored.trace_id.as_str(), stored.whose), ("t", Whose::VerifiedToo(true)));
    }
}
