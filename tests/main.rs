//! Black-box tests: the real `reach` binary against a real nats-server.
//!
//! `TEST_NATS_SERVER` names the server program; otherwise it is the one that `reach setup` finds or fetches.

#![allow(clippy::unwrap_used)]

mod access;
mod admission;
mod agent_folders;
mod bad_input;
mod bodies;
mod broker_login;
mod call_log;
mod calls;
mod chains;
mod command_agents;
mod commands;
mod confinement;
mod encodings;
mod failures;
mod job_artifacts;
mod job_commands;
mod job_environments;
mod job_fixes;
mod job_gpus;
mod job_machines;
mod job_recovery;
mod jobs;
mod keyed_calls;
mod late_writes;
mod lost_frames;
mod managed_server;
mod monitoring;
mod operators;
mod overload;
mod provisioning;
mod ranking;
mod registry;
mod restarts;
mod separation;
mod server_download;
mod shared_ids;
mod soak;
mod spans;
mod storage;
mod support;
mod task_events;
mod task_limits;
mod task_recovery;
mod tasks;
mod trees;
