//! Structured logs on stderr. They never hold payloads, tokens or credentials.

use std::io::{IsTerminal, stderr};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct LogOptions {
    /// error, warn, info or debug
    #[arg(long, env = "REACH_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
    /// Default: text on a terminal, json elsewhere
    #[arg(long, env = "REACH_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<Format>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogOptions {
    pub fn install(&self) {
        // Libraries stay silent: at their lower levels they print credentials and payloads.
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), self.log_level);
        let lines = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
        let lines = match self.log_format.unwrap_or(if stderr().is_terminal() { Format::Text } else { Format::Json }) {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(ours).with(lines).init();
    }
}
