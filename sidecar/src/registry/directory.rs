//! Every lease of the mesh, by agent and by capability.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexSet;
use reach_schemas::{AgentId, CapabilityName};

use super::{Instance, InstanceId, Lease, Presence, parse_lease_key};
use crate::{
    bus::{Entry, Replica},
    stored,
};

#[derive(Default)]
pub struct Directory {
    agents: HashMap<AgentId, Vec<Arc<Instance>>>,
    /// Agents with an instance that offers the capability, in whatever state.
    providers: HashMap<CapabilityName, IndexSet<AgentId>>,
    /// The id of the lease that was forgotten, by instance.
    forgotten: HashMap<InstanceId, String>,
}

impl Directory {
    pub fn instances_of(&self, agent: &AgentId) -> &[Arc<Instance>] {
        self.agents.get(agent).map_or(&[], Vec::as_slice)
    }

    pub fn instance(&self, agent: &AgentId, id: InstanceId) -> Option<&Arc<Instance>> {
        self.instances_of(agent).iter().find(|instance| instance.id == id)
    }

    /// The instances of each agent; never an empty list.
    pub fn agents(&self) -> impl Iterator<Item = &[Arc<Instance>]> {
        self.agents.values().map(Vec::as_slice)
    }

    pub fn capabilities(&self) -> impl Iterator<Item = &CapabilityName> {
        self.providers.keys()
    }

    /// The instances of each provider. `start` picks the first, so that callers who stop early still spread out.
    pub fn providers(&self, capability: &CapabilityName, start: usize) -> impl Iterator<Item = &[Arc<Instance>]> {
        let rotated = self.providers.get(capability).into_iter().flat_map(move |agents| {
            let (before, after) = agents.as_slice().split_at(start % agents.len());
            after.iter().chain(before)
        });
        rotated.map(|agent| self.instances_of(agent))
    }

    pub fn was_forgotten(&self, instance: InstanceId, lease_id: &str) -> bool {
        self.forgotten.get(&instance).is_some_and(|forgotten| forgotten == lease_id)
    }

    fn unindex(&mut self, agent: &AgentId, instances: &[Arc<Instance>]) {
        for capability in offers(instances) {
            if let Some(agents) = self.providers.get_mut(capability) {
                agents.swap_remove(agent);
                if agents.is_empty() {
                    self.providers.remove(capability);
                }
            }
        }
    }
}

fn offers(instances: &[Arc<Instance>]) -> impl Iterator<Item = &CapabilityName> {
    instances.iter().map(|instance| instance.manifest()).flat_map(|manifest| {
        manifest
            .capabilities
            .iter()
            .map(|capability| &capability.name)
            .filter(|name| manifest.allow_scope.exposes(name))
    })
}

impl Replica for Directory {
    fn apply(&mut self, entry: &Entry) {
        let Some((agent, id)) = parse_lease_key(entry.key()) else { return };
        let mut instances = self.agents.remove(&agent).unwrap_or_default();
        self.unindex(&agent, &instances);
        instances.retain(|instance| instance.id != id);
        self.forgotten.remove(&id);
        match stored::decode::<Lease>(&entry.value) {
            Some(lease) if lease.presence == Presence::Forgotten => drop(self.forgotten.insert(id, lease.lease_id)),
            Some(lease) => {
                let expires_at = entry.expiry(lease.lasts.0);
                instances.reserve_exact(1);
                instances.push(Arc::new(Instance {
                    id,
                    lease,
                    revision: entry.revision,
                    expires_at,
                    schemas: Default::default(),
                }));
            }
            None => {}
        }
        for capability in offers(&instances) {
            self.providers.entry(capability.clone()).or_default().insert(agent.clone());
        }
        if !instances.is_empty() {
            self.agents.insert(agent, instances);
        }
    }
}
