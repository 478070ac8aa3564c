//! The metrics of jobs. Workers report through the mesh, so every sidecar can show them all.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use prometheus::{CounterVec, Gauge, IntCounterVec, IntGauge, IntGaugeVec, Registry, opts};
use reach_schemas::GpuState;

use super::metrics::declare;

pub struct JobMetrics {
    waiting: IntGaugeVec,
    oldest: IntGaugeVec,
    running: IntGauge,
    unstarted: IntCounterVec,
    /// Those that this process has ended, by outcome.
    own_unstarted: Mutex<BTreeMap<String, u64>>,
    workers: IntGauge,
    gpus: IntGaugeVec,
    started: IntCounterVec,
    waited: CounterVec,
    attempts: IntCounterVec,
    fill: Gauge,
}

pub struct JobsSnapshot {
    /// How many jobs wait and for how long the oldest has. Queues that no worker serves share the empty name.
    pub queues: BTreeMap<String, (usize, Duration)>,
    pub running: usize,
    pub workers: Vec<WorkerSnapshot>,
    pub fill: f64,
}

pub struct WorkerSnapshot {
    pub name: String,
    pub gpu_states: Vec<GpuState>,
    pub started: u64,
    pub waited: Duration,
    pub ended: BTreeMap<String, u64>,
    pub unstarted: BTreeMap<String, u64>,
}

impl JobMetrics {
    pub(super) fn new(registry: &Registry) -> prometheus::Result<Self> {
        let counter = |name, help, labels| declare(registry, IntCounterVec::new(opts!(name, help), labels));
        let gauges = |name, help, labels| declare(registry, IntGaugeVec::new(opts!(name, help), labels));
        let gauge = |name, help| declare(registry, IntGauge::new(name, help));
        let waited = opts!("reach_job_wait_seconds_total", "How long the jobs that a worker started had waited.");
        Ok(Self {
            waiting: gauges("reach_job_queue_depth", "Waiting jobs in the whole mesh.", &["queue"])?,
            oldest: gauges("reach_job_queue_oldest_age_seconds", "How long the oldest job has waited.", &["queue"])?,
            running: gauge("reach_jobs_running", "Running jobs in the whole mesh.")?,
            unstarted: counter(
                "reach_jobs_unstarted_total",
                "Jobs that a worker, or this sidecar, ended before any run.",
                &["worker", "outcome"],
            )?,
            own_unstarted: Mutex::default(),
            workers: gauge("reach_workers", "Live workers in the mesh.")?,
            gpus: gauges("reach_gpus", "The GPUs of each worker, by state.", &["worker", "state"])?,
            started: counter("reach_jobs_started_total", "Jobs that a worker has started.", &["worker"])?,
            waited: declare(registry, CounterVec::new(waited, &["worker"]))?,
            attempts: counter("reach_job_runs_total", "Runs that a worker has ended.", &["worker", "outcome"])?,
            fill: declare(registry, Gauge::new("reach_job_storage_fill_ratio", "Of bundles, logs and artifacts."))?,
        })
    }

    pub fn count_unstarted(&self, outcome: &str) {
        *self.own_unstarted.lock().entry(outcome.into()).or_default() += 1;
    }

    pub fn unstarted(&self) -> BTreeMap<String, u64> {
        self.own_unstarted.lock().clone()
    }

    pub fn show(&self, now: JobsSnapshot) {
        [&self.waiting, &self.oldest, &self.gpus].iter().for_each(|metric| metric.reset());
        [&self.started, &self.attempts, &self.unstarted].iter().for_each(|metric| metric.reset());
        self.waited.reset();
        for (queue, (waiting, oldest)) in &now.queues {
            self.waiting.with_label_values(&[queue]).set(*waiting as i64);
            self.oldest.with_label_values(&[queue]).set(oldest.as_secs() as i64);
        }
        self.running.set(now.running as i64);
        self.workers.set(now.workers.len() as i64);
        self.fill.set(now.fill);
        let show_outcomes = |metric: &IntCounterVec, worker: &str, counts: &BTreeMap<String, u64>| {
            counts.iter().for_each(|(outcome, count)| metric.with_label_values(&[worker, outcome]).inc_by(*count));
        };
        show_outcomes(&self.unstarted, "", &self.unstarted());
        for WorkerSnapshot { name, gpu_states, started, waited, ended, unstarted } in &now.workers {
            for state in [GpuState::Free, GpuState::InUse, GpuState::Occupied] {
                let count = gpu_states.iter().filter(|found| **found == state).count();
                self.gpus.with_label_values(&[name.as_str(), state.into()]).add(count as i64);
            }
            self.started.with_label_values(&[name]).inc_by(*started);
            self.waited.with_label_values(&[name]).inc_by(waited.as_secs_f64());
            show_outcomes(&self.attempts, name, ended);
            show_outcomes(&self.unstarted, name, unstarted);
        }
    }
}
