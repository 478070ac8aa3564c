//! The holder of a request, and the name under which its call travels.

use reach_schemas::{AgentId, ErrorCode, Result};
use serde::{Deserialize, Serialize};

use crate::telemetry::Actor;

/// Who a request's token proves it comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Principal {
    Unverified,
    Agent(AgentId),
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Trust {
    Unverified,
    Agent,
    Operator,
}

/// Who a call is from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sender {
    pub id: Option<AgentId>,
    pub trust: Trust,
}

impl Sender {
    pub fn name(&self) -> &str {
        match (&self.id, self.trust) {
            (Some(id), _) => id.as_str(),
            (None, Trust::Operator) => "operator",
            (None, _) => "anonymous",
        }
    }

    pub fn actor(&self) -> Actor {
        Actor { id: self.id.clone(), is_verified: self.is_verified() }
    }

    pub fn is_verified(&self) -> bool {
        self.trust != Trust::Unverified
    }
}

impl Principal {
    /// Whether it may speak as, register, renew or remove `id`.
    pub fn may_act_as(&self, id: &AgentId, is_protected: bool) -> Result<()> {
        match self {
            Self::Agent(own) if own != id => Err(ErrorCode::CallerNotAllowed
                .because(format!("This token belongs to \"{own}\" and cannot act as \"{id}\". Use that agent's own token."))),
            Self::Unverified if is_protected => Err(ErrorCode::TokenRequired.because(format!(
                "The id \"{id}\" is protected. Send its token as `Authorization: Bearer …`; `reach token {id}` prints one."
            ))),
            _ => Ok(()),
        }
    }

    /// The sender of its calls, given a claim that [`Self::may_act_as`] has passed.
    pub fn sender(&self, claim: Option<AgentId>) -> Sender {
        match self {
            Self::Unverified => Sender { id: claim, trust: Trust::Unverified },
            Self::Agent(own) => Sender { id: Some(own.clone()), trust: Trust::Agent },
            Self::Operator => Sender { id: claim, trust: Trust::Operator },
        }
    }
}
