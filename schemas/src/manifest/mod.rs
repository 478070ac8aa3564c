//! What an agent says about itself.

mod forms;
mod scope;

use std::{collections::HashSet, num::NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use forms::describe_both_forms;
pub use scope::*;

use crate::{AgentId, CapabilityName, Seconds, strict};

/// The largest manifest, in bytes.
pub const MAX_MANIFEST: usize = 256 * 1024;

/// Leaves room, below the 128 levels that parsers take, for what a manifest is wrapped in.
const DEEPEST: usize = 100;

/// An agent's manifest in its full form. [`Manifest::from_json`] also reads the short form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(default = "schema_version")]
    pub schema_version: u32,
    pub agent: Agent,
    #[serde(default)]
    pub capabilities: Vec<Capability>,
    #[serde(default, skip_serializing_if = "AllowScope::is_open")]
    pub allow_scope: AllowScope,
    /// How long a lease lasts without renewal: 1 to 86,400 seconds.
    #[serde(default = "default_ttl")]
    pub ttl: Seconds,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Agent {
    /// Defaults to `name`.
    pub id: AgentId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The URL that calls are POSTed to. Under `reach run` it may be left out or be only a path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Box<Value>>,
    /// A URL or path. The sidecar renews the lease itself while a GET of it answers 2xx.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<String>,
    /// Sent to the agent as `Reach-Secret`, so that it can tell its sidecar from others who reach its port. Never shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    /// The URL of an A2A agent, or of its card. What the manifest leaves out is taken from the card.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub a2a_card: Option<String>,
    /// In a manifest file: the sidecar's variable that holds the bearer token for that agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub a2a_token_variable: Option<String>,
    /// How many calls one instance gets at a time. Further calls wait in a bounded line.
    #[serde(default = "default_concurrency")]
    pub max_concurrency: NonZeroU32,
    /// Whether a call may come back to this agent while it is on the chain.
    #[serde(default)]
    pub reentrant: bool,
    /// How long calls are retried while the agent cannot be reached.
    #[serde(default = "default_restart_grace")]
    pub restart_grace: Seconds,
    /// How long callers wait unless they say otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Seconds>,
    /// How long one run of a recorded call may take, unless its caller says otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_timeout: Option<Seconds>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Capability {
    pub name: CapabilityName,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// Describes the payload, in any form. Not enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Box<Value>>,
    /// Describes the reply, in any form. Not enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Box<Value>>,
    /// JSON Schema that a payload must meet before the agent is called.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_schema: Option<Box<Value>>,
    /// JSON Schema of the reply. Published, not enforced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Box<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_hint: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// A URL or path, in place of the agent's endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// In place of `allow_scope.callers`.
    #[serde(default, deserialize_with = "scope::list_not_null", skip_serializing_if = "Option::is_none")]
    pub callers: Option<Vec<CallerPattern>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_timeout: Option<Seconds>,
}

fn depth(value: &Value) -> usize {
    let deepest_child = match value {
        Value::Array(items) => items.iter().map(depth).max(),
        Value::Object(fields) => fields.values().map(depth).max(),
        _ => return 0,
    };
    1 + deepest_child.unwrap_or(0)
}

fn schema_version() -> u32 {
    1
}

fn default_ttl() -> Seconds {
    Seconds::new(300)
}

fn default_concurrency() -> NonZeroU32 {
    const { NonZeroU32::new(256).unwrap() }
}

fn default_restart_grace() -> Seconds {
    Seconds::new(15)
}

impl Manifest {
    /// Reads either form from JSON text.
    pub fn from_json(json: &[u8]) -> Result<Self, String> {
        Self::from_value(Self::parse_json(json)?)
    }

    /// The document for [`Self::from_value`].
    pub fn parse_json(json: &[u8]) -> Result<Value, String> {
        strict::from_json::<strict::UniqueKeys>(json).and_then(|_| strict::from_json(json))
    }

    /// Reads either form from a parsed document.
    pub fn from_value(document: Value) -> Result<Self, String> {
        if depth(&document) > DEEPEST {
            return Err(format!("it is nested more than {DEEPEST} levels deep"));
        }
        let manifest = forms::read(document)?;
        manifest.check()?;
        Ok(manifest)
    }

    pub fn capability(&self, name: &str) -> Option<&Capability> {
        self.capabilities.iter().find(|capability| capability.name.as_str() == name)
    }

    /// Whether it limits who may call, what, or how often.
    pub fn has_access_rule(&self) -> bool {
        !self.allow_scope.is_open() || self.capabilities.iter().any(|capability| capability.callers.is_some())
    }

    fn check(&self) -> Result<(), String> {
        if self.schema_version != schema_version() {
            return Err(format!("schema_version {} is not known: use 1", self.schema_version));
        }
        if !(Seconds::new(1)..=Seconds::new(86_400)).contains(&self.ttl) {
            return Err(format!("ttl must be 1 to 86400 seconds, not {}", self.ttl.0.as_secs_f64()));
        }
        let of_capabilities = self.capabilities.iter().flat_map(|each| [each.timeout, each.run_timeout]);
        if of_capabilities.chain([self.agent.timeout, self.agent.run_timeout]).flatten().any(|limit| limit.0.is_zero())
        {
            return Err("timeout and run_timeout must be more than 0".into());
        }
        let mut names = HashSet::new();
        if let Some(repeated) = self.capabilities.iter().find(|each| !names.insert(each.name.as_str())) {
            return Err(format!("capability \"{}\" is listed twice", repeated.name));
        }
        let mut exposed = self.allow_scope.capabilities.iter().flatten();
        if let Some(unknown) = exposed.find(|name| !names.contains(name.as_str())) {
            let hint = strict::nearest(unknown.as_str(), names).map(|name| format!(": did you mean \"{name}\"?"));
            return Err(format!(
                "allow_scope.capabilities names \"{unknown}\", which is not in capabilities{}",
                hint.unwrap_or_default()
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(document: Value) -> String {
        Manifest::from_value(document).unwrap_err()
    }

    #[test]
    fn both_forms_mean_the_same() {
        let short = json!({"name": "adder", "endpoint": "/x", "capabilities": ["add"], "reentrant": true});
        let full = json!({
            "agent": {"id": "adder", "name": "adder", "endpoint": "/x", "reentrant": true},
            "capabilities": [{"name": "add"}],
            "ttl": "5m",
        });
        assert_eq!(Manifest::from_value(short).unwrap(), Manifest::from_value(full).unwrap());
    }

    #[test]
    fn a_misspelt_field_names_the_nearest() {
        for (document, meant) in [
            (json!({"name": "a", "alow_scope": {}}), "\"allow_scope\""),
            (json!({"name": "a", "endpiont": "/"}), "\"endpoint\""),
            (json!({"agent": {"id": "a", "helth": "/"}}), "\"health\""),
            (json!({"name": "a", "allow_scope": {"caller": []}}), "\"callers\""),
            (json!({"name": "a", "capabilities": [{"name": "b", "inputschema": {}}]}), "\"input_schema\""),
            (json!({"name": "a", "capabilities": ["add"], "allow_scope": {"capabilities": ["ad"]}}), "\"add\""),
        ] {
            let message = refusal(document);
            assert!(message.contains(&format!("did you mean {meant}")), "{message}");
        }
    }

    #[test]
    fn an_unclear_allow_list_never_opens_the_agent() {
        assert!(refusal(json!({"name": "a", "allow_scope": {"callers": null}})).contains("callers"));
        assert!(refusal(json!({"name": "a", "allow_scope": {"callers": "b"}})).contains("callers"));
        assert!(refusal(json!({"name": "a", "allow_scope": []})).contains("allow_scope"));
        let twice = br#"{"name": "a", "allow_scope": {"callers": []}, "allow_scope": {}}"#;
        assert!(Manifest::from_json(twice).unwrap_err().contains("appears twice"));
    }

    #[test]
    fn limits_are_named() {
        assert!(refusal(json!({"name": "a", "ttl": 0})).contains("1 to 86400"));
        assert!(refusal(json!({"name": "a", "ttl": 86_401})).contains("1 to 86400"));
        assert!(refusal(json!({"name": "a", "capabilities": ["x", "x"]})).contains("twice"));
        assert!(refusal(json!({"name": "a", "schema_version": 2})).contains("schema_version"));
        assert!(refusal(json!({"capabilities": []})).contains("`id` or a `name`"));
    }
}
