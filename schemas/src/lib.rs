//! The Agent-Reach contract: what manifests, calls, answers and errors look like.
//!
//! The JSON Schema and OpenAPI files beside this crate are generated from these types.

mod call;
mod duration;
mod error;
pub mod generate;
mod history;
mod job;
mod manifest;
mod name;
mod registry;
mod size;
pub mod strict;
mod task;
mod timestamp;

pub use call::*;
pub use duration::Seconds;
pub use error::*;
pub use history::*;
pub use job::*;
pub use manifest::*;
pub use name::*;
pub use registry::*;
pub use size::Size;
pub use task::*;
pub use timestamp::Timestamp;

/// The OpenAPI description of a sidecar's HTTP API.
pub const OPENAPI: &str = include_str!("../openapi.json");
