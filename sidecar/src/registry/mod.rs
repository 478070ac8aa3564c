//! Who is on the mesh: leases in JetStream, mirrored in memory.

mod blurb;
mod directory;
mod lease;
mod views;

use std::{sync::Arc, time::Duration};

pub use blurb::letters;
use bytes::Bytes;
pub use directory::Directory;
pub use lease::*;
use parking_lot::RwLockReadGuard;
use reach_schemas::{AgentId, AgentState, CapabilityName, Error, ErrorCode, Seconds};
use tokio::{sync::broadcast, time::Instant};
pub use views::Viewer;

use crate::{
    access::Tokens,
    bus::{Bus, BusError, Change, Mirror, Store, StoreName},
    stored,
};

/// How long other sidecars get, after a reconnect, to write their leases again.
const SETTLING_TIME: Duration = Duration::from_secs(3);

pub struct Registry {
    bus: Bus,
    tokens: Arc<Tokens>,
    mirror: Arc<Mirror<Directory>>,
}

impl Registry {
    pub async fn open(bus: &Bus, tokens: Arc<Tokens>) -> Result<Self, BusError> {
        let mirror = Mirror::start(Store::new(bus, StoreName::Leases)).await?;
        Ok(Self { bus: bus.clone(), tokens, mirror })
    }

    pub fn directory(&self) -> RwLockReadGuard<'_, Directory> {
        self.mirror.read()
    }

    /// Whether a protected agent offers it, in whatever state. Then no provider without a token is picked for it.
    pub fn is_reserved(&self, directory: &Directory, capability: &CapabilityName) -> bool {
        let offer = directory.offer(capability);
        offer.is_some_and(|offer| offer.verified.iter().any(|agent| self.tokens.is_protected(agent)))
    }

    /// Whether it registered without a token, under an id that has been protected since.
    pub fn is_ousted(&self, instance: &Instance) -> bool {
        !instance.lease.is_verified() && self.tokens.is_protected(instance.agent())
    }

    pub fn changes(&self) -> broadcast::Receiver<Change> {
        self.mirror.changes()
    }

    pub fn is_current(&self) -> bool {
        self.mirror.is_current()
    }

    pub async fn catch_up(&self) -> Result<(), BusError> {
        self.mirror.catch_up().await
    }

    /// The time by which leases are judged. It stands still while no renewal could be seen.
    pub fn now(&self) -> Instant {
        let link = self.bus.link();
        if link.connected { Instant::now() } else { link.since }
    }

    /// Whether an agent that seems gone may only be waiting for its sidecar to reconnect.
    pub fn is_settling(&self) -> bool {
        let link = self.bus.link();
        link.reconnects > 0 && link.since.elapsed() < SETTLING_TIME
    }

    /// Stores a lease, and returns once this sidecar's own mirror shows it.
    pub async fn write(&self, instance: InstanceId, lease: &Lease) -> Result<(), BusError> {
        let key = lease_key(&lease.manifest.agent.id, instance);
        self.mirror.reach(self.mirror.store().put(&key, stored::encode(lease)).await?).await
    }

    pub async fn forget(&self, instance: &Instance) -> Result<(), BusError> {
        self.write(instance.id, &Lease { presence: Presence::Forgotten, ..instance.lease.clone() }).await
    }

    /// Stores an ended copy of the lease, so that the agent's tasks go on waiting when the instance is forgotten.
    pub async fn keep_known(&self, instance: &Instance) -> Result<(), BusError> {
        let ended =
            Lease { presence: Presence::Left, lasts: Seconds::new(0), places: Vec::new(), ..instance.lease.clone() };
        self.write(InstanceId(!instance.id.0), &ended).await
    }

    /// Takes an instance whose sidecar does not answer out of discovery. If that sidecar lives, it undoes this.
    pub async fn report_down(&self, instance: &Instance) {
        let lasts = Seconds::rounded(instance.expires_at.saturating_duration_since(Instant::now()));
        let down = Lease { presence: Presence::Down, lasts, ..instance.lease.clone() };
        self.replace_if_unchanged(instance, stored::encode(&down)).await;
    }

    /// Deletes the expired leases of an agent that has a newer one, so that restarts leave no pile.
    pub async fn prune(&self, agent: &AgentId) {
        let (instances, now) = (self.directory().instances_of(agent).to_vec(), self.now());
        for expired in instances.iter().filter(|instance| instance.state(now) == AgentState::Expired) {
            self.replace_if_unchanged(expired, Bytes::new()).await;
        }
    }

    /// Failing is harmless: either the lease's owner wrote first, or the next sidecar to notice will try.
    async fn replace_if_unchanged(&self, instance: &Instance, value: Bytes) {
        let _ = self.mirror.store().replace(&lease_key(instance.agent(), instance.id), instance.revision, value).await;
    }
}

/// The error for an agent that has no lease in force.
pub fn absent(directory: &Directory, agent: &AgentId) -> Error {
    if directory.instances_of(agent).is_empty() {
        let message = format!("No agent \"{agent}\" is registered. Check the id, or find one with GET /v1/discover.");
        return ErrorCode::AgentNotFound.because(message);
    }
    let message = format!("The lease of agent \"{agent}\" has expired. It must register again before it can be used.");
    ErrorCode::AgentExpired.because(message).with(|facts| facts.agent = Some(agent.clone()))
}
