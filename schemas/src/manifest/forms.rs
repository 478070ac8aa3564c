//! The short ways to write a manifest, each rewritten into the full form.

use serde_json::{Map, Value, json};

use super::Manifest;
use crate::strict;

/// The fields that the short form has at its top level, and the full form under `agent`.
const AGENT_FIELDS: [&str; 15] = [
    "id",
    "name",
    "endpoint",
    "description",
    "tags",
    "metadata",
    "health",
    "secret",
    "a2a_card",
    "a2a_token_variable",
    "max_concurrency",
    "reentrant",
    "restart_grace",
    "timeout",
    "run_timeout",
];

pub(super) fn read(document: Value) -> Result<Manifest, String> {
    let Value::Object(mut top) = document else {
        return Err("a manifest is an object, such as {\"name\": \"adder\", \"capabilities\": [\"add\"]}".into());
    };
    if !top.contains_key("agent") {
        let agent = AGENT_FIELDS.iter().filter_map(|field| top.shift_remove_entry(*field)).collect();
        // Last, so that a misspelt `name` or `agent` is reported as that and not as a missing id.
        top.insert("agent".into(), Value::Object(agent));
    } else if let Some(misplaced) = AGENT_FIELDS.iter().find(|field| top.contains_key(**field)) {
        return Err(format!("\"{misplaced}\" belongs inside \"agent\""));
    }
    if let Some(Value::Object(agent)) = top.get_mut("agent")
        && let (None, Some(name)) = (agent.get("id"), agent.get("name"))
    {
        agent.insert("id".into(), name.clone());
    }
    if let Some(Value::Array(capabilities)) = top.get_mut("capabilities") {
        for capability in capabilities.iter_mut().filter(|capability| !capability.is_object()) {
            *capability = json!({"name": capability});
        }
    }
    // serde would take a list for the fields in order, and so `[]` for "no rules".
    if top.get("allow_scope").is_some_and(|scope| !scope.is_object()) {
        return Err("allow_scope must be an object, such as {\"callers\": [\"team-a-*\"]}".into());
    }
    strict::parse_knowing(Value::Object(top), &AGENT_FIELDS)
        .map_err(|cause| cause.replace("missing field `id`", "give the agent an `id` or a `name`"))
}

/// The JSON Schema of all that [`read`] accepts, made from the definitions of the full form.
pub(crate) fn describe_both_forms(definitions: &Map<String, Value>) -> Value {
    let named = json!([{"required": ["id"]}, {"required": ["name"]}, {"required": ["a2a_card"]}]);
    let mut agent = definitions["Agent"].clone();
    agent["required"] = json!([]);
    agent["anyOf"] = named;

    let mut full = definitions["Manifest"].clone();
    let capability = &mut full["properties"]["capabilities"]["items"];
    *capability = json!({"anyOf": [definitions["CapabilityName"], capability]});
    full["properties"]["agent"] = agent.clone();
    full["description"] = "The full form.".into();

    let mut short = agent;
    short["description"] = "The short form: the agent's fields at the top level.".into();
    for (field, schema) in full["properties"].as_object().into_iter().flatten().filter(|(field, _)| *field != "agent") {
        short["properties"][field] = schema.clone();
    }
    json!({"anyOf": [full, short]})
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_short_form_has_every_field_of_an_agent() {
        let schema = schemars::schema_for!(crate::Agent).to_value();
        let mut fields: Vec<_> = schema["properties"].as_object().unwrap().keys().collect();
        let mut listed = super::AGENT_FIELDS;
        fields.sort();
        listed.sort();
        assert_eq!(fields, listed);
    }
}
