//! A manifest as an agent card.

use a2a::{
    AgentCapabilities, AgentCard, AgentInterface, AgentSkill, HttpAuthSecurityScheme, SecurityScheme,
    TRANSPORT_PROTOCOL_JSONRPC,
};
use http::{HeaderName, header};
use reach_schemas::{AgentId, Capability, Manifest, Result};

use crate::{
    access::Principal,
    api::{
        Api,
        request::Request,
        response::{self, Response},
    },
};

fn skill(capability: Capability) -> AgentSkill {
    let name = capability.name.to_string();
    let takes =
        capability.input_schema.map(|schema| format!("\nIt takes one data part with this JSON Schema: {schema}"));
    AgentSkill {
        description: capability.description.unwrap_or(name.clone()) + &takes.unwrap_or_default(),
        tags: if capability.tags.is_empty() { vec![name.clone()] } else { capability.tags },
        id: name.clone(),
        name,
        examples: None,
        input_modes: None,
        output_modes: None,
        security_requirements: None,
    }
}

impl Api {
    /// It shows what `GET /v1/agents/{id}` would.
    pub(in crate::api) async fn a2a_card(
        &self,
        id: &AgentId,
        request: &Request,
        caller: &Principal,
    ) -> Result<Response> {
        let Manifest { agent, capabilities, .. } = self.agent_view(id, caller).await?.manifest;
        let is_behind_tls = request.peer.uses_tls
            || request.header(const { HeaderName::from_static("x-forwarded-proto") })? == Some("https");
        let url = format!(
            "http{}://{}/a2a/{id}",
            if is_behind_tls { "s" } else { "" },
            request.header(header::HOST)?.unwrap_or("localhost")
        );
        let bearer = SecurityScheme::HttpAuth(HttpAuthSecurityScheme {
            scheme: "Bearer".into(),
            description: None,
            bearer_format: None,
        });
        let modes = || ["text/plain", "application/json", "*/*"].map(String::from).into();
        Ok(response::json(&AgentCard {
            name: agent.name.unwrap_or(id.to_string()),
            description: agent.description.unwrap_or(format!("The agent {id}")),
            version: agent
                .metadata
                .and_then(|metadata| Some(metadata.get("version")?.as_str()?.into()))
                .unwrap_or("1".into()),
            supported_interfaces: vec![AgentInterface::new(url, TRANSPORT_PROTOCOL_JSONRPC)],
            capabilities: AgentCapabilities {
                streaming: Some(true),
                push_notifications: Some(false),
                extensions: None,
                extended_agent_card: None,
            },
            default_input_modes: modes(),
            default_output_modes: modes(),
            skills: capabilities.into_iter().map(skill).collect(),
            provider: None,
            documentation_url: None,
            icon_url: None,
            security_schemes: Some([("token".into(), bearer)].into()),
            security_requirements: Some(vec![[("token".into(), Vec::new())].into()]),
            signatures: None,
        }))
    }
}
