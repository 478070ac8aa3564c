//! The metrics of calls and tasks. Their names are API.
//!
//! Labels hold only registered names and fixed words, never text that a caller chose.

use std::time::Duration;

use parking_lot::Mutex;
use prometheus::{
    Gauge, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Registry, TextEncoder, core::Collector,
    histogram_opts, opts,
};
use reach_schemas::{AgentId, ErrorCode};

use super::{
    job_metrics::JobMetrics,
    series::{AgentSeries, Counted, Families, MOST_SERIES, OTHERS},
};

/// From a loopback hop to a long model run.
const LATENCY_BUCKETS: [f64; 15] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0];

pub struct Metrics {
    registry: Registry,
    pub jobs: JobMetrics,
    by_agent: Mutex<AgentSeries>,
    pub deliveries_in_flight: IntGauge,
    settled: IntCounterVec,
    redeliveries: IntCounter,
    deduplicated: IntCounter,
    queue_depth: IntGaugeVec,
    queue_age: IntGauge,
    storage_fill: Gauge,
    agents: IntGaugeVec,
    broker_connected: IntGauge,
    broker_reconnects: IntCounter,
}

/// What is read when Prometheus asks, rather than counted as it happens.
pub struct Snapshot {
    pub agents_by_state: Vec<(&'static str, usize)>,
    pub queue_depths: Vec<(AgentId, u64)>,
    pub oldest_task: Duration,
    pub storage_fill: f64,
    pub broker_connected: bool,
    pub broker_reconnects: u64,
}

pub(super) fn declare<C: Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<C>,
) -> prometheus::Result<C> {
    made.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let counter = |name, help, labels| declare(&registry, IntCounterVec::new(opts!(name, help), labels));
        let gauge = |name, help| declare(&registry, IntGauge::new(name, help));
        let by_outcome = &["agent", "capability", "outcome"];
        let duration = histogram_opts!(
            "reach_call_duration_seconds",
            "Time from a call's arrival to the end of its answer.",
            LATENCY_BUCKETS.to_vec()
        );
        let agents = opts!("reach_registry_agents", "Agents in the mesh, by state.");
        let depth = opts!("reach_task_queue_depth", "Queued and running tasks in the whole mesh.");
        let total = |name, help| declare(&registry, IntCounter::new(name, help));
        Ok(Self {
            jobs: JobMetrics::new(&registry)?,
            by_agent: Mutex::new(AgentSeries::new(Families {
                counters: [
                    counter("reach_calls_total", "Calls made through this sidecar.", by_outcome)?,
                    counter("reach_deliveries_total", "Calls received for this sidecar's agents.", by_outcome)?,
                    counter(
                        "reach_retries_total",
                        "Attempts after a call's first.",
                        &["agent", "capability", "cause"],
                    )?,
                ],
                durations: declare(&registry, HistogramVec::new(duration, &["agent", "capability"]))?,
            })),
            settled: counter("reach_tasks_settled_total", "Tasks that this sidecar settled.", &["status"])?,
            redeliveries: total(
                "reach_task_redeliveries_total",
                "Tasks that came from their queue a second time or more.",
            )?,
            deduplicated: total("reach_deduplication_hits_total", "Calls that joined or replayed an earlier one.")?,
            queue_depth: declare(&registry, IntGaugeVec::new(depth, &["agent"]))?,
            queue_age: gauge("reach_task_queue_oldest_age_seconds", "Age of the oldest unsettled task in the mesh.")?,
            storage_fill: declare(
                &registry,
                Gauge::new("reach_storage_fill_ratio", "Of task storage. New work is refused from 0.8."),
            )?,
            deliveries_in_flight: gauge(
                "reach_deliveries_in_flight",
                "Calls that this sidecar's agents serve or have waiting.",
            )?,
            agents: declare(&registry, IntGaugeVec::new(agents, &["state"]))?,
            broker_connected: gauge("reach_broker_connected", "1 while connected to NATS.")?,
            broker_reconnects: total("reach_broker_reconnects_total", "Times the connection to NATS was restored.")?,
            registry,
        })
    }

    /// `agent` and `capability` are empty when the call matched nothing registered.
    pub fn count_call(&self, agent: &str, capability: &str, failure: Option<ErrorCode>, took: Duration) {
        self.by_agent.lock().count(Counted::Calls, [agent, capability], outcome(failure), Some(took));
    }

    pub fn count_retry(&self, agent: &str, capability: &str, cause: ErrorCode) {
        self.by_agent.lock().count(Counted::Retries, [agent, capability], cause.as_str(), None);
    }

    pub fn count_delivery(&self, agent: &str, capability: &str, failure: Option<ErrorCode>) {
        self.by_agent.lock().count(Counted::Deliveries, [agent, capability], outcome(failure), None);
    }

    pub fn count_settled(&self, status: &str) {
        self.settled.with_label_values(&[status]).inc();
    }

    pub fn count_redelivery(&self) {
        self.redeliveries.inc();
    }

    pub fn count_deduplicated(&self) {
        self.deduplicated.inc();
    }

    /// Prometheus's text format.
    pub fn render(&self, mut now: Snapshot) -> String {
        for (state, count) in now.agents_by_state {
            self.agents.with_label_values(&[state]).set(count as i64);
        }
        self.queue_depth.reset();
        now.queue_depths.sort_by_key(|(_, depth)| std::cmp::Reverse(*depth));
        for (place, (agent, depth)) in now.queue_depths.iter().enumerate() {
            self.queue_depth
                .with_label_values(&[if place < MOST_SERIES { agent.as_str() } else { OTHERS }])
                .add(*depth as i64);
        }
        self.by_agent.lock().make_room(tokio::time::Instant::now());
        self.queue_age.set(now.oldest_task.as_secs() as i64);
        self.storage_fill.set(now.storage_fill);
        self.broker_connected.set(now.broker_connected.into());
        self.broker_reconnects.inc_by(now.broker_reconnects.saturating_sub(self.broker_reconnects.get()));
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

fn outcome(failure: Option<ErrorCode>) -> &'static str {
    failure.map_or("ok", ErrorCode::as_str)
}
