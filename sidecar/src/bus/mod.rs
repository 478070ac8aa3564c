//! The only code that speaks to NATS: the connection, stores, mirrors and lines between sidecars.

mod account;
mod clock;
mod connect;
mod error;
mod feed;
mod invitation;
mod layout;
mod login;
mod machines;
pub mod managed;
mod mirror;
mod notices;
mod provision;
mod queue;
mod retries;
mod sizing;
mod sizing_lock;
mod store;
mod switchboard;
mod version;

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_nats::{Client, HeaderMap, Message, Subscriber, connection::State};
use bytes::Bytes;
use clock::Clock;
pub use clock::ServerTime;
pub use connect::Broker;
pub use error::BusError;
pub use feed::{Entry, Feed};
#[cfg(test)]
pub use invitation::Access;
pub use invitation::Invitation;
pub use layout::{SHARDS, StorageLimits, StoreName};
pub use login::Login;
pub use machines::Machines;
pub use mirror::{Change, Mirror, Replica};
pub use notices::Notices;
pub use queue::{Puller, Ticket};
use reach_schemas::MeshName;
pub use retries::{Retries, insist, log_retry, while_creating, while_starting};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use store::{Store, key_token, name_in_key};
pub use switchboard::{Incoming, Line, Progress, SidecarId, Switchboard};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
pub use version::ServerVersion;

/// How long the broker may take to answer a request.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection to NATS, confined to one mesh.
#[derive(Clone)]
pub struct Bus(Arc<Connection>);

struct Connection {
    client: Client,
    mesh: MeshName,
    link: watch::Receiver<Link>,
    clock: Clock,
    replicas: Option<usize>,
    domain: Option<String>,
    storage: StorageLimits,
    sizing: tokio::sync::Mutex<()>,
    disk: Option<PathBuf>,
    machine: Option<String>,
}

/// The state of the connection, and when it last changed.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub connected: bool,
    pub since: Instant,
    pub reconnects: u64,
}

impl Bus {
    pub fn mesh(&self) -> &MeshName {
        &self.0.mesh
    }

    pub fn link(&self) -> Link {
        *self.0.link.borrow()
    }

    pub fn now(&self) -> ServerTime {
        self.0.clock.now()
    }

    /// The folder of the server's store, when it is on this machine.
    pub fn disk(&self) -> Option<&std::path::Path> {
        self.0.disk.as_deref()
    }

    /// The name under which this machine was invited, if it has joined another's server.
    pub fn machine(&self) -> Option<&str> {
        self.0.machine.as_deref()
    }

    /// Every mesh that has tokens on this server.
    pub async fn meshes(&self) -> Result<Vec<MeshName>, BusError> {
        #[derive(Deserialize)]
        struct Names {
            streams: Option<Vec<String>>,
        }

        let mut meshes = Vec::new();
        let mut offset = 0;
        loop {
            let Names { streams } = self.api("STREAM.NAMES".into(), &serde_json::json!({"offset": offset})).await?;
            let Some(page) = streams.filter(|page| !page.is_empty()) else { return Ok(meshes) };
            offset += page.len();
            let mesh_of = |name: &String| name.strip_prefix("KV_reach-")?.strip_suffix("-access")?.parse().ok();
            meshes.extend(page.iter().filter_map(mesh_of));
        }
    }

    pub fn is_connected(&self) -> bool {
        self.0.client.connection_state() == State::Connected
    }

    pub fn is_cluster(&self) -> bool {
        self.0.client.server_info().cluster.is_some()
    }

    pub fn server_version(&self) -> String {
        self.0.client.server_info().version
    }

    /// Wakes at each change of the link from now on.
    pub fn watch_link(&self) -> watch::Receiver<Link> {
        let mut link = self.0.link.clone();
        link.mark_unchanged();
        link
    }

    pub async fn until_connected(&self) {
        let _ = self.watch_link().wait_for(|link| link.connected).await;
    }

    /// Returns once the server has read everything sent so far.
    pub async fn flush(&self) {
        // Nobody listens there, so the answer is the server's own "no responders".
        let _ = self.request(self.subject("flush"), None, Bytes::new()).await;
    }

    pub fn max_payload(&self) -> usize {
        self.0.client.max_payload()
    }

    async fn subscribe(&self, subject: String) -> Result<Subscriber, BusError> {
        self.0.client.subscribe(subject).await.map_err(|error| BusError::Refused(error.to_string()))
    }

    fn subject(&self, rest: impl std::fmt::Display) -> String {
        format!("reach.{}.{rest}", self.0.mesh)
    }

    fn api_subject(&self, call: impl std::fmt::Display) -> String {
        match &self.0.domain {
            Some(domain) => format!("$JS.{domain}.API.{call}"),
            None => format!("$JS.API.{call}"),
        }
    }

    async fn api<T: DeserializeOwned>(&self, call: String, body: &impl Serialize) -> Result<T, BusError> {
        let body = Some(crate::stored::to_json(body)).filter(|json| json != b"null").unwrap_or_default();
        decode_answer(&self.request(self.api_subject(call), None, body.into()).await?.payload)
    }

    /// A request that is never queued while disconnected, and that ends when the connection does.
    async fn request(&self, subject: String, headers: Option<HeaderMap>, body: Bytes) -> Result<Message, BusError> {
        let mut link = self.watch_link();
        if !self.is_connected() {
            return Err(BusError::Disconnected);
        }
        let mut request = async_nats::Request::new().payload(body).timeout(None);
        request.headers = headers;
        // Boxed, or its size would be copied with every future that can reach the broker.
        let answer = Box::pin(self.0.client.send_request(subject, request));
        tokio::select! {
            biased;
            answer = timeout(ANSWER_TIMEOUT, answer) => match answer {
                Ok(answer) => answer.map_err(|error| BusError::from_request(&error, self.max_payload())),
                Err(_) => Err(BusError::NoAnswer),
            },
            _ = link.changed() => Err(BusError::Interrupted),
        }
    }
}

fn decode_answer<T: DeserializeOwned>(answer: &[u8]) -> Result<T, BusError> {
    #[derive(Deserialize)]
    struct Verdict {
        error: Option<async_nats::jetstream::Error>,
    }

    let unreadable = |error| BusError::Refused(format!("its answer cannot be read: {error}"));
    match serde_json::from_slice::<Verdict>(answer).map_err(unreadable)?.error {
        Some(error) => Err(error.into()),
        None => serde_json::from_slice(answer).map_err(unreadable),
    }
}
