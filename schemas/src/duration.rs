//! Durations as users write them.

use std::{borrow::Cow, fmt, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::strict::quoted;

/// A number of seconds, or text such as `"90s"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seconds(pub Duration);

impl Seconds {
    /// Far beyond any use, and small enough that adding it to a clock cannot overflow.
    const LONGEST: Duration = Duration::from_secs(366 * 86_400);

    pub const fn new(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// The duration to the millisecond, which is all that a reader of JSON needs.
    pub fn rounded(duration: Duration) -> Self {
        Self(Duration::from_millis((duration.as_secs_f64() * 1000.0).round() as u64))
    }

    fn checked(duration: Option<Duration>, written: impl fmt::Display) -> Result<Self, String> {
        duration.filter(|duration| *duration <= Self::LONGEST).map(Self).ok_or_else(|| {
            format!("{written} is not a duration: give seconds, from 0 to a year, or text such as \"90s\"")
        })
    }
}

impl FromStr for Seconds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = match text.trim().parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(text).ok(),
        };
        Self::checked(duration, quoted(text))
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(Self::rounded(self.0).0).fmt(f)
    }
}

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.subsec_nanos() {
            0 => serializer.serialize_u64(self.0.as_secs()),
            _ => serializer.serialize_f64(self.0.as_secs_f64()),
        }
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct NumberOrText;

        impl de::Visitor<'_> for NumberOrText {
            type Value = Seconds;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a number of seconds or text such as \"90s\"")
            }

            fn visit_f64<E: de::Error>(self, seconds: f64) -> Result<Seconds, E> {
                Seconds::checked(Duration::try_from_secs_f64(seconds).ok(), seconds).map_err(E::custom)
            }

            fn visit_u64<E: de::Error>(self, seconds: u64) -> Result<Seconds, E> {
                self.visit_f64(seconds as f64)
            }

            fn visit_i64<E: de::Error>(self, seconds: i64) -> Result<Seconds, E> {
                self.visit_f64(seconds as f64)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Seconds, E> {
                text.parse().map_err(E::custom)
            }
        }

        deserializer.deserialize_any(NumberOrText)
    }
}

impl JsonSchema for Seconds {
    fn schema_name() -> Cow<'static, str> {
        "Seconds".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "A number of seconds, or text such as \"90s\".",
            "type": ["number", "string"],
            "minimum": 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_text_agree() {
        for written in ["90", "90.0", "\"90\"", "\"90s\"", "\"1m 30s\"", "\"1.5m\""] {
            assert_eq!(serde_json::from_str::<Seconds>(written).unwrap(), Seconds::new(90), "{written}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for written in ["-1", "1e300", "\"soon\"", "\"NaN\"", "\"inf\"", "true"] {
            assert!(serde_json::from_str::<Seconds>(written).is_err(), "{written}");
        }
    }
}
