//! The two forms of stored values. Each starts with its version.
//!
//! What is written rarely is a JSON object whose first field is `v`. What is written for every call is packed: one
//! byte, then postcard, in which the order of fields and variants is the format.

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const VERSION: u32 = 1;
pub const PACKED_VERSION: u8 = 1;

pub fn pack(value: &impl Serialize) -> Bytes {
    let size = postcard::experimental::serialized_size(value).expect("our types serialize");
    let mut packed = Vec::with_capacity(1 + size);
    packed.push(PACKED_VERSION);
    postcard::to_io(value, &mut packed).expect("our types serialize");
    packed.into()
}

pub fn unpack<T: DeserializeOwned>(packed: &[u8]) -> Option<T> {
    postcard::from_bytes(packed.strip_prefix(&[PACKED_VERSION])?).ok()
}

pub fn encode(value: &impl Serialize) -> Bytes {
    #[derive(Serialize)]
    struct Versioned<T> {
        v: u32,
        #[serde(flatten)]
        value: T,
    }

    to_json(&Versioned { v: VERSION, value }).into()
}

/// `None` for a deleted value, and with a warning for one that this release cannot read.
pub fn decode<'a, T: Deserialize<'a>>(stored: &'a [u8]) -> Option<T> {
    if stored.is_empty() {
        return None;
    }
    let known = stored.strip_prefix(b"{\"v\":").is_some_and(|rest| rest.starts_with(&[b'0' + VERSION as u8, b',']));
    let value = known.then(|| serde_json::from_slice(stored).ok()).flatten();
    if value.is_none() {
        tracing::warn!(kind = std::any::type_name::<T>(), "skipped a stored value: was it written by a newer release?");
    }
    value
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut json = Vec::with_capacity(256);
    write_json(&mut json, value);
    json
}

/// Appends the JSON of one of our own types. They have text keys and no fallible fields, so this cannot fail.
pub fn write_json(json: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(json, value).expect("our types serialize");
}
