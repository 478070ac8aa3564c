//! The command line. Each command has a file; what several share is in `options`, `serving` and `output`.

mod agents;
mod call;
mod calls;
mod compute;
mod discover;
mod doctor;
mod gpus;
mod invite;
mod job;
mod mcp;
mod options;
mod output;
mod ready;
mod roster;
mod run;
mod serving;
mod setup;
mod task;
mod token;
mod trace;
mod ui;
mod up;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::host;

/// Lets AI agents find and call each other: local HTTP in, NATS in between.
#[derive(Parser)]
#[command(
    name = "reach",
    version,
    after_help = "Every flag also has a REACH_* variable, shown in each command's help."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    place: options::Place,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Start a sidecar, and a private NATS server unless --nats names one
    Up(up::Up),
    /// Fetch a nats-server for `reach up`, unless this machine has one that is new enough, and print its path
    Setup(setup::Setup),
    /// Run an agent with a sidecar of its own: a server, or with --exec any command
    Run(run::Run),
    /// Print a new token, or list or revoke tokens
    Token(token::Token),
    /// Print a join string, with which a trusted machine enters this mesh; or list or revoke machines
    Invite(invite::Invite),
    /// List the agents on the mesh, or show one
    Agents(agents::Agents),
    /// Find the providers of a capability
    Discover(discover::Discover),
    /// Call an agent and print its reply
    Call(call::Call),
    /// List, show, wait for, cancel, retry or rate tasks
    Task(task::Task),
    /// Search the log of calls
    Calls(calls::Calls),
    /// Show a call tree with its timings and outcomes, or cancel it
    Trace(trace::Trace),
    /// Submit jobs to workers, follow them and fetch their results
    Job(job::Job),
    /// Run jobs on this machine, in containers or on SSH hosts
    Worker(Box<worker::Worker>),
    /// List the workers
    Workers(gpus::Workers),
    /// List the workers' GPUs, or hold some
    Gpus(gpus::Gpus),
    /// Offer the mesh to a coding assistant, as MCP tools on stdio
    Mcp(mcp::Mcp),
    /// Print a link that opens the dashboard, signed in
    Ui(ui::Ui),
    /// Succeed if the sidecar is ready, for health checks
    Ready(ready::Ready),
    /// Check this machine's set-up, and say what to mend
    Doctor(doctor::Doctor),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let running = async {
        // Before the flags are parsed: every job pays for this process's start.
        if std::env::args_os().nth(1).is_some_and(|word| word == host::SUPERVISE) {
            return Ok(host::supervise().await.map(|()| ExitCode::SUCCESS)?);
        }
        let Cli { command, place } = Cli::parse();
        match command {
            Command::Up(command) => command.run(&place).await,
            Command::Setup(command) => command.run(&place).await,
            Command::Run(command) => command.run(&place).await,
            Command::Token(command) => command.run(&place).await,
            Command::Agents(command) => command.run(&place).await,
            Command::Discover(command) => command.run(&place).await,
            Command::Call(command) => command.run(&place).await,
            Command::Task(command) => command.run(&place).await,
            Command::Calls(command) => command.run(&place).await,
            Command::Trace(command) => command.run(&place).await,
            Command::Job(command) => command.run(&place).await,
            Command::Worker(command) => command.run(&place).await,
            Command::Workers(command) => command.run(&place).await,
            Command::Gpus(command) => command.run(&place).await,
            Command::Invite(command) => command.run(&place).await,
            Command::Ready(command) => command.run(&place).await,
            Command::Ui(command) => command.run(&place).await,
            Command::Mcp(command) => command.run(&place).await,
            Command::Doctor(command) => command.run(&place).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "reach", &mut script);
                output::bytes(&script).map(|()| ExitCode::SUCCESS)
            }
        }
    };
    // One thread carries tens of thousands of calls a second, and hands none of them between cores. Taking
    // sockets a few at a time lets the next process start on one batch while this one reads the next.
    let runtime = tokio::runtime::Builder::new_current_thread().max_io_events_per_tick(24).enable_all().build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(running);
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| output::fail(&error))
}
