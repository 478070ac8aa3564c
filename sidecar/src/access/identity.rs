//! The holder of a request, and the name under which its call travels.

use reach_schemas::{AgentId, Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};

use crate::telemetry::Actor;

/// Who a request's token proves it comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Principal {
    Unverified,
    Agent(AgentId),
    Operator,
    /// Counts as an operator in requests that only read, and is refused in all others.
    Viewer,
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
            Self::Viewer => Err(Self::read_only()),
            _ => Ok(()),
        }
    }

    fn read_only() -> Error {
        ErrorCode::CallerNotAllowed.because("This is a viewer's token, which can read but not call or change anything.")
    }

    /// Who it counts as in a request that may change something, or that only reads.
    pub fn in_request(&self, only_reads: bool) -> Result<&Self> {
        match self {
            Self::Viewer if only_reads => Ok(&Self::Operator),
            Self::Viewer => Err(Self::read_only()),
            other => Ok(other),
        }
    }

    /// The sender of its calls, given a claim that [`Self::may_act_as`] has passed.
    pub fn sender(&self, claim: Option<AgentId>) -> Sender {
        match self {
            Self::Unverified => Sender { id: claim, trust: Trust::Unverified },
            Self::Agent(own) => Sender { id: Some(own.clone()), trust: Trust::Agent },
            Self::Operator => Sender { id: claim, trust: Trust::Operator },
            Self::Viewer => Sender { id: "viewer".parse().ok(), trust: Trust::Unverified },
        }
    }
}
