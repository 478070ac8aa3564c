//! A capability in the form that searches read.

use reach_schemas::{Agent, Capability};
use serde_json::Value;

pub struct Blurb {
    /// Names, descriptions, tags and fields, in lower case.
    pub text: Box<str>,
    pub letters: u64,
    pub fields: Vec<String>,
}

/// A bit for each letter or digit in `name`, whatever its case.
pub fn letters(name: &str) -> u64 {
    name.chars().filter_map(|character| character.to_digit(36)).fold(0, |bits, digit| bits | 1 << digit)
}

impl Blurb {
    pub fn of(agent: &Agent, capability: &Capability) -> Self {
        let Capability { name, description, input, output, input_schema, output_schema, tags, .. } = capability;
        let (mut fields, mut prose) = (Vec::new(), Vec::new());
        [input, output, input_schema, output_schema]
            .into_iter()
            .flatten()
            .for_each(|shape| gather(shape, "description", &mut fields, &mut prose));
        let written = [description, &agent.description, &agent.name]
            .into_iter()
            .flatten()
            .chain(tags)
            .chain(&agent.tags)
            .chain(&fields);
        let pieces: Vec<_> = written.map(String::as_str).chain([name.as_str()]).chain(prose).collect();
        let text = pieces.join("\n").to_lowercase();
        Self { letters: letters(&text), text: text.into(), fields }
    }
}

/// Collects the field names and the descriptions in `value`, which stands under `key`.
fn gather<'v>(value: &'v Value, key: &str, fields: &mut Vec<String>, prose: &mut Vec<&'v str>) {
    let lists_fields = matches!(key, "fields" | "keys" | "properties");
    match value {
        Value::String(field) if lists_fields => fields.push(field.clone()),
        Value::String(text) if matches!(key, "description" | "title") => prose.push(text),
        Value::Array(items) => items.iter().for_each(|item| gather(item, key, fields, prose)),
        Value::Object(entries) => {
            fields.extend(entries.keys().filter(|_| lists_fields).cloned());
            entries.iter().for_each(|(inner, value)| gather(value, inner, fields, prose));
        }
        _ => {}
    }
}
