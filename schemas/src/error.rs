//! The one shape that every error has.

use std::{fmt, ops};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{AgentId, ReplyEncoding, Seconds, TaskId, TraceId};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The family of an error, named by what the caller can do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ErrorType {
    #[serde(rename = "error.reachable")]
    Reachable,
    #[serde(rename = "error.timeout")]
    Timeout,
    #[serde(rename = "error.internal")]
    Internal,
    #[serde(rename = "error.loop")]
    Loop,
    #[serde(rename = "error.forbidden")]
    Forbidden,
    #[serde(rename = "error.invalid")]
    Invalid,
    #[serde(rename = "error.busy")]
    Busy,
    #[serde(rename = "error.cancelled")]
    Cancelled,
}

// Stored records hold a code's position, so a new one goes at the end.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ErrorCode {
    AgentNotFound,
    NoProvider,
    AgentExpired,
    AgentUnreachable,
    BrokerUnavailable,
    DeadlineExceeded,
    AgentError,
    ConnectionLost,
    ResultLost,
    LoopDetected,
    TooManyHops,
    CallBudgetSpent,
    TokenRequired,
    BadToken,
    CallerNotAllowed,
    EndpointNotAllowed,
    OriginNotAllowed,
    BadRequest,
    BadManifest,
    CapabilityRequired,
    NotFound,
    MethodNotAllowed,
    RequestIdConflict,
    TooLarge,
    PayloadInvalid,
    Overloaded,
    RateLimited,
    StorageFull,
    Cancelled,
    JobFailed,
}

impl ErrorCode {
    /// The error's type and HTTP status.
    pub fn class(self) -> (ErrorType, u16) {
        use ErrorType as T;
        match self {
            Self::AgentNotFound | Self::NoProvider => (T::Reachable, 404),
            Self::AgentExpired => (T::Reachable, 410),
            Self::AgentUnreachable | Self::BrokerUnavailable => (T::Reachable, 503),
            Self::DeadlineExceeded => (T::Timeout, 504),
            Self::AgentError | Self::ConnectionLost | Self::ResultLost | Self::JobFailed => (T::Internal, 502),
            Self::LoopDetected | Self::TooManyHops | Self::CallBudgetSpent => (T::Loop, 508),
            Self::TokenRequired | Self::BadToken => (T::Forbidden, 401),
            Self::CallerNotAllowed | Self::EndpointNotAllowed | Self::OriginNotAllowed => (T::Forbidden, 403),
            Self::BadRequest | Self::BadManifest | Self::CapabilityRequired => (T::Invalid, 400),
            Self::NotFound => (T::Invalid, 404),
            Self::MethodNotAllowed => (T::Invalid, 405),
            Self::RequestIdConflict => (T::Invalid, 409),
            Self::TooLarge => (T::Invalid, 413),
            Self::PayloadInvalid => (T::Invalid, 422),
            Self::Overloaded | Self::RateLimited => (T::Busy, 429),
            Self::StorageFull => (T::Busy, 507),
            Self::Cancelled => (T::Cancelled, 409),
        }
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// An error of this code about a call that reached no agent.
    pub fn because(self, message: impl Into<String>) -> Error {
        let (kind, status) = self.class();
        Error(Box::new(ErrorBody {
            kind,
            code: self,
            message: message.into(),
            retryable: matches!(status, 429 | 503 | 504 | 507),
            delivered: Delivered::No,
            facts: Facts::default(),
        }))
    }
}

/// Whether an agent got the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Delivered {
    No,
    Yes,
    Unknown,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorBody {
    #[serde(rename = "type")]
    pub kind: ErrorType,
    pub code: ErrorCode,
    /// The cause and the next step.
    pub message: String,
    /// Whether sending the same request again is both safe and worth trying.
    pub retryable: bool,
    pub delivered: Delivered,
    #[serde(flatten)]
    pub facts: Facts,
}

/// What is known about the case, beyond its code.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Facts {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<TraceId>,
    /// The record of a recorded call, which goes on after a timeout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_id: Option<TaskId>,
    /// The error is the stored result of an earlier call with the same `request_id`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replayed: Option<bool>,
    /// The agent that the call was last sent to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentId>,
    /// How many times delivery was tried.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
    /// The agents on the call chain, ending with the one that was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chain: Option<Vec<AgentId>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<Seconds>,
    /// The HTTP status of the agent's own error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_status: Option<u16>,
    /// The body of the agent's own error, in the form of a `reply`.
    #[serde(default, deserialize_with = "crate::call::present", skip_serializing_if = "Option::is_none")]
    pub agent_reply: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_reply_encoding: Option<ReplyEncoding>,
}

/// Boxed, so that results stay small on the path where nothing fails.
#[derive(Clone, Debug, Serialize)]
pub struct Error(Box<ErrorBody>);

impl Error {
    /// Marks the call as perhaps delivered, after which a repeat could run it twice.
    pub fn delivered(mut self, delivered: Delivered) -> Self {
        self.delivered = delivered;
        self.retryable &= delivered == Delivered::No;
        self
    }

    pub fn with(mut self, add: impl FnOnce(&mut Facts)) -> Self {
        add(&mut self.facts);
        self
    }

    pub fn status(&self) -> u16 {
        self.code.class().1
    }
}

impl<'de> Deserialize<'de> for Error {
    /// In two passes, since `flatten` cannot keep `agent_reply` untouched.
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Core {
            code: ErrorCode,
            message: String,
            retryable: bool,
            delivered: Delivered,
        }

        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Core { code, message, retryable, delivered } =
            serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        let facts = serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        Ok(Self(Box::new(ErrorBody { kind: code.class().0, code, message, retryable, delivered, facts })))
    }
}

impl ops::Deref for Error {
    type Target = ErrorBody;

    fn deref(&self) -> &ErrorBody {
        &self.0
    }
}

impl ops::DerefMut for Error {
    fn deref_mut(&mut self) -> &mut ErrorBody {
        &mut self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.code.as_str())
    }
}

impl std::error::Error for Error {}
