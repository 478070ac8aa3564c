//! The agents that this sidecar serves, and their leases.

mod a2a;
mod a2a_ids;
mod command;
mod encoding;
mod endpoint;
mod gate;
mod keeper;
mod registration;
mod setup;
mod tenancy;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

pub use command::CommandAgent;
pub use endpoint::{Connection, Endpoint, connection_lost};
use foldhash::HashMap;
use futures_util::future::join_all;
pub use gate::Slot;
use parking_lot::{Mutex, RwLock};
use reach_schemas::AgentId;
pub use setup::{Door, Setup};
use tenancy::Tenancy;
use tokio::{sync::Notify, time::Instant};

use crate::{
    access::{EndpointPolicy, Provenance, Tokens},
    bus::{Bus, BusError, SidecarId},
    host,
    registry::{InstanceId, Lease, Presence, Registry},
};

const WRITE_LOCKS: usize = 64;

pub struct Hosting {
    bus: Bus,
    registry: Arc<Registry>,
    tokens: Arc<Tokens>,
    policy: Arc<EndpointPolicy>,
    sidecar: SidecarId,
    home: u64,
    loopback_id: u64,
    residents: RwLock<HashMap<AgentId, Vec<Arc<Resident>>>>,
    /// Keep the writes of one lease in order, and bound how many are under way after a reconnect.
    write_locks: [tokio::sync::Mutex<()>; WRITE_LOCKS],
    stopping: AtomicBool,
}

/// An instance that this sidecar serves.
pub struct Resident {
    pub id: InstanceId,
    pub agent: AgentId,
    setup: RwLock<Arc<Setup>>,
    tenancy: Mutex<Tenancy>,
    changed: Notify,
}

impl Resident {
    pub fn setup(&self) -> Arc<Setup> {
        self.setup.read().clone()
    }

    pub fn presence(&self) -> Presence {
        self.tenancy.lock().lease().presence
    }

    pub fn is_verified(&self) -> bool {
        self.tenancy.lock().lease().is_verified()
    }

    /// Tells the lease what a call found. Only a probe brings an instance back.
    pub fn note_connection(&self, connected: bool) {
        match (connected, self.presence()) {
            (false, Presence::Live) => self.change(|tenancy, now| tenancy.observe(false, false, now)),
            (true, Presence::Down) => self.change(Tenancy::probe_soon_if_down),
            _ => {}
        }
    }

    fn change(&self, change: impl FnOnce(&mut Tenancy, Instant)) {
        change(&mut self.tenancy.lock(), Instant::now());
        self.changed.notify_one();
    }
}

impl Hosting {
    pub fn start(
        bus: Bus,
        registry: Arc<Registry>,
        tokens: Arc<Tokens>,
        policy: EndpointPolicy,
        sidecar: SidecarId,
        home: u64,
    ) -> Arc<Self> {
        let hosting = Arc::new(Self {
            bus,
            registry,
            tokens,
            policy: Arc::new(policy),
            sidecar,
            home,
            loopback_id: host::loopback_id(),
            residents: RwLock::default(),
            write_locks: std::array::from_fn(|_| Default::default()),
            stopping: AtomicBool::new(false),
        });
        crate::work::spawn_loop("the watch on leases", hosting.clone().follow_registry(hosting.registry.changes()));
        crate::work::spawn_loop("the watch on protected ids", hosting.clone().follow_tokens(hosting.tokens.changes()));
        hosting
    }

    pub fn resident(&self, agent: &AgentId, id: InstanceId) -> Option<Arc<Resident>> {
        self.residents.read().get(agent)?.iter().find(|resident| resident.id == id).cloned()
    }

    /// Whether it registered without a token, under an id that has been protected since.
    pub fn is_ousted(&self, resident: &Resident) -> bool {
        !resident.is_verified() && self.tokens.is_protected(&resident.agent)
    }

    pub fn are_all_live(&self) -> bool {
        !self.all_residents().iter().any(|resident| resident.presence() == Presence::Down)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    /// Takes every instance out of discovery, ahead of a shutdown.
    pub async fn start_draining(&self) {
        self.stopping.store(true, Relaxed);
        self.withdraw_all(|_| Presence::Draining).await;
    }

    /// Tells callers to send nothing more here. Returns whether there was anything to tell.
    pub async fn finish_draining(&self) -> bool {
        // A file is read again at the next start, if it is still given then.
        self.withdraw_all(|from| if from == Provenance::File { Presence::Left } else { Presence::Stopped }).await
    }

    async fn withdraw_all(&self, presence: fn(Provenance) -> Presence) -> bool {
        let mut residents = self.all_residents();
        residents.retain(|resident| resident.presence().may_take_calls());
        for resident in &residents {
            resident.change(|tenancy, now| tenancy.withdraw(presence(tenancy.lease().provenance), now));
        }
        join_all(residents.iter().map(|resident| self.write_lease(resident))).await;
        !residents.is_empty()
    }

    fn all_residents(&self) -> Vec<Arc<Resident>> {
        self.residents.read().values().flatten().cloned().collect()
    }

    pub fn residents_of(&self, agent: &AgentId) -> Vec<Arc<Resident>> {
        self.residents.read().get(agent).cloned().unwrap_or_default()
    }

    async fn write_lock(&self, instance: InstanceId) -> tokio::sync::MutexGuard<'_, ()> {
        self.write_locks[instance.0 as usize % WRITE_LOCKS].lock().await
    }

    /// Protection goes with every write, in case the broker has lost its data since the last.
    async fn store(&self, instance: InstanceId, lease: &Lease) -> Result<(), BusError> {
        if lease.needs_protection() {
            self.tokens.protect(&lease.manifest.agent.id).await?;
        }
        self.registry.write(instance, lease).await
    }

    /// Brings the stored lease up to date. After a failure the resident's keeper tries again.
    async fn write_lease(&self, resident: &Resident) -> Result<(), BusError> {
        let _in_order = self.write_lock(resident.id).await;
        let Some((lease, edition)) = resident.tenancy.lock().unwritten(Instant::now()) else { return Ok(()) };
        self.store(resident.id, &lease).await?;
        resident.change(|tenancy, _| tenancy.note_written(edition));
        Ok(())
    }
}
