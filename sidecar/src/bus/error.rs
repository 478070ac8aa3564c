//! What can go wrong at the broker, named by what the caller can do about it.

use async_nats::{RequestError, RequestErrorKind, jetstream};
use reach_schemas::{Delivered, Error, ErrorCode};

#[derive(Clone, Debug, thiserror::Error)]
pub enum BusError {
    #[error("the connection to NATS is down")]
    Disconnected,
    #[error("the connection to NATS broke before it answered")]
    Interrupted,
    #[error("NATS did not answer in time")]
    NoAnswer,
    #[error(
        "JetStream does not answer on this NATS server (is it started with -js, does it need --nats-domain, or is its cluster electing a leader?)"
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
    #[error("NATS has too few servers for that many replicas: {0}")]
    TooFewServers(String),
    #[error("NATS refused: {0}")]
    Refused(String),
}

impl BusError {
    /// Whether a write that ended so may have been stored all the same, or may still be.
    pub fn is_uncertain(&self) -> bool {
        matches!(self, Self::Interrupted | Self::NoAnswer | Self::Unavailable(_))
    }

    /// The error for the caller of a request that writes.
    pub fn after_write(self) -> Error {
        let delivered = if self.is_uncertain() { Delivered::Unknown } else { Delivered::No };
        Error::from(self).delivered(delivered)
    }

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
            Code::MAXIMUM_STREAMS_LIMIT => Self::Refused(format!("{error}: raise max_streams for the account")),
            Code::MAXIMUM_CONSUMERS_LIMIT => {
                Self::Refused(format!("{error}: raise max_consumers for the account and its streams"))
            }
            Code::STREAM_REPLICAS_NOT_SUPPORTED => Self::TooFewServers(error.to_string()),
            // A server that is only offline is named as that, and is worth waiting for.
            Code::CLUSTER_NO_PEERS if !error.to_string().contains("offline") => Self::TooFewServers(error.to_string()),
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
            BusError::Refused(_) | BusError::TooFewServers(_) => {
                ErrorCode::BrokerUnavailable.because(format!("{error}. The mesh's operator has to look at that."))
            }
            _ => {
                ErrorCode::BrokerUnavailable.because(format!("The broker is unavailable: {error}. Try again shortly."))
            }
        }
    }
}
