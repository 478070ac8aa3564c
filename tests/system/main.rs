//! Tests that need more of the machine: a Docker engine, sshd, Prometheus, root or the last release. `make test-all` runs them.

#![allow(clippy::unwrap_used)]

mod compose;
mod docker_jobs;
mod image;
mod memory_cap;
mod monitoring;
mod power_cut;
mod second_machine;
mod ssh_jobs;
#[allow(dead_code, unused_imports, reason = "each test program uses a part of the fixtures")]
#[path = "../support/mod.rs"]
mod support;
mod upgrade;
