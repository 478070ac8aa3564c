//! Tests that need more of the machine: a Docker engine, or sshd. `make test-all` runs them.

#![allow(clippy::unwrap_used)]

mod docker_jobs;
mod image;
mod ssh_jobs;
#[allow(dead_code, unused_imports, reason = "each test program uses a part of the fixtures")]
#[path = "../support/mod.rs"]
mod support;
