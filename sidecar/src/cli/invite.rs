//! `reach invite`

use std::process::ExitCode;

use anyhow::Context;

use super::{options::Place, output};
use crate::bus::{Broker, Invitation, Login};

#[derive(clap::Args)]
pub struct Invite {
    /// Where the other machine finds this one (repeatable) [default: this machine's own addresses]
    #[arg(long = "address", env = "REACH_INVITE_ADDRESS", value_name = "HOST[:PORT]", value_delimiter = ',')]
    addresses: Vec<String>,
}

impl Invite {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let closed = "no server that is open to other machines runs here. Invite from the machine where `reach up --nats-listen 0.0.0.0:4222` runs";
        let folder = place.broker_soon(&Broker::default()).await.ok().and_then(|broker| broker.disk).context(closed)?;
        let (open_at, login) = Login::read(&folder).and_then(|login| Some((login.open_at?, login))).context(closed)?;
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
        let mesh = if place.mesh.as_str() == "default" { String::new() } else { format!(" --mesh {}", place.mesh) };
        eprintln!(
            "On a machine that can reach {}, run `reach up` or `reach worker` with{mesh} --join and this.",
            addresses.join(" or ")
        );
        eprintln!("Keep it secret: its holder is an operator of the mesh.");
        output::line(login.invitation(&folder, addresses, Some(place.mesh.clone()))?.expose())
            .map(|()| ExitCode::SUCCESS)
    }
}
