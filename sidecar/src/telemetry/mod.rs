//! Metrics and logs.

mod journal;
pub mod logs;
mod metrics;

pub use journal::{Journal, Written};
pub use metrics::{Metrics, Snapshot};
