//! The registry's routes.

use reach_schemas::{
    AgentId, Agents, AgentsQuery, DiscoverQuery, ErrorCode, HeartbeatQuery, LeaveQuery, MAX_MANIFEST, Manifest, Result,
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
        let manifest = Manifest::from_json(&body)
            .map_err(|cause| ErrorCode::BadManifest.because(format!("The manifest is not valid: {cause}")))?;
        let from = if request.from_loopback { Provenance::Loopback } else { Provenance::Network };
        // In a task of its own, so that a registrant who hangs up leaves no lease without its instance.
        let (hosting, caller) = (self.hosting.clone(), caller.clone());
        let registered = detached(async move { hosting.register(manifest, &caller, from).await }).await?;
        Ok(response::json(&registered))
    }

    pub(super) async fn heartbeat(&self, id: &AgentId, request: &mut Request, caller: &Principal) -> Result<Response> {
        let HeartbeatQuery { lease_id } = request.query()?;
        Ok(response::json(&self.hosting.heartbeat(id, lease_id.as_deref(), caller).await?))
    }

    pub(super) async fn leave(&self, id: &AgentId, request: &mut Request, caller: &Principal) -> Result<Response> {
        match request.query()? {
            LeaveQuery { lease_id, forget: true } => {
                self.hosting.forget(id, lease_id.as_deref(), caller).await?;
                self.dispatcher.sweep(id).await?;
            }
            LeaveQuery { lease_id, forget: false } => self.hosting.leave(id, lease_id.as_deref(), caller).await?,
        }
        Ok(response::no_content())
    }

    pub(super) fn list_agents(&self, request: &Request, caller: &Principal) -> Result<Response> {
        let AgentsQuery { all } = request.query()?;
        Ok(response::json(&Agents { agents: self.as_viewer(caller, |viewer| self.registry.list(viewer, all)) }))
    }

    pub(super) async fn show_agent(&self, id: &AgentId, caller: &Principal) -> Result<Response> {
        let show = || self.as_viewer(caller, |viewer| self.registry.show(id, viewer));
        if show().is_err() {
            self.registry.catch_up().await?;
        }
        Ok(response::json(&show()?))
    }

    pub(super) async fn discover(&self, request: &mut Request, caller: &Principal) -> Result<Response> {
        let (query, sender): (DiscoverQuery, _) = (request.query()?, caller.sender(None));
        let mut found = self.registry.discover(&query, &sender);
        // The registration may be a moment old.
        if found.agents.is_empty() && self.registry.catch_up().await.is_ok() {
            found = self.registry.discover(&query, &sender);
        }
        Ok(response::json(&found))
    }

    fn as_viewer<T>(&self, caller: &Principal, look: impl FnOnce(&Viewer<'_>) -> T) -> T {
        look(&Viewer { sidecar: self.router.switchboard.id(), owns: &|id| self.tokens.authorize(caller, id).is_ok() })
    }
}
