//! What can go wrong at the broker, named by what the caller can do about it.

use async_nats::{RequestError, RequestErrorKind, jetstream};
use reach_schemas::{Error, ErrorCode};

#[derive(Clone, Debug, thiserror::Error)]
pub enum BusError {
    #[error("the connection to NATS is down")]
    Disconnected,
    #[error("NATS did not answer in time")]
    NoAnswer,
    #[error(
        "JetStream does not answer on this NATS server (is it started with -js, or is its cluster electing a leader?)"
    )]
    NoJetStream,
    #[error("someone else changed the entry first")]
    Conflict,
    #[error("NATS has no such entry")]
    Missing,
    #[error("it is larger than the NATS server's max_payload of {0} bytes")]
    TooLarge(usize),
    #[error("NATS has no storage left")]
    Full,
    #[error("the disk of NATS is full")]
    DiskFull,
    #[error("JetStream is not ready: {0}")]
    Unavailable(String),
    #[error("NATS refused: {0}")]
    Refused(String),
}

impl BusError {
    pub(super) fn from_request(error: &RequestError, max_payload: usize) -> Self {
        match error.kind() {
            RequestErrorKind::NoResponders => Self::NoJetStream,
            RequestErrorKind::MaxPayloadExceeded => Self::TooLarge(max_payload),
            RequestErrorKind::TimedOut => Self::NoAnswer,
            _ => Self::Refused(error.to_string()),
        }
    }
}

impl From<jetstream::Error> for BusError {
    fn from(error: jetstream::Error) -> Self {
        use jetstream::ErrorCode as Code;
        match error.error_code() {
            Code::STREAM_WRONG_LAST_SEQUENCE | Code::STREAM_WRONG_LAST_SEQUENCE_CONSTANT => Self::Conflict,
            Code::NO_MESSAGE_FOUND | Code::STREAM_NOT_FOUND | Code::CONSUMER_NOT_FOUND => Self::Missing,
            Code::ACCOUNT_RESOURCES_EXCEEDED
            | Code::INSUFFICIENT_RESOURCES
            | Code::STORAGE_RESOURCES_EXCEEDED
            | Code::STREAM_MAX_STREAM_BYTES_EXCEEDED => Self::Full,
            // The server has one code for several causes here, and tells them apart only in words.
            _ if error.to_string().contains("no space left") => Self::DiskFull,
            _ if ["maximum bytes", "insufficient storage"].iter().any(|words| error.to_string().contains(words)) => {
                Self::Full
            }
            Code::CLUSTER_NOT_AVAILABLE
            | Code::CLUSTER_INCOMPLETE
            | Code::CLUSTER_NOT_LEADER
            | Code::CLUSTER_NO_PEERS
            | Code::STREAM_OFFLINE => Self::Unavailable(error.to_string()),
            Code::JETSTREAM_NOT_ENABLED | Code::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => Self::NoJetStream,
            _ => Self::Refused(error.to_string()),
        }
    }
}

impl From<BusError> for Error {
    fn from(error: BusError) -> Self {
        match error {
            BusError::Full | BusError::DiskFull => ErrorCode::StorageFull.because(
                "The mesh's storage is full, so no new work is taken; nothing accepted is lost. \
                 Wait for old results to expire, or free disk space and raise --max-storage (for jobs, --max-job-storage).",
            ),
            BusError::TooLarge(_) => ErrorCode::TooLarge.because(format!("This cannot be stored: {error}.")),
            _ => {
                ErrorCode::BrokerUnavailable.because(format!("The broker is unavailable: {error}. Try again shortly."))
            }
        }
    }
}
