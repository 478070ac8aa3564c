//! `reach agents`

use std::process::ExitCode;

use clap::builder::FalseyValueParser;
use reach_schemas::{AgentId, AgentView, AgentsQuery};

use super::{
    options::{ClientOptions, Place},
    output,
};

#[derive(clap::Args)]
pub struct Agents {
    /// Show this agent's manifest and instances
    id: Option<AgentId>,
    /// Also list agents whose leases have expired
    #[arg(long, env = "REACH_ALL", value_parser = FalseyValueParser::new())]
    all: bool,
    #[command(flatten)]
    client: ClientOptions,
}

impl Agents {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let (client, as_json) = (self.client.client(place)?, self.client.json);
        if let Some(id) = &self.id {
            let agent = output::or_json_error(client.agent(id).await, as_json)?;
            if as_json {
                output::json(&agent)
            } else {
                output::line(output::plain(&serde_json::to_string_pretty(&agent)?))
            }?;
            return Ok(ExitCode::SUCCESS);
        }
        let listed = output::or_json_error(client.agents(&AgentsQuery { all: self.all }).await, as_json)?;
        if as_json {
            output::json(&listed)?;
        } else {
            let header = ["AGENT", "STATE", "INSTANCES", "CALLS", "SUCCESS", "LATENCY", "CAPABILITIES"];
            output::table(
                header,
                listed.agents.iter().map(row),
                "No agents yet. `reach run MANIFEST -- CMD` starts one.",
            )?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(agent: &AgentView) -> [String; 7] {
    let [calls, success, latency] = output::figures(&agent.stats);
    let capabilities: Vec<_> = agent.manifest.capabilities.iter().map(|capability| capability.name.as_str()).collect();
    let state: &str = agent.state.into();
    [
        agent.agent_id.to_string(),
        state.into(),
        agent.instances.len().to_string(),
        calls,
        success,
        latency,
        capabilities.join(", "),
    ]
}
