//! Amounts of memory as users write them.

use std::{borrow::Cow, fmt, str::FromStr};

use bytesize::ByteSize;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{name::ParsedText, strict::quoted};

/// Bytes, written with a unit: `"80GB"` or `"512MiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A bare 80 is meant as gigabytes far more often than as bytes.
        let has_unit = text.trim_end().ends_with(char::is_alphabetic);
        let size =
            text.trim().parse::<ByteSize>().ok().filter(|size| has_unit && (1..1 << 60).contains(&size.as_u64()));
        let unclear = || format!("{} is not a size with a unit, such as \"80GB\" or \"512MiB\"", quoted(text));
        size.map(|size| Self(size.as_u64())).ok_or_else(unclear)
    }
}

impl fmt::Display for Size {
    /// Exactly, in the largest unit that divides it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1 << 30, "GiB"), (1_000_000_000, "GB"), (1 << 20, "MiB"), (1_000_000, "MB")];
        let (scale, unit) = units.into_iter().find(|(scale, _)| self.0.is_multiple_of(*scale)).unwrap_or((1, "B"));
        write!(f, "{}{unit}", self.0 / scale)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(ParsedText::new("size with a unit, such as \"80GB\""))
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"description": "A size with a unit, such as \"80GB\".", "type": "string"})
    }
}
