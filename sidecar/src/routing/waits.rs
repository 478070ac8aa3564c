//! Who waits for whom, among agents that take one call at a time.
//!
//! Two of them that call each other from different trees would wait until their timeouts, and no chain shows it.
//! A sidecar sees this when it carries the calls of both, as that of a project does.

use std::sync::Arc;

use parking_lot::Mutex;
use reach_schemas::{AgentId, ErrorCode, Result};

type Edge = (AgentId, AgentId);

#[derive(Clone, Default)]
pub struct Waits(Arc<Mutex<Vec<Edge>>>);

/// Over when it is dropped.
pub struct Wait(Waits, Edge);

impl Waits {
    /// Refuses a wait that would close a circle.
    pub fn begin(&self, caller: &AgentId, called: &AgentId) -> Result<Wait> {
        let mut edges = self.0.lock();
        let (mut reached, mut next) = (vec![called], 0);
        while let Some(&waiter) = reached.get(next) {
            for (_, awaited) in edges.iter().filter(|(from, _)| from == waiter) {
                if !reached.contains(&awaited) {
                    reached.push(awaited);
                }
            }
            next += 1;
        }
        if reached.contains(&caller) {
            return Err(ErrorCode::LoopDetected.because(format!(
                "Agent \"{called}\" takes one call at a time, and its current one waits for \"{caller}\". \
                 Answer with what you have, or make this call async."
            )));
        }
        let edge = (caller.clone(), called.clone());
        edges.push(edge.clone());
        Ok(Wait(self.clone(), edge))
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let mut edges = self.0.0.lock();
        if let Some(index) = edges.iter().position(|edge| *edge == self.1) {
            edges.swap_remove(index);
        }
    }
}
