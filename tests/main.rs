//! Black-box tests: the real `reach` binary against a real nats-server.
//!
//! `TEST_NATS_SERVER` names the server program; otherwise the installed one is used.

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
mod failures;
mod job_commands;
mod job_fixes;
mod job_gpus;
mod job_recovery;
mod jobs;
mod keyed_calls;
mod managed_server;
mod monitoring;
mod overload;
mod ranking;
mod registry;
mod restarts;
mod soak;
mod spans;
mod storage;
mod support;
mod task_events;
mod task_recovery;
mod tasks;
mod trees;
