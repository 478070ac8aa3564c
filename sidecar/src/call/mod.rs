//! A call and its answer, as every layer sees them.

mod body;
mod buffer;
mod context;
mod payload;
mod reply;
mod schema;

use std::time::Duration;

pub use body::Body;
pub use buffer::Room;
pub use context::{Context, TraceParent};
pub use payload::Payload;
use reach_schemas::{AgentId, CapabilityName, ErrorCode, RequestId};
pub use reply::{agent_error, as_reply};
pub use schema::InputSchema;
use serde::{Deserialize, Serialize};

use crate::access::Sender;

/// What every entrance builds, and the router takes.
pub struct Call {
    pub target: Option<AgentId>,
    pub capability: Option<CapabilityName>,
    pub timeout: Option<Duration>,
    pub envelope: Envelope,
    pub payload: Payload,
}

/// What travels with the payload to whichever agent gets it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub sender: Sender,
    pub request_id: RequestId,
    pub content_type: Option<String>,
    pub context: Context,
}

/// What an agent answered, its own errors included.
pub struct Answer {
    pub head: AnswerHead,
    pub body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnswerHead {
    pub status: u16,
    pub content_type: Option<String>,
    pub retry_after: Option<String>,
}

impl AnswerHead {
    pub fn failure(&self) -> Option<ErrorCode> {
        (!(200..300).contains(&self.status)).then_some(ErrorCode::AgentError)
    }
}

impl Answer {
    /// Calls `report` with the failure, if any, once the whole answer has passed or broken off.
    pub fn finally(self, report: impl FnOnce(Option<ErrorCode>) + Send + 'static) -> Self {
        let failure = self.head.failure();
        Self { head: self.head, body: self.body.finally(move |broken| report(broken.or(failure))) }
    }
}

/// The longest header value that is carried between caller and agent.
pub const LONGEST_HEADER: usize = 512;

/// The most that an HTTP connection buffers, and so also the limit for all headers of a message together.
pub const HTTP_BUFFER: usize = 32 * 1024;
