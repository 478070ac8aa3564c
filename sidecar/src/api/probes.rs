//! What monitoring asks.

use std::time::Duration;

use reach_schemas::{ErrorCode, Health, ReadyQuery, Result, Status};
use tokio::time::timeout;

use super::{
    Api,
    response::{self, Response},
};
use crate::{access::Principal, telemetry::Snapshot};

impl Api {
    pub(super) fn health() -> Response {
        response::json(&Health { status: "ok".into() })
    }

    pub(super) fn readiness(&self, ReadyQuery { agents }: ReadyQuery) -> Result<Response> {
        let (code, missing) = if self.hosting.is_stopping() {
            (ErrorCode::AgentUnreachable, "the sidecar is shutting down")
        } else if !self.bus.is_connected() {
            (ErrorCode::BrokerUnavailable, "the connection to the NATS broker is down")
        } else if !self.registry.is_current() || !self.tokens.is_current() {
            (ErrorCode::BrokerUnavailable, "the registry is not yet loaded from JetStream")
        } else if agents && !self.hosting.are_all_live() {
            (ErrorCode::AgentUnreachable, "an agent of this sidecar does not answer")
        } else {
            return Ok(response::json(&Health { status: "ready".into() }));
        };
        Err(code.because(format!("Not ready: {missing}.")))
    }

    pub(super) async fn metrics(&self) -> Response {
        // A broker that hangs must not take the other metrics with it.
        let patience = Duration::from_millis(500);
        let (storage_fill, jobs) =
            tokio::join!(timeout(patience, self.tasks.fill()), timeout(patience, self.jobs.snapshot()));
        let storage_fill = storage_fill.unwrap_or(f64::NAN);
        jobs.into_iter().flatten().for_each(|jobs| self.metrics.jobs.show(jobs));
        let (queue_depths, oldest_task) = self.dispatcher.queues();
        let now = Snapshot {
            agents_by_state: self.registry.count_by_state(),
            queue_depths,
            oldest_task,
            storage_fill,
            broker_connected: self.bus.is_connected(),
            broker_reconnects: self.bus.link().reconnects,
        };
        response::bytes("text/plain; version=0.0.4; charset=utf-8", self.metrics.render(now))
    }

    pub(super) fn status(&self, caller: &Principal) -> Response {
        response::json(&Status {
            version: env!("CARGO_PKG_VERSION").into(),
            mesh: self.bus.mesh().clone(),
            caller: caller.sender(None).name().into(),
            broker_connected: self.bus.is_connected(),
            broker_version: self.bus.server_version(),
        })
    }
}
