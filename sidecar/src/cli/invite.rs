//! `reach invite`

use std::process::ExitCode;

use anyhow::Context;
use clap::builder::FalseyValueParser;
use reach_schemas::Name;
use serde_json::json;

use super::{options::Place, output, token::revoke_made_by};
use crate::bus::{Broker, Invitation, Machines};

const CLOSED: &str = "no server that is open to other machines runs here. \
    Invite from the machine where `reach up --nats-listen 0.0.0.0:4222` runs";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action"))]
pub struct Invite {
    /// The machine's name, by which it can be revoked [default: machine-1, machine-2 and so on]
    #[arg(long, group = "action", env = "REACH_INVITE_NAME")]
    name: Option<Name>,
    /// List the invited machines
    #[arg(long, group = "action", env = "REACH_INVITE_LIST")]
    list: bool,
    /// Cut this machine off, and revoke the tokens that it has made
    #[arg(long, group = "action", env = "REACH_INVITE_REVOKE", value_name = "NAME")]
    revoke: Option<Name>,
    /// Where the other machine finds this one (repeatable) [default: this machine's own addresses]
    #[arg(long = "address", env = "REACH_INVITE_ADDRESS", value_name = "HOST[:PORT]", value_delimiter = ',')]
    addresses: Vec<String>,
    /// Print the list as JSON
    #[arg(long, env = "REACH_JSON", value_parser = FalseyValueParser::new())]
    json: bool,
}

impl Invite {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let broker = place.broker_soon(&Broker::default()).await;
        let broker = if place.may_use_credentials() { broker.ok().context(CLOSED)? } else { broker? };
        let mut machines = Machines::open(broker.disk.clone().context(CLOSED)?)?;
        if self.list {
            list(&machines, self.json)?;
        } else if let Some(name) = self.revoke.as_ref().map(Name::as_str) {
            machines.cut_off(name).await?;
            let count = revoke_made_by(&broker, place, Some(name)).await?;
            machines.remove(name)?;
            eprintln!("Revoked {name}, and {count} token{} that it made.", if count == 1 { "" } else { "s" });
        } else {
            self.invite(&mut machines, place).await?;
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn invite(&self, machines: &mut Machines, place: &Place) -> anyhow::Result<()> {
        let open_at = machines.open_at().context(CLOSED)?;
        let with_port = |given: &String| {
            let url = url::Url::parse(&format!("tls://{given}"))
                .ok()
                .filter(|url| url.path().is_empty() && url.username().is_empty());
            let address =
                url.and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(open_at.port()))));
            address.context("--address takes HOST or HOST:PORT")
        };
        let addresses = match &self.addresses[..] {
            [] => Invitation::addresses_of(open_at)?,
            given => given.iter().map(with_port).collect::<anyhow::Result<_>>()?,
        };
        let name = self.name.as_ref().map_or_else(|| machines.unused_name(), Name::to_string);
        let join_string = machines.invite(&name, addresses.clone(), place.mesh.clone()).await?;
        let mesh = if place.mesh.as_str() == "default" { String::new() } else { format!(" --mesh {}", place.mesh) };
        eprintln!(
            "On a machine that can reach {}, run `reach up` or `reach worker` with{mesh} --join and this.",
            addresses.join(" or ")
        );
        eprintln!(
            "Keep it secret: a joined machine is trusted like an operator. People get tokens: `reach token NAME`."
        );
        eprintln!("To end it: `reach invite --revoke {name}`.");
        output::line(join_string.expose())
    }
}

fn list(machines: &Machines, as_json: bool) -> anyhow::Result<()> {
    let state = |has_password| if has_password { "invited" } else { "revoking" };
    let all = machines.all().iter().map(|(name, machine)| (name, state(machine.password.is_some()), machine.invited));
    if as_json {
        let entries = all.map(|(name, state, invited)| json!({"name": name, "state": state, "invited_at": invited}));
        return output::json(&json!({"machines": Vec::from_iter(entries)}));
    }
    let rows = all.map(|(name, state, invited)| [name.clone(), state.into(), output::age(invited)]);
    output::table(["MACHINE", "STATE", "AGE"], rows, "No machines. `reach invite --name NAME` invites one.")
}
