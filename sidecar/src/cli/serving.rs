//! What `reach up` and `reach run` share: a sidecar's flags, and stopping it on a signal.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::FalseyValueParser;
use futures_util::future::try_join_all;
use reach_schemas::{Manifest, Seconds};
use tokio::signal::unix::{Signal, SignalKind, signal};
use url::Url;

use super::options::Place;
use crate::{
    access::{AllowedEndpoint, EndpointPolicy},
    api::Tls,
    bus::{Broker, StorageLimits},
    dispatch::Retention,
    folders,
    node::Limits,
    sidecar::{Listeners, Settings, Sidecar},
    telemetry::logs::LogOptions,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Sidecar")]
pub struct SidecarOptions {
    /// Where agents reach the sidecar [default: 127.0.0.1:9501 for `up`, a free port for `run`]
    #[arg(long, env = "REACH_LISTEN", value_name = "ADDR", value_parser = socket_address)]
    listen: Option<SocketAddr>,
    /// Serve the API over TLS with this PEM certificate, followed by any intermediate ones
    #[arg(long, env = "REACH_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, env = "REACH_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Also serve /metrics, /healthz and /readyz here
    #[arg(long, env = "REACH_METRICS_LISTEN", value_name = "ADDR", value_parser = socket_address)]
    metrics_listen: Option<SocketAddr>,
    /// Serve the agent of this JSON or YAML manifest, agent folder, or URL of an A2A card (repeatable)
    #[arg(long = "manifest", env = "REACH_MANIFEST", value_name = "PATH_OR_URL", value_delimiter = ',')]
    manifests: Vec<PathBuf>,
    /// Where the agents of those manifests listen whose endpoint is left out or is only a path
    #[arg(long, env = "REACH_AGENT_URL", value_name = "URL")]
    agent_url: Option<Url>,
    /// Keep ID.token in this folder for each manifest
    #[arg(long, env = "REACH_TOKEN_DIR", value_name = "DIR")]
    pub token_dir: Option<PathBuf>,
    /// Refuse callers without a token. Always on when --listen is not loopback
    #[arg(long, env = "REACH_REQUIRE_TOKEN", value_parser = FalseyValueParser::new())]
    require_token: bool,
    /// Let agents register endpoints there, beside loopback (repeatable)
    #[arg(long, env = "REACH_ALLOW_ENDPOINT", value_name = "HOST_OR_CIDR", value_delimiter = ',')]
    allow_endpoint: Vec<AllowedEndpoint>,
    /// The largest payload, and the largest reply that is not streamed
    #[arg(long, env = "REACH_MAX_BODY", value_name = "SIZE", default_value = "64MiB")]
    max_body: ByteSize,
    /// How long settled tasks, and so the memory of request ids, are kept [default: 24h, or the mesh's longer one]
    #[arg(long, env = "REACH_RETENTION", value_name = "DURATION")]
    retention: Option<Seconds>,
    /// Room for the mesh's tasks: half for records, half for large bodies [default: 8GiB, or less on a small disk]
    #[arg(long, env = "REACH_MAX_STORAGE", value_name = "SIZE")]
    max_storage: Option<ByteSize>,
    /// How long ended jobs are kept, with their logs and artifacts [default: 30d, or the mesh's longer one]
    #[arg(long, env = "REACH_JOB_RETENTION", value_name = "DURATION")]
    job_retention: Option<Seconds>,
    /// Room for the mesh's bundles, logs and artifacts [default: 32GiB, or less on a small disk]
    #[arg(long, env = "REACH_MAX_JOB_STORAGE", value_name = "SIZE")]
    max_job_storage: Option<ByteSize>,
    /// How long calls in flight may take to finish after SIGTERM. A second signal stops at once
    #[arg(long, env = "REACH_SHUTDOWN_TIMEOUT", value_name = "DURATION", default_value = "30s")]
    shutdown_timeout: Seconds,
    /// How long to poll before sleeping while sub-millisecond calls come back to back. 0 turns it off
    #[arg(long, env = "REACH_BUSY_POLL", value_name = "DURATION", default_value = "500us")]
    busy_poll: Seconds,
    #[command(flatten)]
    pub broker: Broker,
    #[command(flatten)]
    logs: LogOptions,
}

pub fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or("give a host and a port, such as 127.0.0.1:9501")
}

/// All that can fail without the broker, done before anything is started.
pub struct Prepared {
    listeners: Listeners,
    manifests: Vec<(PathBuf, serde_json::Value)>,
}

impl SidecarOptions {
    pub fn prepare(&self, default_listen: &str) -> anyhow::Result<Prepared> {
        self.logs.install();
        let manifests = self.manifests.iter().map(|path| {
            let document = folders::read_document(path)?;
            // One that names a card can be checked only once that is fetched.
            if document.get("agent").unwrap_or(&document).get("a2a_card").is_none() {
                Manifest::from_value(document.clone()).map_err(|cause| folders::invalid(path, cause))?;
            }
            Ok((path.clone(), document))
        });
        let manifests = manifests.collect::<anyhow::Result<_>>()?;
        let tls_files = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        let tls = tls_files.map(|(certificate, key)| Tls::load(certificate, key)).transpose()?;
        let listeners =
            Listeners::bind(self.listen.map_or_else(|| default_listen.parse(), Ok)?, tls, self.metrics_listen)?;
        Ok(Prepared { listeners, manifests })
    }

    pub async fn start(
        &self,
        prepared: Prepared,
        broker: Broker,
        place: &Place,
        is_shared: bool,
    ) -> anyhow::Result<Sidecar> {
        let settings = Settings {
            mesh: place.mesh.clone(),
            broker,
            policy: EndpointPolicy(self.allow_endpoint.clone()),
            require_token: self.require_token,
            retention: Retention {
                tasks: self.retention.map(|period| period.0),
                jobs: self.job_retention.map(|period| period.0),
            },
            limits: Limits {
                busy_poll: self.busy_poll.0,
                storage: StorageLimits {
                    tasks: self.max_storage.map(|size| size.as_u64().max(1 << 20)),
                    job_files: self.max_job_storage.map(|size| size.as_u64().max(1 << 20)),
                },
                max_body: self.max_body.as_u64().min(u32::MAX.into()) as usize,
            },
        };
        let data_dir = place.data_dir()?;
        let mut sidecar = Sidecar::join(settings, prepared.listeners, &data_dir).await?;
        try_join_all(prepared.manifests.into_iter().map(async |(path, document)| {
            let document = sidecar.complete_from_card(document).await.with_context(|| path.display().to_string())?;
            let mut manifest = Manifest::from_value(document).map_err(|cause| folders::invalid(&path, cause))?;
            if let Some(base) = &self.agent_url {
                manifest.agent.endpoint =
                    Some(base.join(manifest.agent.endpoint.as_deref().unwrap_or_default())?.into());
            }
            if let Some(folder) = &self.token_dir {
                sidecar.token_in(folder, &manifest.agent.id).await?;
            }
            sidecar.host(manifest, None).await.with_context(|| path.display().to_string())
        }))
        .await?;
        sidecar.open(&data_dir, is_shared)?;
        Ok(sidecar)
    }

    pub async fn stop(&self, sidecar: Sidecar, signals: &mut StopSignals) {
        sidecar.shut_down(async { drop(tokio::time::timeout(self.shutdown_timeout.0, signals.next()).await) }).await;
    }
}

pub struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
