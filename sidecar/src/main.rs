//! `reach`: a sidecar that lets agents find and call each other over NATS.
//!
//! docs/architecture.md has the layers. A module imports only from those below it.

mod access;
mod api;
mod bus;
mod busy_poll;
mod call;
mod cli;
mod data_dir;
mod delivery;
mod digest;
mod dispatch;
mod document;
mod folders;
mod host;
mod hosting;
mod jobs;
mod ledger;
mod nats_program;
mod node;
mod otlp;
#[cfg(test)]
mod properties;
mod ranking;
mod recent;
mod registry;
mod retry;
mod routing;
mod secret;
mod sidecar;
mod stored;
mod tasks;
mod telemetry;
mod trees;
mod work;
mod worker;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::main()
}
