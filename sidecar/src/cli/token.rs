//! `reach token`

use std::{
    process::ExitCode,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use reach_schemas::{AgentId, EntryKind};
use serde_json::json;

use super::{options::Place, output};
use crate::{
    access::{Principal, Tokens},
    bus::Broker,
    telemetry::{CallLog, Entry},
};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").required(true))]
pub struct Token {
    /// The agent that the token is for. From now on, only its tokens can act as this id
    #[arg(group = "action")]
    id: Option<AgentId>,
    /// A token that may do everything
    #[arg(long, group = "action", env = "REACH_OPERATOR")]
    operator: bool,
    /// List the tokens. Only their hashes are stored, so none is shown
    #[arg(long, group = "action", env = "REACH_LIST")]
    list: bool,
    /// Revoke a token (itself, or its id from --list), or all tokens of an agent
    #[arg(long, group = "action", env = "REACH_REVOKE", value_name = "TOKEN_OR_ID", hide_env_values = true)]
    revoke: Option<String>,
    /// Print the list as JSON
    #[arg(long, env = "REACH_JSON", value_parser = FalseyValueParser::new())]
    json: bool,
    #[command(flatten)]
    broker: Broker,
}

impl Token {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let is_reserved = self.id.as_ref().is_some_and(|id| ["operator", "anonymous"].contains(&id.as_str()));
        ensure!(
            !is_reserved,
            "that name is what callers without an id are shown as. For an operator's token, use --operator"
        );
        let bus = place.broker_soon(&self.broker).await?.connect(place.mesh.clone()).await?;
        let tokens = Tokens::open(&bus, None).await.context("cannot open the mesh")?;
        let log = CallLog::new(&bus);
        let record = |kind, holder: &Principal| {
            log.record(&Entry::event(
                kind,
                Principal::Operator.sender(None).actor(),
                holder.sender(None).id,
                None,
                bus.now(),
            ));
        };
        if self.list {
            list(&tokens, self.json)?;
        } else if let Some(which) = self.revoke {
            let holders = tokens.revoke(which.trim()).await?;
            ensure!(!holders.is_empty(), "no token matches: `reach token --list` shows what there is");
            holders.iter().for_each(|holder| record(EntryKind::RevokeToken, holder));
            eprintln!("Revoked {} token{}.", holders.len(), if holders.len() == 1 { "" } else { "s" });
        } else {
            let holder = self.id.map_or(Principal::Operator, Principal::Agent);
            output::line(tokens.issue(holder.clone()).await?.expose())?;
            record(EntryKind::IssueToken, &holder);
        }
        log.flush().await;
        Ok(ExitCode::SUCCESS)
    }
}

fn list(tokens: &Tokens, as_json: bool) -> anyhow::Result<()> {
    let all = tokens.list();
    if as_json {
        let entries =
            all.iter().map(|(id, grant)| json!({"token_id": id, "holder": grant.holder, "created": grant.created}));
        return output::json(&json!({"tokens": Vec::from_iter(entries)}));
    }
    let rows = all.into_iter().map(|(id, grant)| {
        [
            id,
            grant.holder.sender(None).name().into(),
            output::age((UNIX_EPOCH + Duration::from_secs(grant.created)).into()),
        ]
    });
    output::table(["TOKEN ID", "HOLDER", "AGE"], rows, "No tokens. `reach token ID` makes one.")
}
