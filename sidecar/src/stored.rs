//! The form of stored values: a JSON object whose first field, `v`, is the format's version.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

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
