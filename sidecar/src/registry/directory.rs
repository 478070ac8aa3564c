//! Every lease of the mesh, by agent and by capability.

use std::sync::Arc;

use foldhash::{HashMap, HashSet, fast::RandomState};
use indexmap::IndexMap;
use reach_schemas::{AgentId, CapabilityName};

use super::{Instance, InstanceId, Lease, Presence, letters, parse_lease_key};
use crate::{
    bus::{Entry, Replica},
    stored,
};

#[derive(Default)]
pub struct Directory {
    agents: HashMap<AgentId, Instances>,
    offers: IndexMap<CapabilityName, Offer, RandomState>,
    /// The id of the lease that was forgotten, by instance.
    forgotten: HashMap<InstanceId, String>,
}

type Instances = Arc<[Arc<Instance>]>;

pub struct Offer {
    /// Of the capability's name.
    pub letters: u64,
    /// Agents with an instance that offers it, in whatever state.
    pub providers: IndexMap<AgentId, Instances, RandomState>,
    /// Those whose offering instance came with a token or from a file.
    pub verified: HashSet<AgentId>,
}

impl Directory {
    pub fn instances_of(&self, agent: &AgentId) -> &[Arc<Instance>] {
        self.agents.get(agent).map_or(&[], AsRef::as_ref)
    }

    pub fn instance(&self, agent: &AgentId, id: InstanceId) -> Option<&Arc<Instance>> {
        self.instances_of(agent).iter().find(|instance| instance.id == id)
    }

    /// The instances of each agent; never an empty list.
    pub fn agents(&self) -> impl Iterator<Item = &[Arc<Instance>]> {
        self.agents.values().map(AsRef::as_ref)
    }

    pub fn offers(&self) -> impl Iterator<Item = (&CapabilityName, &Offer)> {
        self.offers.iter()
    }

    pub fn offer(&self, capability: &CapabilityName) -> Option<&Offer> {
        self.offers.get(capability)
    }

    /// The instances of each provider. `start` picks the first, so that callers who stop early still spread out.
    pub fn providers(&self, capability: &CapabilityName, start: usize) -> impl Iterator<Item = &[Arc<Instance>]> {
        self.offers.get(capability).into_iter().flat_map(move |Offer { providers, .. }| {
            let (before, after) = providers.as_slice().split_at(start % providers.len());
            after.values().chain(before.values()).map(AsRef::as_ref)
        })
    }

    pub fn was_forgotten(&self, instance: InstanceId, lease_id: &str) -> bool {
        self.forgotten.get(&instance).is_some_and(|forgotten| forgotten == lease_id)
    }

    fn unindex(&mut self, agent: &AgentId, instances: &[Arc<Instance>]) {
        for (capability, _) in offers(instances) {
            if let Some(Offer { providers, verified, .. }) = self.offers.get_mut(capability) {
                verified.remove(agent);
                providers.swap_remove(agent);
                if providers.is_empty() {
                    self.offers.swap_remove(capability);
                }
            }
        }
    }
}

/// Each capability on offer, with the lease that offers it.
fn offers(instances: &[Arc<Instance>]) -> impl Iterator<Item = (&CapabilityName, &Lease)> {
    instances.iter().map(|instance| &instance.lease).flat_map(|lease| {
        let names = lease.manifest.capabilities.iter().map(|capability| &capability.name);
        names.filter(|name| lease.manifest.allow_scope.exposes(name)).map(move |name| (name, lease))
    })
}

impl Replica for Directory {
    fn apply(&mut self, entry: &Entry) {
        let Some((agent, id)) = parse_lease_key(entry.key()) else { return };
        let mut instances = self.agents.remove(&agent).unwrap_or_default().to_vec();
        self.unindex(&agent, &instances);
        instances.retain(|instance| instance.id != id);
        self.forgotten.remove(&id);
        match stored::decode::<Lease>(&entry.value) {
            Some(lease) if lease.presence == Presence::Forgotten => drop(self.forgotten.insert(id, lease.lease_id)),
            Some(lease) => {
                let expires_at = entry.expiry(lease.lasts.0);
                instances.push(Arc::new(Instance {
                    id,
                    lease,
                    revision: entry.revision,
                    expires_at,
                    schemas: Default::default(),
                    blurbs: Default::default(),
                }));
            }
            None => {}
        }
        let instances = Instances::from(instances);
        for (capability, lease) in offers(&instances) {
            let (providers, verified) = Default::default();
            let new_offer = || Offer { letters: letters(capability.as_str()), providers, verified };
            let offer = self.offers.entry(capability.clone()).or_insert_with(new_offer);
            offer.providers.insert(agent.clone(), instances.clone());
            if lease.is_verified() {
                offer.verified.insert(agent.clone());
            }
        }
        if !instances.is_empty() {
            self.agents.insert(agent, instances);
        }
    }
}
