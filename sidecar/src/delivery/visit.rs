//! One call's stay at the agent's sidecar, and all the bookkeeping that goes with it.

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use reach_schemas::{AgentId, CapabilityName, ErrorCode};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Delivery, handover::Handover};

/// Dropping it counts the call, however it ended.
pub struct Visit {
    delivery: Arc<Delivery>,
    agent: AgentId,
    capability: Option<CapabilityName>,
    span: Option<u64>,
    failure: Option<ErrorCode>,
    _in_flight: TaskTrackerToken,
}

impl Visit {
    pub fn new(delivery: &Arc<Delivery>, agent: &AgentId, capability: Option<CapabilityName>) -> Self {
        delivery.metrics.deliveries_in_flight.inc();
        let (failure, _in_flight) = (Some(ErrorCode::Cancelled), delivery.busy());
        Self { delivery: delivery.clone(), agent: agent.clone(), capability, span: None, failure, _in_flight }
    }

    /// The request for the agent. From here on, its `traceparent` links the agent's own calls to this one.
    pub fn begin(&mut self, handover: &Handover<'_>) -> Request<Full<Bytes>> {
        let (span, sent_in) = (rand::random::<u64>().max(1), &handover.envelope.context);
        // A result finds its sender where it was when it made the call.
        let context = if handover.is_result { sent_in.clone() } else { sent_in.entering(&self.agent) };
        let request = handover.request(&context, span);
        self.delivery.serving.lock().insert(*self.span.insert(span), context);
        request
    }

    pub fn end(mut self, failure: Option<ErrorCode>) {
        self.failure = failure;
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if let Some(span) = self.span {
            self.delivery.serving.lock().remove(&span);
        }
        let capability = self.capability.as_ref().map_or("", CapabilityName::as_str);
        self.delivery.metrics.deliveries_in_flight.dec();
        self.delivery.metrics.count_delivery(self.agent.as_str(), capability, self.failure);
    }
}
