//! Keeping the conversations of an A2A agent's callers apart. To the agent they are all one client.
//!
//! An id that the agent has made goes out with a seal that only its caller can bring back. One that a caller has
//! chosen reaches the agent as a hash that is that caller's alone.

use http::HeaderMap;
use reach_schemas::{AgentId, ErrorCode, Result, strict::quoted};
use serde_json::{Map, Value};

use crate::digest::digest;

const SEPARATOR: char = '~';

pub struct PrivateIds {
    key: [u8; 16],
    /// The context that the caller chose: what the agent calls it, and what the caller does.
    chosen: Option<(String, String)>,
}

impl PrivateIds {
    /// `headers` are those that the agent gets.
    pub fn new(salt: u128, agent: &AgentId, headers: &HeaderMap) -> Self {
        let is_verified = headers.get("reach-sender-verified").is_some_and(|verified| verified == "true");
        let sender = headers.get("reach-sender").filter(|_| is_verified).map_or(&b""[..], |name| name.as_bytes());
        Self { key: digest(&[&salt.to_be_bytes(), agent.as_str().as_bytes(), sender]).to_be_bytes(), chosen: None }
    }

    fn sealed(&self, id: &str) -> String {
        format!("{id}{SEPARATOR}{:016x}", digest(&[&self.key, b"seal", id.as_bytes()]) as u64)
    }

    fn unsealed<'a>(&self, given: &'a str) -> Option<&'a str> {
        let (id, _) = given.rsplit_once(SEPARATOR)?;
        (self.sealed(id) == given).then_some(id)
    }

    fn own_task(&self, given: &Value) -> Result<Value> {
        let text = given.as_str().unwrap_or_default();
        self.unsealed(text).map(Value::from).ok_or_else(|| {
            let advice = "Use a task's id exactly as a reply gave it to this caller.";
            ErrorCode::NotFound.because(format!("This caller has no task {} at the agent. {advice}", quoted(text)))
        })
    }

    fn own_context(&mut self, given: &Value) -> Value {
        let text = given.as_str().map_or_else(|| given.to_string(), String::from);
        if let Some(id) = self.unsealed(&text) {
            return id.into();
        }
        let private = format!("{:032x}", digest(&[&self.key, b"context", text.as_bytes()]));
        self.chosen = Some((private.clone(), text));
        private.into()
    }

    /// A message's fields with the agent's ids in place of the caller's. ProtoJSON has two spellings of each.
    pub fn for_agent(&mut self, fields: Map<String, Value>) -> Result<Map<String, Value>> {
        let mut message = Map::new();
        for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null() && value != "") {
            let (name, value) = match name.as_str() {
                "contextId" | "context_id" => ("contextId", self.own_context(&value)),
                "taskId" | "task_id" => ("taskId", self.own_task(&value)?),
                "referenceTaskIds" | "reference_task_ids" => {
                    let ids = value.as_array().into_iter().flatten().map(|id| self.own_task(id));
                    ("referenceTaskIds", ids.collect::<Result<_>>()?)
                }
                "role" | "metadata" | "extensions" | "messageId" => (name.as_str(), value),
                _ => continue,
            };
            message.insert(name.into(), value);
        }
        Ok(message)
    }

    fn show(&self, id: &mut String) {
        match &self.chosen {
            Some((private, chosen)) if private == id => id.clone_from(chosen),
            _ if id.is_empty() => {}
            _ => *id = self.sealed(id),
        }
    }

    /// Puts the caller's ids in place of the agent's.
    pub fn for_caller(&self, mut task: a2a::Task) -> a2a::Task {
        self.show(&mut task.id);
        self.show(&mut task.context_id);
        for message in task.history.iter_mut().flatten().chain(&mut task.status.message) {
            let references = message.reference_task_ids.iter_mut().flatten();
            references.chain(&mut message.task_id).chain(&mut message.context_id).for_each(|id| self.show(id));
        }
        task
    }
}
