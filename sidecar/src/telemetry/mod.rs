//! Metrics, spans, logs and the call log.

mod call_log;
mod job_metrics;
mod journal;
pub mod logs;
mod metrics;
mod series;
pub mod spans;

pub use call_log::{Actor, CallLog, Entry, Search, Standing};
pub use job_metrics::{JobsSnapshot, WorkerSnapshot};
pub use journal::{Journal, Written};
pub use metrics::{Metrics, Snapshot};
