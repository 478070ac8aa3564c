//! `reach discover`

use std::process::ExitCode;

use reach_schemas::{DiscoverQuery, Provider};

use super::{
    options::{ClientOptions, Place},
    output,
};

#[derive(clap::Args)]
pub struct Discover {
    /// A capability's name, a part of it, or a near spelling [default: everything]
    capability: Option<String>,
    /// Words to look for in names, descriptions, tags and fields
    #[arg(short, long, env = "REACH_QUERY", value_name = "TEXT")]
    query: Option<String>,
    /// Fields that its input or output must have
    #[arg(long, env = "REACH_FIELDS", value_name = "NAME[,NAME]")]
    fields: Option<String>,
    /// Tags that it or its agent must have
    #[arg(long, env = "REACH_TAG", value_name = "TAG[,TAG]")]
    tag: Option<String>,
    /// The most providers to list [default: 50]
    #[arg(long, env = "REACH_LIMIT", value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    client: ClientOptions,
}

impl Discover {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let query = DiscoverQuery {
            capability: self.capability,
            q: self.query,
            fields: self.fields,
            tag: self.tag,
            limit: self.limit,
        };
        let found = output::or_json_error(self.client.client(place)?.discover(&query).await, self.client.json)?;
        if self.client.json {
            output::json(&found)?;
            return Ok(ExitCode::SUCCESS);
        }
        let header =
            ["AGENT", "CAPABILITY", "MATCH", "SCORE", "CALLS", "SUCCESS", "LATENCY", "BUSY", "RATING", "DESCRIPTION"];
        output::table(header, found.agents.into_iter().map(row), "No live agent matches.")?;
        if found.hidden > 0 {
            eprintln!("{} more matched that this caller may not call.", found.hidden);
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(provider: Provider) -> [String; 10] {
    let [calls, success, latency] = output::figures(&provider.stats);
    let matched: &str = provider.matched.into();
    let description = provider.description.unwrap_or_default();
    [
        provider.agent_id.to_string(),
        provider.capability.to_string(),
        matched.into(),
        format!("{:.3}", provider.score),
        calls,
        success,
        latency,
        provider.stats.in_flight.to_string(),
        output::or_dash(provider.stats.rating.map(|stars| format!("{stars:.1}"))),
        description,
    ]
}
