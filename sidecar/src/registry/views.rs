//! Agents as the API shows them, before the ranking adds their figures.

use std::sync::Arc;

use reach_schemas::{AgentId, AgentState, AgentView, AllowScope, InstanceView, Manifest, Result, Seconds};

use super::{Directory, Instance, Registry, absent};
use crate::bus::SidecarId;

/// Who is looking, and from where.
pub struct Viewer<'a> {
    pub sidecar: SidecarId,
    /// Whether the viewer may change this agent, and so see its rules and local endpoints.
    pub owns: &'a (dyn Fn(&AgentId) -> bool + Sync),
}

impl Registry {
    pub fn list(&self, viewer: &Viewer<'_>, with_expired: bool) -> Vec<AgentView> {
        let directory = self.directory();
        let views = directory.agents().filter_map(|instances| self.view(&directory, instances, viewer));
        let mut views: Vec<_> = views.filter(|view| with_expired || view.state != AgentState::Expired).collect();
        views.sort_by(|a, b| a.agent_id.cmp(&b.agent_id));
        views
    }

    pub fn show(&self, agent: &AgentId, viewer: &Viewer<'_>) -> Result<AgentView> {
        let directory = self.directory();
        let view = self
            .view(&directory, directory.instances_of(agent), viewer)
            .filter(|view| view.state != AgentState::Expired);
        view.ok_or_else(|| absent(&directory, agent))
    }

    pub fn count_by_state(&self) -> Vec<(&'static str, usize)> {
        use AgentState::*;
        let now = self.now();
        let best = |instances: &[Arc<Instance>]| instances.iter().map(|instance| instance.state(now)).min();
        let states: Vec<_> = self.directory().agents().filter_map(best).collect();
        let count = |wanted: AgentState| (wanted.into(), states.iter().filter(|state| **state == wanted).count());
        [Live, Unreachable, Restarting, Expired].map(count).into()
    }

    fn view(&self, directory: &Directory, instances: &[Arc<Instance>], viewer: &Viewer<'_>) -> Option<AgentView> {
        let now = self.now();
        let best = instances.iter().min_by_key(|instance| (instance.state(now), u64::MAX - instance.revision))?;
        let owned = (viewer.owns)(best.agent());
        let in_force = instances.iter().filter(|instance| instance.state(now) != AgentState::Expired);
        let instances = in_force.map(|instance| {
            let local = instance.lease.sidecar == viewer.sidecar;
            InstanceView {
                instance_id: instance.id.to_string(),
                state: instance.state(now),
                expires_in: Seconds::rounded(instance.expires_at - now),
                local,
                endpoint: instance.manifest().agent.endpoint.clone().filter(|_| local && owned),
            }
        });
        let protected = self.tokens.is_protected(best.agent());
        let is_a_reserved_name = best.agent().as_str().parse().is_ok_and(|name| self.is_reserved(directory, &name));
        Some(AgentView {
            protected,
            shadowed: is_a_reserved_name && !protected,
            agent_id: best.agent().clone(),
            state: best.state(now),
            manifest: public_manifest(best.manifest(), owned),
            instances: instances.collect(),
            stats: Default::default(),
        })
    }
}

fn public_manifest(manifest: &Manifest, with_rules: bool) -> Manifest {
    let mut public = manifest.clone();
    (public.agent.endpoint, public.agent.health, public.agent.secret) = (None, None, None);
    (public.agent.a2a_card, public.agent.a2a_token_variable) = (None, None);
    public.capabilities.retain(|capability| with_rules || manifest.allow_scope.exposes(&capability.name));
    for capability in &mut public.capabilities {
        capability.endpoint = None;
        capability.callers.take_if(|_| !with_rules);
    }
    if !with_rules {
        public.allow_scope = AllowScope::default();
    }
    public
}
