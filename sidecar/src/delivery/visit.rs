//! One call's stay at the agent's sidecar, and all the bookkeeping that goes with it.

use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use reach_schemas::{Delivered, Error, ErrorCode, Manifest, Result};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Delivery, handover::Handover};
use crate::{
    bus::Notices,
    call::Context,
    ranking::{Seat, Verdict},
    telemetry::{
        Entry, Standing,
        spans::{self, SpanKind},
    },
    trees,
};

/// A call that an agent is serving.
pub struct Serving {
    /// In which the agent's own calls are made.
    pub context: Context,
    entry: Entry,
    stop: Option<oneshot::Sender<()>>,
}

/// Dropping it counts the call, however it ended.
pub struct Visit {
    delivery: Arc<Delivery>,
    seat: Seat,
    /// Metrics are open to all, so they must not name a capability that its agent hides.
    is_hidden: bool,
    /// Its span, and when the agent was handed it.
    begun: Option<(u64, Instant)>,
    span: Option<spans::Place>,
    failure: Option<ErrorCode>,
    pub agent_status: Option<u16>,
    _in_flight: TaskTrackerToken,
}

/// Resolves when the call's tree is cancelled.
pub struct Stop(oneshot::Receiver<()>);

impl Stop {
    pub async fn requested(&mut self) -> Error {
        if self.0.is_terminated() || (&mut self.0).await.is_err() {
            std::future::pending::<()>().await;
        }
        trees::cancelled().delivered(Delivered::Yes)
    }
}

impl Visit {
    pub fn new(delivery: &Arc<Delivery>, seat: Seat, manifest: &Manifest) -> Self {
        let is_hidden = seat.capability.as_ref().is_some_and(|name| !manifest.allow_scope.exposes(name));
        delivery.metrics.deliveries_in_flight.inc();
        let (failure, _in_flight) = (Some(ErrorCode::Cancelled), delivery.busy());
        Self {
            delivery: delivery.clone(),
            seat,
            is_hidden,
            begun: None,
            span: None,
            failure,
            agent_status: None,
            _in_flight,
        }
    }

    /// The request for the agent. From here on, its `traceparent` links the agent's own calls to this one.
    pub fn begin(&mut self, handover: &Handover<'_>, deadline: Instant) -> Result<(Request<Full<Bytes>>, Stop)> {
        let Delivery { trees, ranking, serving, tasks, .. } = &*self.delivery;
        let (envelope, now, server_now) = (handover.envelope, Instant::now(), tasks.bus().now());
        // A result is how its sender hears of the cancel.
        if !handover.is_result && trees.is_cancelled(&envelope.context) {
            return Err(trees::cancelled());
        }
        // A result finds its sender where it was when it made the call.
        let mut context =
            if handover.is_result { envelope.context.clone() } else { envelope.context.entering(&self.seat.agent) };
        let own_deadline = server_now + deadline.saturating_duration_since(now);
        (context.parent, context.deadline) =
            (Some(envelope.call), Some(context.deadline.map_or(own_deadline, |inherited| inherited.min(own_deadline))));
        // A cancelled attempt can still be here when the next one begins.
        let span = envelope.span_id(handover.attempt);
        (context.outer_span, self.span) = (Some(span), envelope.span_place(handover.attempt));
        let request = handover.request(&context, span);

        let mut entry = envelope.log_entry(Standing::Running, server_now);
        (entry.agent, entry.capability, entry.task) =
            (Some(self.seat.agent.clone()), self.seat.capability.clone(), handover.task);
        let (stop, stopped) = oneshot::channel();
        serving.lock().insert(span, Serving { context, entry, stop: (!handover.is_result).then_some(stop) });
        ranking.note_serving(&self.seat);
        self.begun = Some((span, now));
        Ok((request, Stop(stopped)))
    }

    pub fn end(mut self, failure: Option<ErrorCode>) {
        self.failure = failure;
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let Delivery { ranking, serving, metrics, .. } = &*self.delivery;
        if let Some((span, since)) = self.begun {
            let served = serving.lock().remove(&span);
            if let (Some(place), Some(Serving { entry, .. })) = (self.span, served) {
                let (standing, took_micros) = (Standing::Ended(self.failure), since.elapsed().as_micros() as u64);
                spans::record(
                    place,
                    Entry { standing, took_micros, agent_status: self.agent_status, ..entry }
                        .span("serve", SpanKind::Server),
                );
            }
            ranking.note_served(&self.seat, Verdict::of(self.failure, self.agent_status), since.elapsed());
        }
        metrics.deliveries_in_flight.dec();
        metrics.count_delivery(
            self.seat.agent.as_str(),
            self.seat.capability.as_ref().filter(|_| !self.is_hidden).map_or("", |name| name.as_str()),
            self.failure,
        );
    }
}

impl Delivery {
    /// Stops the calls of trees that are cancelled, and logs those of a trace that somebody is about to read.
    pub(super) async fn look_after_visits(self: Arc<Self>, mut flush_requests: Notices) {
        let mut cancellations = self.trees.cancellations();
        loop {
            tokio::select! {
                _ = cancellations.recv() => {
                    let mut serving = self.serving.lock();
                    let cancelled = serving.values_mut().filter(|call| self.trees.is_cancelled(&call.context));
                    cancelled.filter_map(|call| call.stop.take()).for_each(|stop| _ = stop.send(()));
                }
                trace = flush_requests.next() => {
                    let is_asked_for = |call: &&Serving| call.context.trace_id.as_str().as_bytes() == trace;
                    self.serving.lock().values().filter(is_asked_for).for_each(|call| self.log.record(&call.entry));
                    let log = self.log.clone();
                    tokio::spawn(async move { log.flush().await });
                }
            }
        }
    }
}
