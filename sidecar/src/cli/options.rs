//! Flags that several commands share, and what they resolve to.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use clap::builder::FalseyValueParser;
use reach_client::Client;
use reach_schemas::MeshName;
use tokio::time::{Instant, sleep};
use url::{Host, Url};

use crate::{
    bus::Broker,
    data_dir::{Announcement, DataDir},
    host::{files, lineage},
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
    /// Use the data folder's credentials also below an agent or a job
    #[arg(long, global = true, env = "REACH_AS_OPERATOR", value_parser = FalseyValueParser::new())]
    pub as_operator: bool,
}

impl Place {
    pub fn data_dir(&self) -> anyhow::Result<DataDir> {
        DataDir::locate(self.data_dir.clone())
    }

    fn running(&self) -> Vec<Announcement> {
        self.data_dir().map(|folder| folder.running()).unwrap_or_default()
    }

    /// An agent or a job whose variables were dropped must not become an operator by that.
    pub fn may_use_credentials(&self) -> bool {
        self.as_operator || !lineage::is_below_a_run()
    }

    /// As [`Self::broker`], giving a `reach up` that was started a moment ago the time to come up.
    pub async fn broker_soon(&self, given: &Broker) -> anyhow::Result<Broker> {
        let deadline = Instant::now() + Duration::from_secs(2);
        while self.broker(given).is_err() && self.may_use_credentials() && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
        self.broker(given)
    }

    /// The broker on the command line, else that of a sidecar which runs on this machine.
    pub fn broker(&self, given: &Broker) -> anyhow::Result<Broker> {
        if given.is_given() {
            return Ok(given.clone());
        }
        ensure!(
            self.may_use_credentials(),
            "this process runs below an agent or a job, so it does not get the data folder's credentials. \
             If it is meant to be an operator, add --as-operator"
        );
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
    /// For an https URL: trust this CA's certificate, or this self-signed one, in place of the system's
    #[arg(long, global = true, env = "REACH_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Print JSON, for programs
    #[arg(long, global = true, env = "REACH_JSON", value_parser = FalseyValueParser::new())]
    pub json: bool,
}

impl ClientOptions {
    /// Without a token of its own, it acts as operator at a sidecar of this data folder.
    pub fn client(&self, place: &Place) -> anyhow::Result<Client> {
        let local = self.local_sidecar(place).filter(|_| place.may_use_credentials());
        self.client_with(place, self.given_token()?.or(local.map(|sidecar| sidecar.operator_token)))
    }

    /// The sidecar that is meant, if it uses this data folder.
    pub fn local_sidecar(&self, place: &Place) -> Option<Announcement> {
        place.running().into_iter().find(|sidecar| match &self.url {
            Some(url) => sidecar.tls_address.iter().chain([&sidecar.address]).any(|address| points_at(url, address)),
            None => sidecar.mesh == place.mesh,
        })
    }

    pub fn given_token(&self) -> anyhow::Result<Option<Secret>> {
        Ok(match (&self.token, &self.token_file) {
            (Some(token), _) => Some(token.clone()),
            (None, Some(file)) => Some(files::read_text(file)?.as_str().into()),
            (None, None) => None,
        })
    }

    pub fn client_with(&self, place: &Place, token: Option<Secret>) -> anyhow::Result<Client> {
        let url = match (&self.url, self.local_sidecar(place)) {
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
        let token = token.as_ref().map(|token| token.expose().trim());
        Ok(match &self.ca_file {
            Some(file) => Client::with_ca_file(url, token, file)?,
            None => Client::new(url, token)?,
        })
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
fn points_at(url: &Url, sidecar: &SocketAddr) -> bool {
    let address = sidecar.ip();
    url.port_or_known_default() == Some(sidecar.port())
        && match url.host() {
            Some(Host::Ipv4(given)) => address == given,
            Some(Host::Ipv6(given)) => address == given,
            name => name == Some(Host::Domain("localhost")) && address.is_loopback(),
        }
}
