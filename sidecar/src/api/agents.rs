//! The registry's routes.

use reach_schemas::{
    AgentId, AgentView, Agents, AgentsQuery, DiscoverQuery, EntryKind, ErrorCode, HeartbeatQuery, LeaveQuery,
    MAX_MANIFEST, Manifest, Result,
};

use super::{
    Api,
    request::{Request, too_large},
    response::{self, Response},
};
use crate::{
    access::{Principal, Provenance},
    registry::Viewer,
    work::detached,
};

impl Api {
    pub(super) async fn register(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let body = request.body(MAX_MANIFEST, || too_large("The manifest", MAX_MANIFEST)).await?;
        let invalid = |cause| ErrorCode::BadManifest.because(format!("The manifest is not valid: {cause}"));
        let from = if request.peer.is_loopback { Provenance::Loopback } else { Provenance::Network };
        let document = self.hosting.complete_from_card(Manifest::parse_json(&body).map_err(invalid)?, from).await?;
        let manifest = Manifest::from_value(document).map_err(invalid)?;
        // In a task of its own, so that a registrant who hangs up leaves no lease without its instance.
        let (hosting, registrant) = (self.hosting.clone(), caller.clone());
        let registered = detached(async move { hosting.register(manifest, &registrant, from, None).await }).await?;
        self.log_event(EntryKind::Register, caller, Some(&registered.agent_id), None);
        Ok(response::json(&registered))
    }

    pub(super) async fn heartbeat(&self, id: &AgentId, request: &mut Request, caller: &Principal) -> Result<Response> {
        let HeartbeatQuery { lease_id } = request.query()?;
        Ok(response::json(&self.hosting.heartbeat(id, lease_id.as_deref(), caller).await?))
    }

    pub(super) async fn leave(&self, id: &AgentId, request: &mut Request, caller: &Principal) -> Result<Response> {
        let LeaveQuery { lease_id, forget } = request.query()?;
        if forget {
            if *caller == Principal::Unverified && self.tasks.has_verified_work(id).await? {
                return Err(ErrorCode::TokenRequired.because(format!(
                    "Tasks of callers with a token wait for \"{id}\", and forgetting it would fail them. \
                     Leave without `forget`, or ask an operator."
                )));
            }
            self.hosting.forget(id, lease_id.as_deref(), caller).await?;
            self.dispatcher.sweep(id).await?;
        } else {
            self.hosting.leave(id, lease_id.as_deref(), caller).await?;
        }
        self.log_event(if forget { EntryKind::Forget } else { EntryKind::Leave }, caller, Some(id), None);
        Ok(response::no_content())
    }

    pub(super) fn list_agents(&self, request: &Request, caller: &Principal) -> Result<Response> {
        let AgentsQuery { all } = request.query()?;
        let mut agents = self.as_viewer(caller, |viewer| self.registry.list(viewer, all));
        self.add_stats(&mut agents);
        Ok(response::json(&Agents { agents }))
    }

    pub(super) async fn show_agent(&self, id: &AgentId, caller: &Principal) -> Result<Response> {
        let mut agent = [self.agent_view(id, caller).await?];
        self.add_stats(&mut agent);
        Ok(response::json(&agent[0]))
    }

    pub(super) async fn agent_view(&self, id: &AgentId, caller: &Principal) -> Result<AgentView> {
        let show = || self.as_viewer(caller, |viewer| self.registry.show(id, viewer));
        if show().is_err() {
            self.registry.catch_up().await?;
        }
        show()
    }

    pub(super) async fn discover(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let (query, sender): (DiscoverQuery, _) = (request.query()?, caller.sender(None));
        let mut found = self.router.ranking.discover(&query, &sender);
        // The registration may be a moment old.
        if found.agents.is_empty() && self.registry.catch_up().await.is_ok() {
            found = self.router.ranking.discover(&query, &sender);
        }
        Ok(response::json(&found))
    }

    fn add_stats(&self, agents: &mut [AgentView]) {
        let directory = self.registry.directory();
        let scoreboard = self.router.ranking.scoreboard(&directory);
        agents.iter_mut().for_each(|agent| agent.stats = scoreboard.stats(&agent.agent_id, None));
    }

    fn as_viewer<T>(&self, caller: &Principal, look: impl FnOnce(&Viewer<'_>) -> T) -> T {
        look(&Viewer { sidecar: self.router.switchboard.id(), owns: &|id| self.tokens.authorize(caller, id).is_ok() })
    }
}
