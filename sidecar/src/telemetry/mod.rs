//! Metrics, logs and the call log.

mod call_log;
mod journal;
pub mod logs;
mod metrics;

pub use call_log::{Actor, CallLog, Entry, Search, Standing};
pub use journal::{Journal, Written};
pub use metrics::{Metrics, Snapshot};
