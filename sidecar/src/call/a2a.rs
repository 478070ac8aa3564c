//! What both sides of A2A share: how a call to an A2A agent is labelled, and adding up that agent's events.

use a2a::{Message, StreamResponse, Task, TaskState, TaskStatus};
use serde::{Deserialize, Serialize};

/// A payload of this type is a whole A2A message, and its answer is the agent's events, one on each line.
pub const MESSAGE_TYPE: &str = "application/a2a+json";
pub const EVENTS_TYPE: &str = "application/a2a-events+x-ndjson";

/// The keys of a message's `metadata` that can name a skill.
pub const SKILL_KEYS: [&str; 3] = ["skill", "skillId", "capability"];

/// In place of a message: it ends the agent's own task of this id, which waits for one.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CancelOrder {
    pub cancel: String,
}

/// Where an A2A agent's work stands.
pub struct Progress {
    pub task: Task,
    /// It answered with a message, and made no task.
    pub is_message: bool,
}

impl Default for Progress {
    fn default() -> Self {
        let status = TaskStatus { state: TaskState::Working, message: None, timestamp: None };
        let task = Task {
            id: String::new(),
            context_id: String::new(),
            status,
            artifacts: None,
            history: None,
            metadata: None,
        };
        Self { task, is_message: false }
    }
}

impl Progress {
    pub fn of_lines(lines: &[u8]) -> Self {
        let mut progress = Self::default();
        lines
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok())
            .for_each(|event| progress.apply(event));
        progress
    }

    pub fn apply(&mut self, event: StreamResponse) {
        let task = &mut self.task;
        match event {
            StreamResponse::Task(whole) => *task = whole,
            StreamResponse::Message(message) => {
                (self.is_message, task.context_id) =
                    (task.id.is_empty(), message.context_id.clone().unwrap_or_default());
                task.status = TaskStatus { state: TaskState::Completed, message: Some(message), timestamp: None };
            }
            StreamResponse::StatusUpdate(update) => {
                (task.id, task.context_id, task.status) = (update.task_id, update.context_id, update.status)
            }
            StreamResponse::ArtifactUpdate(update) => {
                let artifacts = task.artifacts.get_or_insert_default();
                match artifacts.iter_mut().find(|known| known.artifact_id == update.artifact.artifact_id) {
                    Some(known) if update.append == Some(true) => known.parts.extend(update.artifact.parts),
                    Some(known) => *known = update.artifact,
                    None => artifacts.push(update.artifact),
                }
            }
        }
    }

    /// It waits for another message.
    pub fn is_interrupted(&self) -> bool {
        matches!(self.task.status.state, TaskState::InputRequired | TaskState::AuthRequired)
    }

    pub fn is_over(&self) -> bool {
        self.task.status.state.is_terminal() || self.is_interrupted()
    }

    pub fn has_failed(&self) -> bool {
        self.task.status.state.is_terminal() && self.task.status.state != TaskState::Completed
    }

    /// Of its artifacts if it has completed with any, and otherwise of its last message.
    pub fn text(&self) -> String {
        let joined = |parts: &[a2a::Part]| parts.iter().filter_map(a2a::Part::as_text).collect::<String>();
        let artifacts = self.task.artifacts.iter().flatten().filter(|_| self.task.status.state == TaskState::Completed);
        let texts: Vec<_> = artifacts.map(|artifact| joined(&artifact.parts)).filter(|text| !text.is_empty()).collect();
        let said =
            self.task.status.message.as_ref().filter(|_| texts.is_empty()).map(|Message { parts, .. }| joined(parts));
        said.unwrap_or_else(|| texts.join("\n"))
    }
}
