//! Flags that several commands share, and what they resolve to.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use clap::builder::FalseyValueParser;
use reach_client::Client;
use reach_schemas::MeshName;
use tokio::time::{Instant, sleep};
use url::{Host, Url};

use crate::{
    bus::Broker,
    data_dir::{Announcement, DataDir},
    host::files,
    secret::Secret,
};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:9501";

#[derive(clap::Args)]
#[command(next_help_heading = "Mesh")]
pub struct Place {
    /// Where NATS's data and local credentials are kept [default: ~/.local/share/agent-reach]
    #[arg(long, global = true, env = "REACH_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Meshes on one NATS never see each other
    #[arg(long, global = true, env = "REACH_MESH", value_name = "NAME", default_value = "default")]
    pub mesh: MeshName,
}

impl Place {
    pub fn data_dir(&self) -> anyhow::Result<DataDir> {
        DataDir::locate(self.data_dir.clone())
    }

    fn running(&self) -> Vec<Announcement> {
        self.data_dir().map(|folder| folder.running()).unwrap_or_default()
    }

    /// As [`Self::broker`], giving a `reach up` that was started a moment ago the time to come up.
    pub async fn broker_soon(&self, given: &Broker) -> anyhow::Result<Broker> {
        let deadline = Instant::now() + Duration::from_secs(2);
        while self.broker(given).is_err() && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
        self.broker(given)
    }

    /// The broker on the command line, else that of a sidecar which runs on this machine.
    pub fn broker(&self, given: &Broker) -> anyhow::Result<Broker> {
        if given.is_given() {
            return Ok(given.clone());
        }
        let nearest = self.running().into_iter().min_by_key(|sidecar| sidecar.mesh != self.mesh);
        nearest.map(|sidecar| sidecar.broker).with_context(|| {
            let folder = self.data_dir().map(|folder| folder.path().display().to_string()).unwrap_or_default();
            format!(
                "no `reach up` is running with the data folder {folder}. Start one, or name a server with --nats URL or --join STRING"
            )
        })
    }
}

/// How the commands that are HTTP clients reach a sidecar.
#[derive(clap::Args)]
#[command(next_help_heading = "Sidecar")]
pub struct ClientOptions {
    /// The sidecar [default: one that uses the data folder, else http://127.0.0.1:9501]
    #[arg(long, global = true, env = "REACH_URL")]
    url: Option<Url>,
    /// Act as this token's holder [default: as operator, through the data folder]
    #[arg(long, global = true, env = "REACH_TOKEN", hide_env_values = true)]
    token: Option<Secret>,
    /// A file that holds the token
    #[arg(long, global = true, env = "REACH_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Print JSON, for programs
    #[arg(long, global = true, env = "REACH_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
}

impl ClientOptions {
    pub fn client(&self, place: &Place) -> anyhow::Result<Client> {
        let local = place.running().into_iter().find(|sidecar| match &self.url {
            Some(url) => points_at(url, sidecar),
            None => sidecar.mesh == place.mesh,
        });
        let url = match (&self.url, &local) {
            (Some(url), _) => url.clone(),
            (None, Some(sidecar)) => format!("http://{}", sidecar.address).parse()?,
            // Whatever listens at the usual address may belong to another mesh than the one asked for.
            (None, None) if place.data_dir.is_none() && place.mesh.as_str() == "default" => {
                format!("http://{DEFAULT_LISTEN}").parse()?
            }
            (None, None) => anyhow::bail!(
                "no sidecar of the mesh \"{}\" uses this data folder: start one with `reach up`, or give --url",
                place.mesh
            ),
        };
        let token = match (&self.token, &self.token_file) {
            (Some(token), _) => Some(token.clone()),
            (None, Some(file)) => Some(files::read_text(file)?.as_str().into()),
            (None, None) => local.map(|sidecar| sidecar.operator_token),
        };
        Ok(Client::new(url, token.as_ref().map(|token| token.expose().trim()))?)
    }
}

/// Up to `limit` entries from `cursor` on, and where the rest start. `fetch` gets how many are still wanted.
pub async fn gather_pages<T>(
    limit: usize,
    mut cursor: Option<String>,
    fetch: impl AsyncFn(usize, Option<String>) -> reach_client::Result<(Vec<T>, Option<String>)>,
) -> reach_client::Result<(Vec<T>, Option<String>)> {
    let mut entries = Vec::new();
    loop {
        let (page, next) = fetch(limit - entries.len(), cursor).await?;
        entries.extend(page);
        if entries.len() >= limit || next.is_none() {
            return Ok((entries, next));
        }
        cursor = next;
    }
}

/// The operator's token goes only to the sidecar that made it.
fn points_at(url: &Url, sidecar: &Announcement) -> bool {
    let address = sidecar.address.ip();
    url.port_or_known_default() == Some(sidecar.address.port())
        && match url.host() {
            Some(Host::Ipv4(given)) => address == given,
            Some(Host::Ipv6(given)) => address == given,
            name => name == Some(Host::Domain("localhost")) && address.is_loopback(),
        }
}
