//! A manifest made ready to serve: endpoints checked, schemas compiled, limits in place.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use http::{HeaderValue, Request};
use percent_encoding::percent_decode_str;
use reach_schemas::{Capability, CapabilityName, Error, ErrorCode, Manifest, Result};
use tokio::time::timeout;
use url::Url;

use super::{
    CommandAgent, Connection, Endpoint,
    a2a::{A2aAgent, SKILL_IDS},
    gate::{Slots, Throttle},
};
use crate::{
    access::{EndpointPolicy, Provenance, Tokens},
    call::InputSchema,
    digest::digest,
    registry::Place,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Setup {
    pub manifest: Arc<Manifest>,
    /// `None` for a command.
    endpoint: Option<Arc<Endpoint>>,
    command: Option<Arc<CommandAgent>>,
    a2a: Option<Arc<A2aAgent>>,
    health: Option<Arc<Endpoint>>,
    own_endpoints: HashMap<CapabilityName, Arc<Endpoint>>,
    schemas: HashMap<CapabilityName, Arc<InputSchema>>,
    pub slots: Arc<Slots>,
    pub throttle: Option<Arc<Throttle>>,
}

/// A way to an agent that is ready for one call.
pub enum Door {
    Http(Connection),
    A2a(Connection, Arc<A2aAgent>),
    Command(Arc<CommandAgent>),
}

impl Door {
    /// For one that was not used after all.
    pub fn release(self) {
        if let Self::Http(connection) | Self::A2a(connection, _) = self {
            connection.release();
        }
    }
}

fn bad_url(field: &str, cause: impl std::fmt::Display) -> Error {
    ErrorCode::BadManifest.because(format!("{field} must be a URL such as \"http://127.0.0.1:8901/msg\": {cause}."))
}

impl Setup {
    pub fn new(
        manifest: Arc<Manifest>,
        provenance: Provenance,
        policy: &Arc<EndpointPolicy>,
        tokens: Arc<Tokens>,
        command: Option<Arc<CommandAgent>>,
    ) -> Result<Self> {
        let secret = manifest.agent.secret.as_deref().map(HeaderValue::from_str).transpose();
        let secret = secret.map_err(|_| ErrorCode::BadManifest.because("secret cannot hold control characters."))?;
        let open = |field: &str, written: &str, base: Option<&Url>| {
            let base = base.filter(|_| written.starts_with('/'));
            let url = Url::options().base_url(base).parse(written).map_err(|cause| bad_url(field, cause))?;
            if !matches!(url.scheme(), "http" | "https") {
                return Err(bad_url(field, "it does not start with http:// or https://"));
            }
            if !url.username().is_empty() || url.password().is_some() {
                return Err(bad_url(field, "it cannot hold a user name or password"));
            }
            Endpoint::new(url, secret.clone(), provenance, policy.clone()).map_err(|cause| bad_url(field, cause))
        };
        let written = || manifest.agent.endpoint.as_deref().ok_or_else(|| bad_url("endpoint", "it is missing"));
        let endpoint = command.is_none().then(|| open("endpoint", written()?, None)).transpose()?;
        let base = endpoint.as_ref().map(|endpoint| endpoint.url());
        let health = manifest.agent.health.as_ref().map(|url| open("health", url, base)).transpose()?;
        let (mut own_endpoints, mut schemas) = (HashMap::default(), HashMap::default());
        for Capability { name, endpoint: own, input_schema, .. } in &manifest.capabilities {
            if let Some(own) = own {
                own_endpoints.insert(name.clone(), open(&format!("The endpoint of \"{name}\""), own, base)?);
            }
            if let Some(schema) = input_schema {
                schemas.insert(name.clone(), InputSchema::compile(name, schema)?);
            }
        }
        let authorization = manifest.agent.a2a_token_variable.as_ref().map(|name| {
            // Anyone who may register could otherwise have any of this process's variables sent to them.
            let value = std::env::var(name)
                .ok()
                .filter(|_| provenance == Provenance::File)
                .and_then(|token| format!("Bearer {}", token.trim()).parse().ok());
            value.ok_or_else(|| {
                ErrorCode::BadManifest.because(
                    "a2a_token_variable works only in a manifest file, and must name a variable that the sidecar has.",
                )
            })
        });
        let (authorization, id) = (authorization.transpose()?, manifest.agent.id.clone());
        let skill_ids = || manifest.agent.metadata.as_ref().map(|all| all[SKILL_IDS].clone()).unwrap_or_default();
        let a2a = endpoint.clone().filter(|_| manifest.agent.a2a_card.is_some()).map(|endpoint| {
            Arc::new(A2aAgent { id, tokens, endpoint, authorization, skill_ids: skill_ids(), streams: true.into() })
        });
        let slots = Arc::new(Slots::new(manifest.agent.max_concurrency.get() as usize));
        let throttle = manifest.allow_scope.rate_limit.clone().and_then(Throttle::new).map(Arc::new);
        Ok(Self { manifest, endpoint, command, a2a, health, own_endpoints, schemas, slots, throttle })
    }

    /// Shares the counts of another setup of this agent, so that registering again resets no limit.
    pub fn continue_from(&mut self, other: &Self, same_instance: bool) {
        if same_instance && other.slots.limit == self.slots.limit {
            self.slots = other.slots.clone();
        }
        if other.manifest.allow_scope.rate_limit == self.manifest.allow_scope.rate_limit {
            self.throttle = other.throttle.clone();
        }
    }

    /// The agent's URL, or its command's folder.
    pub fn address(&self) -> &[u8] {
        let folder = || self.command.as_ref().map(|command| command.folder.as_os_str().as_encoded_bytes());
        self.endpoint.as_ref().map(|endpoint| endpoint.url().as_str().as_bytes()).or_else(folder).unwrap_or_default()
    }

    pub fn own_endpoint(&self, capability: Option<&Capability>) -> Option<&Arc<Endpoint>> {
        self.own_endpoints.get(&capability?.name)
    }

    /// An error proves that nothing was sent.
    pub async fn connect(&self, capability: Option<&Capability>) -> Result<Door> {
        match self.own_endpoint(capability).or(self.endpoint.as_ref()) {
            Some(endpoint) => endpoint.connect().await.map(|connection| match &self.a2a {
                Some(agent) => Door::A2a(connection, agent.clone()),
                None => Door::Http(connection),
            }),
            None => self.command.clone().map(Door::Command).ok_or_else(|| bad_url("endpoint", "it is missing")),
        }
    }

    pub fn schema_for(&self, capability: Option<&Capability>) -> Option<&Arc<InputSchema>> {
        self.schemas.get(&capability?.name)
    }

    /// Checks every URL against the endpoint policy, and says where calls will go.
    pub async fn places(&self, loopback_id: u64) -> Result<Vec<Place>> {
        if let Some(health) = &self.health {
            let _unresolved_for_now = health.addresses().await?;
        }
        let mut places = Vec::new();
        for endpoint in self.own_endpoints.values().chain(&self.endpoint) {
            let path = percent_decode_str(endpoint.url().path()).decode_utf8_lossy().to_lowercase();
            let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).map(str::as_bytes).collect();
            for address in endpoint.addresses().await?.unwrap_or_default() {
                let host = if address.is_loopback() || address.is_unspecified() {
                    loopback_id.to_string()
                } else {
                    address.to_string()
                };
                let server = digest(&[host.as_bytes(), &endpoint.port().to_be_bytes()]) as u64;
                places.push(Place { server, path: digest(&segments) as u64 });
            }
        }
        places.dedup();
        Ok(places)
    }

    /// Whether the agent answers: its health URL with 2xx, or without one its port.
    pub async fn probe(&self) -> bool {
        let asking = async {
            let Some(health) = &self.health else { return self.connect(None).await.is_ok() };
            let answer = async { health.connect().await?.send(Request::default()).await };
            answer.await.is_ok_and(|answer| answer.status().is_success())
        };
        // A single-threaded agent cannot answer while it works on a call.
        timeout(PROBE_TIMEOUT, asking).await.unwrap_or_else(|_| self.slots.in_use() > 0)
    }
}
