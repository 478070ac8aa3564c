//! `reach token`

use std::{
    process::ExitCode,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use reach_schemas::{AgentId, EntryKind, Seconds, Timestamp};
use serde_json::json;

use super::{options::Place, output};
use crate::{
    access::{Grant, Principal, Tokens},
    bus::{Broker, Bus, while_starting},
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
    /// A token that reads what an operator reads, and changes nothing
    #[arg(long, group = "action", env = "REACH_VIEWER")]
    viewer: bool,
    /// How long the new token works, such as 30d [default: until it is revoked]
    #[arg(long, env = "REACH_TOKEN_EXPIRES", value_name = "DURATION", conflicts_with_all = ["list", "revoke"])]
    expires: Option<Seconds>,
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
        self.id.iter().try_for_each(Tokens::check_name)?;
        ensure!(self.id.as_ref().is_none_or(|id| id.as_str() != "viewer"), "for a token that only reads, use --viewer");
        ensure!(self.expires.is_none_or(|lifetime| !lifetime.0.is_zero()), "--expires must be more than 0");
        let bus = place.broker_soon(&self.broker).await?.connect(place.mesh.clone()).await?;
        let tokens = Tokens::open(&bus, None).await.context("cannot open the mesh")?;
        let log = CallLog::new(&bus);
        let record = |kind, holder: &Principal| log.record(&event(kind, holder, &bus));
        if self.list {
            list(&tokens, self.json)?;
        } else if let Some(which) = self.revoke {
            let holders = tokens.revoke(which.trim()).await?;
            ensure!(!holders.is_empty(), "no token matches: `reach token --list` shows what there is");
            holders.iter().for_each(|holder| record(EntryKind::RevokeToken, holder));
            eprintln!("Revoked {} token{}.", holders.len(), if holders.len() == 1 { "" } else { "s" });
        } else {
            let holder = match self.id {
                Some(id) => Principal::Agent(id),
                None if self.viewer => Principal::Viewer,
                None => Principal::Operator,
            };
            let lifetime = self.expires.map(|lifetime| lifetime.0);
            output::line(tokens.issue(holder.clone(), lifetime).await?.expose())?;
            record(EntryKind::IssueToken, &holder);
        }
        log.flush().await;
        Ok(ExitCode::SUCCESS)
    }
}

fn event(kind: EntryKind, holder: &Principal, bus: &Bus) -> Entry {
    Entry::event(kind, Principal::Operator.sender(None).actor(), holder.sender(None).id, None, bus.now())
}

/// Revokes the tokens that a joined machine has made, or all such machines, and counts them.
/// A login is good for every mesh of its server, so all are searched.
pub async fn revoke_made_by(broker: &Broker, place: &Place, machine: Option<&str>) -> anyhow::Result<usize> {
    let (bus, mut count) = (broker.connect(place.mesh.clone()).await?, 0);
    for mesh in while_starting(|| bus.meshes()).await? {
        let bus = broker.connect(mesh).await?;
        let holders = Tokens::open(&bus, None).await?.revoke_made_by(machine).await?;
        let log = CallLog::new(&bus);
        holders.iter().for_each(|holder| log.record(&event(EntryKind::RevokeToken, holder, &bus)));
        log.flush().await;
        count += holders.len();
    }
    Ok(count)
}

fn list(tokens: &Tokens, as_json: bool) -> anyhow::Result<()> {
    let all = tokens.list();
    if as_json {
        let entries = all.iter().map(|(id, Grant { holder, created, expires, made_by })| {
            let expires = expires.map(|at| at.0 / 1000);
            json!({"token_id": id, "holder": holder, "created": created, "expires": expires, "made_by": made_by})
        });
        return output::json(&json!({"tokens": Vec::from_iter(entries)}));
    }
    let rows = all.into_iter().map(|(id, grant)| {
        [
            id,
            grant.holder.sender(None).name().into(),
            output::age((UNIX_EPOCH + Duration::from_secs(grant.created)).into()),
            grant.expires.map_or("never".into(), |at| Timestamp::from(at).to_string()),
            output::or_dash(grant.made_by.as_ref()),
        ]
    });
    output::table(["TOKEN ID", "HOLDER", "AGE", "EXPIRES", "MACHINE"], rows, "No tokens. `reach token ID` makes one.")
}
