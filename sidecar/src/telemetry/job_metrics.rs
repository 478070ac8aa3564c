//! The metrics of jobs. Workers report through the mesh, so every sidecar can show them all.

use std::{collections::BTreeMap, time::Duration};

use prometheus::{CounterVec, Gauge, IntCounterVec, IntGauge, IntGaugeVec, Registry, opts};
use reach_schemas::GpuState;

use super::metrics::declare;

pub struct JobMetrics {
    waiting: IntGaugeVec,
    oldest: IntGaugeVec,
    running: IntGauge,
    unstarted: IntCounterVec,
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
                "Jobs that this process ended before any run.",
                &["outcome"],
            )?,
            workers: gauge("reach_workers", "Live workers in the mesh.")?,
            gpus: gauges("reach_gpus", "The GPUs of each worker, by state.", &["worker", "state"])?,
            started: counter("reach_jobs_started_total", "Jobs that a worker has started.", &["worker"])?,
            waited: declare(registry, CounterVec::new(waited, &["worker"]))?,
            attempts: counter("reach_job_runs_total", "Runs that a worker has ended.", &["worker", "outcome"])?,
            fill: declare(registry, Gauge::new("reach_job_storage_fill_ratio", "Of bundles, logs and artifacts."))?,
        })
    }

    pub fn count_unstarted(&self, outcome: &str) {
        self.unstarted.with_label_values(&[outcome]).inc();
    }

    pub fn show(&self, now: JobsSnapshot) {
        [&self.waiting, &self.oldest, &self.gpus].iter().for_each(|metric| metric.reset());
        [&self.started, &self.attempts].iter().for_each(|metric| metric.reset());
        self.waited.reset();
        for (queue, (waiting, oldest)) in &now.queues {
            self.waiting.with_label_values(&[queue]).set(*waiting as i64);
            self.oldest.with_label_values(&[queue]).set(oldest.as_secs() as i64);
        }
        self.running.set(now.running as i64);
        self.workers.set(now.workers.len() as i64);
        self.fill.set(now.fill);
        for WorkerSnapshot { name, gpu_states, started, waited, ended } in &now.workers {
            for state in [GpuState::Free, GpuState::InUse, GpuState::Occupied] {
                let count = gpu_states.iter().filter(|found| **found == state).count();
                self.gpus.with_label_values(&[name.as_str(), state.into()]).add(count as i64);
            }
            self.started.with_label_values(&[name]).inc_by(*started);
            self.waited.with_label_values(&[name]).inc_by(waited.as_secs_f64());
            ended.iter().for_each(|(outcome, count)| self.attempts.with_label_values(&[name, outcome]).inc_by(*count));
        }
    }
}
