//! Enforcing a capability's `input_schema`.

use std::sync::Arc;

use bytes::Bytes;
use jsonschema::{Validator, json::JsonText};
use reach_schemas::{
    CapabilityName, ErrorCode, Result,
    strict::{self, UniqueKeys, quoted},
};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::work::sized_work;

pub struct InputSchema {
    pub capability: CapabilityName,
    validator: Validator<JsonText>,
    /// A check costs at most about as much as reading the payload this many times.
    weight: usize,
    /// So that a costly schema takes only so many threads.
    turns: Arc<Semaphore>,
}

impl InputSchema {
    pub fn compile(capability: &CapabilityName, schema: &Value) -> Result<Arc<Self>> {
        let validator = jsonschema::options_for::<JsonText>().offline().build(schema).map_err(|error| {
            ErrorCode::BadManifest.because(format!(
                "The input_schema of \"{capability}\" is not a usable JSON Schema: {}. A $ref can only point inside it.",
                quoted(&error.to_string())
            ))
        })?;
        let text = schema.to_string();
        // Look-arounds and back-references make the engine backtrack.
        let may_backtrack =
            text.contains("(?") || text.contains(r"\\k") || (1..=9).any(|group| text.contains(&format!(r"\\{group}")));
        let weight = if may_backtrack { usize::MAX } else { 1 + text.len() / 256 };
        Ok(Arc::new(Self { capability: capability.clone(), validator, weight, turns: Arc::new(Semaphore::new(2)) }))
    }

    pub async fn check(self: &Arc<Self>, payload: &Bytes) -> Result<()> {
        let (schema, payload) = (self.clone(), payload.clone());
        let turn = self.turns.clone().acquire_owned().await;
        sized_work(payload.len().saturating_mul(self.weight), move || {
            let _turn = turn;
            schema.first_fault(&payload).map_err(|fault| {
                let message = format!(
                    "The payload does not meet the input_schema of \"{}\": {fault}. GET /v1/agents/{{id}} shows the schema.",
                    schema.capability
                );
                ErrorCode::PayloadInvalid.because(message)
            })
        })
        .await
    }

    fn first_fault(&self, payload: &[u8]) -> Result<(), String> {
        let document = JsonText::parse(payload).map_err(|error| format!("it is not JSON ({error})"))?;
        // Parsers disagree on which value of a repeated key counts, so the agent might see an unchecked one.
        strict::from_json::<UniqueKeys>(payload)?;
        // Masked, since errors are logged and stored where payloads must not be.
        self.validator.validate(document.root()).map_err(|fault| match fault.instance_path().as_str() {
            "" => fault.masked_with("the payload").to_string(),
            path => format!("at {}, {}", quoted(path), fault.masked_with("the value")),
        })
    }
}
