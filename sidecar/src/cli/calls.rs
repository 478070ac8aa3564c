//! `reach calls`

use std::process::ExitCode;

use clap::builder::FalseyValueParser;
use reach_schemas::{AgentId, CallEntry, CallPage, CallsQuery, EntryKind, Seconds};

use super::{
    options::{ClientOptions, Place, gather_pages},
    output,
};

#[derive(clap::Args)]
pub struct Calls {
    /// Only calls that failed or were refused
    #[arg(long, env = "REACH_FAILED", value_parser = FalseyValueParser::new())]
    failed: bool,
    /// Only calls that went to this agent, or were tried there
    #[arg(long, env = "REACH_CALLS_AGENT", value_name = "ID")]
    agent: Option<AgentId>,
    /// Only calls from this verified caller
    #[arg(long, env = "REACH_CALLS_SENDER", value_name = "ID")]
    sender: Option<AgentId>,
    /// How far back to look, such as 8h [default: 7d]
    #[arg(long, env = "REACH_SINCE", value_name = "DURATION")]
    since: Option<Seconds>,
    /// Also list registrations and token changes
    #[arg(long, env = "REACH_EVENTS", value_parser = FalseyValueParser::new())]
    events: bool,
    /// The most calls to list
    #[arg(long, env = "REACH_LIMIT", value_name = "N", default_value_t = 50)]
    limit: usize,
    #[command(flatten)]
    client: ClientOptions,
}

impl Calls {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let Self { failed, agent, sender, since, events, limit, client: options } = self;
        let client = options.client(place)?;
        let fetch = async |limit, cursor| {
            let (agent, sender, limit) = (agent.clone(), sender.clone(), Some(limit));
            let page = client.calls(&CallsQuery { failed, events, agent, sender, since, limit, cursor }).await?;
            Ok((page.calls, page.next_cursor))
        };
        let (calls, next_cursor) = output::or_json_error(gather_pages(limit, None, fetch).await, options.json)?;
        if options.json {
            output::json(&CallPage { calls, next_cursor })?;
        } else {
            output::table(
                ["STARTED", "SENDER", "AGENT", "WHAT", "TOOK", "TRACE", "OUTCOME"],
                calls.iter().map(row),
                "No calls match.",
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(call: &CallEntry) -> [String; 7] {
    let what = match call.kind {
        EntryKind::Call => output::or_dash(call.capability.as_ref()),
        EntryKind::Job => format!("job {}", output::or_dash(call.job_id)),
        event => format!("({})", <&str>::from(event)),
    };
    let (started, agent) = (call.started_at.to_string(), output::or_dash(call.agent.as_ref()));
    [
        started,
        call.sender.clone(),
        agent,
        what,
        output::milliseconds(call.duration_ms),
        call.trace_id.to_string(),
        output::outcome(call),
    ]
}
