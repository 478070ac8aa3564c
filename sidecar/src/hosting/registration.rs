//! Joining, renewing and leaving, and who may do which.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock};
use reach_schemas::{AgentId, AgentState, ErrorCode, Manifest, Registered, Renewed, Result};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{CommandAgent, Hosting, Resident, Setup, Tenancy};
use crate::{
    access::{Principal, Provenance, Trust},
    digest::digest,
    registry::{self, Instance, InstanceId, Lease, Presence},
    work::{sized_work, spawn_vital},
};

/// Start-up does not wait longer for an agent's first answer; its keeper goes on asking.
const FIRST_PROBE_TIMEOUT: Duration = Duration::from_millis(100);

impl Hosting {
    pub async fn register(
        self: &Arc<Self>,
        manifest: Manifest,
        by: &Principal,
        from: Provenance,
        command: Option<Arc<CommandAgent>>,
    ) -> Result<Registered> {
        let agent = manifest.agent.id.clone();
        if self.is_stopping() {
            return Err(
                ErrorCode::AgentUnreachable.because("This sidecar is stopping. Register again once it is back.")
            );
        }
        if *by == Principal::Unverified {
            if manifest.has_access_rule() {
                return Err(ErrorCode::TokenRequired.because(format!(
                    "Without a token anyone could replace this manifest and its access rules. \
                     Register with the token that `reach token {agent}` prints."
                )));
            }
            self.tokens.catch_up().await?;
        }
        self.tokens.authorize(by, &agent)?;
        let setup = self.prepare(Arc::new(manifest), from, command).await?;
        let places = setup.places(self.loopback_id).await?;
        let answers = from != Provenance::File || timeout(FIRST_PROBE_TIMEOUT, setup.probe()).await.unwrap_or(false);
        let lease = Lease {
            lease_id: uuid::Uuid::new_v4().to_string(),
            presence: if answers { Presence::Live } else { Presence::Down },
            lasts: setup.manifest.ttl,
            sidecar: self.sidecar,
            home: self.home,
            provenance: from,
            registrant: by.sender(None).trust,
            places,
            manifest: setup.manifest.clone(),
        };
        self.check_endpoint(&lease)?;
        let registered =
            Registered { agent_id: agent.clone(), lease_id: lease.lease_id.clone(), expires_in: lease.lasts };
        let id = InstanceId(digest(&[&self.home.to_be_bytes(), agent.as_str().as_bytes(), setup.address()]) as u64);
        {
            let _in_order = self.write_lock(id).await;
            if let Err(error) = self.store(id, &lease).await {
                if error.is_uncertain() && self.resident(&agent, id).is_none() {
                    // It may be stored, and would draw calls to nobody. Its keeper writes that it has left.
                    let mut tenancy = Tenancy::new(lease, Instant::now());
                    tenancy.withdraw(Presence::Left, Instant::now());
                    self.move_in(id, setup, tenancy);
                }
                return Err(error.into());
            }
            self.move_in(id, setup, Tenancy::new(lease.clone(), Instant::now()));
        }
        if *by != Principal::Unverified && self.tokens.is_protected(&agent) {
            self.evict_squatters(&lease).await?;
        }
        // If this is a restart on another port, the old instance is found dead before a call has to find it so.
        self.residents_of(&agent)
            .iter()
            .filter(|sibling| sibling.id != id)
            .for_each(|sibling| sibling.change(Tenancy::probe_soon));
        self.registry.prune(&agent).await;
        tracing::info!(%agent, instance = %id, "registered");
        Ok(registered)
    }

    /// Compiling a schema can take long, so it is done aside.
    async fn prepare(
        &self,
        manifest: Arc<Manifest>,
        from: Provenance,
        command: Option<Arc<CommandAgent>>,
    ) -> Result<Setup> {
        let has_schemas = manifest.capabilities.iter().any(|capability| capability.input_schema.is_some());
        let (policy, tokens) = (self.policy.clone(), self.tokens.clone());
        sized_work(if has_schemas { usize::MAX } else { 0 }, move || {
            Setup::new(manifest, from, &policy, tokens, command)
        })
        .await
    }

    fn check_endpoint(&self, lease: &Lease) -> Result<()> {
        let (directory, now) = (self.registry.directory(), self.registry.now());
        let owns_it = |other: &&Arc<Instance>| {
            (lease.is_alias_of(&other.lease) || lease.is_way_around(&other.lease))
                && other.state(now) != AgentState::Expired
                && self.tokens.is_protected(other.agent())
        };
        match directory.agents().flatten().find(owns_it) {
            Some(owner) => Err(ErrorCode::EndpointNotAllowed.because(format!(
                "This endpoint belongs to the protected agent \"{}\". Use another port, or ask an operator to register it.",
                owner.agent()
            ))),
            None => Ok(()),
        }
    }

    /// Whoever took a protected agent's id or endpoint before it came must get none of its calls.
    async fn evict_squatters(&self, owner: &Lease) -> Result<()> {
        let now = self.registry.now();
        let is_operators = owner.registrant == Trust::Operator;
        let is_at_its_endpoint = |other: &Instance| {
            // Otherwise any token holder could remove another's agent by naming its endpoint.
            let may_be_removed = is_operators || !other.lease.is_verified();
            let is_in_force = other.state(now) != AgentState::Expired || other.lease.is_renewed_by_sidecar();
            may_be_removed
                && is_in_force
                && (other.lease.is_alias_of(owner) || (is_operators && other.lease.is_way_around(owner)))
        };
        let has_its_id = |other: &Instance| !other.lease.is_verified() && *other.agent() == owner.manifest.agent.id;
        let is_squatter = |other: &&Arc<Instance>| is_at_its_endpoint(other) || has_its_id(other);
        let squatters: Vec<_> = self.registry.directory().agents().flatten().filter(is_squatter).cloned().collect();
        for squatter in squatters.iter().filter(|other| !is_operators && !has_its_id(other)) {
            self.registry.keep_known(squatter).await?;
        }
        self.forget_all(squatters).await
    }

    fn move_in(self: &Arc<Self>, id: InstanceId, mut setup: Setup, tenancy: Tenancy) {
        let agent = setup.manifest.agent.id.clone();
        let mut residents = self.residents.write();
        let siblings = residents.entry(agent.clone()).or_default();
        siblings.iter().for_each(|sibling| setup.continue_from(&sibling.setup(), sibling.id == id));
        if let Some(resident) = siblings.iter().find(|sibling| sibling.id == id) {
            *resident.setup.write() = Arc::new(setup);
            return resident.change(|current, _| *current = tenancy);
        }
        let (setup, tenancy) = (RwLock::new(Arc::new(setup)), Mutex::new(tenancy));
        let resident = Arc::new(Resident { id, agent, setup, tenancy, changed: Notify::new() });
        siblings.push(resident.clone());
        spawn_vital("the keeper of a lease", self.clone().keep(resident));
    }

    /// Serves again the agents that registered over HTTP with this data folder and address.
    pub async fn take_back(self: &Arc<Self>) {
        let now = Instant::now();
        let ours = |instance: &&Arc<Instance>| {
            let lease = &instance.lease;
            (lease.home == self.home && lease.provenance != Provenance::File && lease.presence != Presence::Left)
                && (instance.state(now) != AgentState::Expired || lease.is_renewed_by_sidecar())
        };
        let instances: Vec<_> = self.registry.directory().agents().flatten().filter(ours).cloned().collect();
        for instance in instances {
            let Ok(setup) = self.prepare(instance.lease.manifest.clone(), instance.lease.provenance, None).await else {
                continue;
            };
            // It could send no heartbeat while we were away, so it gets a whole lease, unless it must first answer.
            let (presence, lasts) = match instance.state(now) {
                AgentState::Expired => (Presence::Down, reach_schemas::Seconds::new(0)),
                _ => (Presence::Live, setup.manifest.ttl),
            };
            let mut tenancy =
                Tenancy::new(Lease { presence, lasts, sidecar: self.sidecar, ..instance.lease.clone() }, now);
            tenancy.write_again();
            self.move_in(instance.id, setup, tenancy);
        }
        self.withdraw_ousted();
    }

    pub async fn heartbeat(&self, agent: &AgentId, lease_id: Option<&str>, by: &Principal) -> Result<Renewed> {
        self.tokens.authorize(by, agent)?;
        let Some(resident) = self.leaseholder(agent, lease_id)? else {
            let mut gone = registry::absent(&self.registry.directory(), agent);
            gone.message = format!("Agent \"{agent}\" has no such lease in force at this sidecar. Register again.");
            return Err(gone);
        };
        resident.change(Tenancy::renew);
        // The renewal counts even while the broker is away: it is stored as soon as it is back.
        let _ = self.write_lease(&resident).await;
        Ok(Renewed { expires_in: resident.setup().manifest.ttl })
    }

    pub async fn leave(&self, agent: &AgentId, lease_id: Option<&str>, by: &Principal) -> Result<()> {
        self.tokens.authorize(by, agent)?;
        let Some(resident) = self.leaseholder(agent, lease_id)? else { return self.check_known(agent) };
        resident.change(|tenancy, now| tenancy.withdraw(Presence::Left, now));
        let _stored_later_if_not_now = self.write_lease(&resident).await;
        tracing::info!(%agent, instance = %resident.id, "left");
        Ok(())
    }

    /// Removes the agent from the whole mesh.
    pub async fn forget(&self, agent: &AgentId, lease_id: Option<&str>, by: &Principal) -> Result<()> {
        tokio::try_join!(self.tokens.catch_up(), self.registry.catch_up())?;
        self.tokens.authorize(by, agent)?;
        self.check_known(agent)?;
        let holds = |instance: &Arc<Instance>| lease_id.is_none_or(|lease_id| instance.lease.lease_id == lease_id);
        if self.registry.directory().instances_of(agent).iter().any(holds) {
            let instances = self.registry.directory().instances_of(agent).to_vec();
            self.forget_all(instances).await?;
            self.tokens.release(agent).await?;
            tracing::info!(%agent, "forgotten");
        }
        Ok(())
    }

    async fn forget_all(&self, instances: Vec<Arc<Instance>>) -> Result<()> {
        for instance in instances {
            self.registry.forget(&instance).await?;
            self.resident(instance.agent(), instance.id).inspect(|resident| self.reconcile(resident, false));
        }
        Ok(())
    }

    fn check_known(&self, agent: &AgentId) -> Result<()> {
        let directory = self.registry.directory();
        if directory.instances_of(agent).is_empty() { Err(registry::absent(&directory, agent)) } else { Ok(()) }
    }

    /// The instance here that holds the lease, or without a lease id the only one.
    fn leaseholder(&self, agent: &AgentId, lease_id: Option<&str>) -> Result<Option<Arc<Resident>>> {
        let (mut holders, now) = (self.residents_of(agent), Instant::now());
        holders.retain(|resident| {
            let tenancy = resident.tenancy.lock();
            tenancy.is_in_force(now) && lease_id.is_none_or(|lease_id| tenancy.lease().lease_id == lease_id)
        });
        // After a restart on another port, the instance that no longer answers is not the one asking.
        if holders.iter().any(|resident| resident.presence() != Presence::Down) {
            holders.retain(|resident| resident.presence() != Presence::Down);
        }
        if holders.len() > 1 {
            let message =
                format!("This sidecar has {} instances of \"{agent}\". Add ?lease_id= to say which.", holders.len());
            return Err(ErrorCode::BadRequest.because(message));
        }
        Ok(holders.pop())
    }
}
