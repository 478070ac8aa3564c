//! HTTP in: authenticate, parse, call inward, and render the result.

mod a2a;
mod agents;
mod calls;
mod dashboard;
mod events;
mod guard;
mod history;
mod jobs;
mod mcp;
mod order;
mod probes;
mod request;
mod response;
mod routes;
mod server;
mod tasks;
mod tls;
mod traces;

use std::sync::Arc;

pub use routes::Surface;
pub use tls::Tls;
use tokio_util::sync::CancellationToken;

use crate::{
    access::Tokens,
    bus::Bus,
    delivery::Delivery,
    dispatch::Dispatcher,
    hosting::Hosting,
    jobs::Jobs,
    registry::Registry,
    routing::Router,
    tasks::Tasks,
    telemetry::{CallLog, Metrics},
};

pub struct Api {
    pub bus: Bus,
    pub tokens: Arc<Tokens>,
    pub registry: Arc<Registry>,
    pub hosting: Arc<Hosting>,
    pub delivery: Arc<Delivery>,
    pub tasks: Arc<Tasks>,
    pub jobs: Arc<Jobs>,
    pub dispatcher: Arc<Dispatcher>,
    pub router: Arc<Router>,
    pub metrics: Arc<Metrics>,
    pub log: Arc<CallLog>,
    pub passes: dashboard::Passes,
    pub require_token: bool,
    pub max_body: usize,
    /// Cancelled when no more requests are taken.
    pub closing: CancellationToken,
}
