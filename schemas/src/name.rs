//! Names that are checked once, at the edge, and are safe in headers and paths from then on.

use std::{borrow::Borrow, borrow::Cow, fmt, str::FromStr, sync::Arc};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::strict::quoted;

const NAME_PATTERN: &str = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}";

pub(crate) fn is_name(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    text.len() <= 128 && text.starts_with(|first: char| first.is_ascii_alphanumeric()) && text.bytes().all(allowed)
}

/// Any text as an id or a capability's name. Texts that lose letters keep apart by a hash.
pub fn as_name(text: &str) -> String {
    let is_kept = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    let words: Vec<_> = text.split(|letter| !is_kept(letter)).filter(|word| !word.is_empty()).collect();
    let name: String = words.join("-").trim_start_matches(['.', '_', '-']).chars().take(54).collect();
    match text.is_ascii() && text.len() <= 54 && !name.is_empty() {
        true => name,
        false => format!("{name}-{:08x}", crc32fast::hash(text.as_bytes())).trim_start_matches('-').into(),
    }
}

fn is_printable(text: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len()) && text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $noun:literal, $pattern:expr, $is_valid:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                if $is_valid(text) {
                    return Ok(Self(text.into()));
                }
                Err(format!("{} is not a valid {}: it must match {}", quoted(text), $noun, $pattern))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(ParsedText::new($noun))
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({"type": "string", "pattern": format!("^{}$", $pattern)})
            }
        }
    };
}

checked_text!(
    /// An agent's id. Case matters.
    AgentId, "agent id", NAME_PATTERN, is_name
);
checked_text!(
    /// The name of something an agent can do. Case matters.
    CapabilityName, "capability name", NAME_PATTERN, is_name
);
checked_text!(
    /// The name of a queue, worker, mount, profile or secret.
    Name, "name", NAME_PATTERN, is_name
);
checked_text!(
    /// A caller's key for one call.
    RequestId, "request id", "[ -~]{1,255}", |text| is_printable(text, 255)
);
checked_text!(
    /// Names a whole call tree.
    TraceId, "trace id", "[ -~]{1,128}", |text| is_printable(text, 128)
);
checked_text!(
    /// Several meshes on one NATS never see each other.
    MeshName, "mesh name", "[a-z0-9_-]{1,32}", |text: &str| {
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        (1..=32).contains(&text.len()) && text.bytes().all(allowed)
    }
);

impl Name {
    pub fn default_queue() -> Self {
        Self("default".into())
    }
}

macro_rules! from_bits {
    ($($name:ident),*) => {$(
        impl From<u128> for $name {
            /// The number as 32 hexadecimal digits.
            fn from(bits: u128) -> Self {
                Self(format!("{bits:032x}").into())
            }
        }
    )*};
}
from_bits!(RequestId, TraceId);

/// Deserializes text through `FromStr`, without an owned copy on the way.
pub(crate) struct ParsedText<T>(&'static str, std::marker::PhantomData<T>);

impl<T> ParsedText<T> {
    pub(crate) fn new(noun: &'static str) -> Self {
        Self(noun, std::marker::PhantomData)
    }
}

impl<T: FromStr<Err = String>> de::Visitor<'_> for ParsedText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "text (the {})", self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_follow_the_rule() {
        for good in ["a", "a.b", "A_b-9", &"x".repeat(128)] {
            assert!(good.parse::<AgentId>().is_ok(), "{good}");
        }
        for bad in ["", "*", ">", "a b", ".a", "é", "a\n", &"x".repeat(129)] {
            let message = bad.parse::<AgentId>().unwrap_err();
            assert!(message.contains(NAME_PATTERN), "{message}");
        }
    }
}
