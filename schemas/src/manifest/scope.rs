//! Who may call an agent, for what, and how often.

use std::{num::NonZeroU32, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{AgentId, CapabilityName, Seconds, name::is_name, strict::quoted};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AllowScope {
    /// Left out, anyone may call; empty, no one. Only verified callers pass a list.
    #[serde(default, deserialize_with = "list_not_null", skip_serializing_if = "Option::is_none")]
    pub callers: Option<Vec<CallerPattern>>,
    /// The capabilities on offer. The others are hidden.
    #[serde(default, deserialize_with = "list_not_null", skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<Vec<CapabilityName>>,
    /// For each caller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
}

impl AllowScope {
    pub fn is_open(&self) -> bool {
        *self == Self::default()
    }

    pub fn exposes(&self, capability: &CapabilityName) -> bool {
        self.capabilities.as_ref().is_none_or(|exposed| exposed.contains(capability))
    }
}

/// In YAML, a list whose entries are all commented out is null. That must not mean "anyone".
pub(super) fn list_not_null<'de, D, T>(field: D) -> Result<Option<Vec<T>>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    let unclear = || de::Error::custom("the list has no value: write [] for none, or leave the field out for all");
    Option::deserialize(field)?.map(Some).ok_or_else(unclear)
}

/// An agent's id, a prefix such as `team-a-*`, or `*` for any verified caller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct CallerPattern(String);

impl CallerPattern {
    pub fn matches(&self, caller: &AgentId) -> bool {
        match self.0.strip_suffix('*') {
            Some(prefix) => caller.as_str().starts_with(prefix),
            None => caller.as_str() == self.0,
        }
    }
}

impl TryFrom<String> for CallerPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text == "*" || is_name(text.strip_suffix('*').unwrap_or(&text)) {
            return Ok(Self(text));
        }
        Err(format!("{} is not an agent id, a prefix such as \"team-a-*\", or \"*\"", quoted(&text)))
    }
}

impl std::str::FromStr for CallerPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
    }
}

impl std::fmt::Display for CallerPattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Calls in a period, such as `"100/min"` or `"5/10s"`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct RateLimit {
    pub calls: NonZeroU32,
    pub period: Duration,
    written: String,
}

impl TryFrom<String> for RateLimit {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let parsed = written.split_once('/').and_then(|(calls, period)| {
            let period = period.trim();
            let Seconds(period) = period.parse().or_else(|_| format!("1{period}").parse()).ok()?;
            Some((calls.trim().parse().ok()?, period)).filter(|_| !period.is_zero())
        });
        match parsed {
            Some((calls, period)) => Ok(Self { calls, period, written }),
            None => Err(format!("{} is not a rate such as \"100/min\" or \"5/10s\"", quoted(&written))),
        }
    }
}

impl From<RateLimit> for String {
    fn from(limit: RateLimit) -> Self {
        limit.written
    }
}

impl std::fmt::Display for RateLimit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_ids_and_prefixes() {
        let matches = |pattern: &str, id: &str| {
            CallerPattern::try_from(pattern.to_owned()).unwrap().matches(&id.parse().unwrap())
        };
        assert!(matches("a", "a") && matches("team-*", "team-x") && matches("*", "b"));
        assert!(!matches("a", "ab") && !matches("a", "A") && !matches("team-*", "teamx"));
        assert!(CallerPattern::try_from("*-a".to_owned()).is_err());
    }

    #[test]
    fn rates_take_a_unit_or_a_duration() {
        for (written, calls, seconds) in [("100/min", 100, 60), ("5 / 10s", 5, 10), ("1/s", 1, 1), ("2/hour", 2, 3600)]
        {
            let limit = RateLimit::try_from(written.to_owned()).unwrap();
            assert_eq!((limit.calls.get(), limit.period.as_secs()), (calls, seconds));
        }
        for bad in ["100", "0/min", "x/min", "5/0s", "5/fortnight"] {
            assert!(RateLimit::try_from(bad.to_owned()).is_err(), "{bad}");
        }
    }
}
