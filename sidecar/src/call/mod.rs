//! A call and its answer, as every layer sees them.

pub mod a2a;
mod body;
mod buffer;
mod context;
mod payload;
mod reply;
mod schema;

use std::time::Duration;

pub use body::Body;
pub use buffer::{ANSWERS, Budget, PAYLOADS, RESULTS, overloaded};
pub use context::{Context, TraceParent};
pub use payload::Payload;
use reach_schemas::{AgentId, CallerPattern, CapabilityName, EntryKind, ErrorCode, RequestId};
pub use reply::{agent_error, as_reply};
pub use schema::InputSchema;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    access::Sender,
    bus::ServerTime,
    telemetry::{Entry, Standing, spans},
};

/// What every entrance builds, and the router takes.
pub struct Call {
    pub target: Option<AgentId>,
    pub capability: Option<CapabilityName>,
    /// If given, no other agent may get it.
    pub providers: Option<Vec<CallerPattern>>,
    pub timeout: Option<Duration>,
    /// The timeout counts from here.
    pub received: Instant,
    /// Whether its caller can use the start of an answer before the end has come.
    pub takes_stream: bool,
    pub envelope: Envelope,
    pub payload: Payload,
}

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

impl Call {
    /// For the steps before an agent is chosen, whose manifest may give it another timeout.
    pub fn early_deadline(&self) -> Instant {
        self.received + self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }
}

/// What travels with the payload to whichever agent gets it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    /// Names this call within its tree. Never 0.
    pub call: u64,
    pub sender: Sender,
    pub request_id: RequestId,
    pub content_type: Option<String>,
    pub context: Context,
}

impl Envelope {
    pub fn new_call_id() -> u64 {
        rand::random::<u64>().max(1)
    }

    /// The id of the span of one attempt. The call's own span has the call's id.
    pub fn span_id(&self, attempt: u32) -> u64 {
        self.call.wrapping_add(attempt.into())
    }

    /// Where that span stands, or with attempt 0 the call's own. `None` unless it is to be recorded.
    pub fn span_place(&self, attempt: u32) -> Option<spans::Place> {
        (self.context.sampled && spans::is_on()).then(|| spans::Place {
            trace: self.context.trace_parent(0).trace,
            id: self.span_id(attempt),
            parent: if attempt == 0 { self.context.outer_span } else { Some(self.call) },
        })
    }

    /// What the envelope has to say in the call log.
    pub fn log_entry(&self, standing: Standing, started: ServerTime) -> Entry {
        Entry {
            kind: EntryKind::Call,
            started,
            took_micros: 0,
            trace_id: self.context.trace_id.clone(),
            call: self.call,
            parent: self.context.parent,
            sender: self.sender.actor(),
            agent: None,
            capability: None,
            standing,
            agent_status: None,
            task: None,
            setbacks: Vec::new(),
        }
    }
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
