//! Delivering a finished task or job to its sender. That is a task like any other, so it waits and survives restarts.

use bytes::Bytes;
use reach_schemas::TaskId;

use super::{DEFAULT_EXPIRY, DEFAULT_MAX_ATTEMPTS, Providers, Task, Tasks, Terms};
use crate::{
    access::{Sender, Trust},
    bus::BusError,
    call::{Context, Envelope},
    digest::digest,
    stored::to_json,
    work::sized_work,
};

pub struct Callback<'a> {
    /// What has finished, and in which generation. Each has one callback, however often it is submitted.
    pub of: (TaskId, u32),
    /// Of the request that asked for it.
    pub envelope: &'a Envelope,
    pub from: Sender,
    /// Sent in place of a result that there is no room to copy. The sender can still fetch that.
    pub summary: Bytes,
}

impl Tasks {
    pub(super) async fn call_back(&self, task: &Task) -> Result<(), BusError> {
        let trust = if self.tokens.is_protected(&task.agent) { Trust::Agent } else { Trust::Unverified };
        let callback = Callback {
            of: (task.id(), task.generation),
            envelope: &task.envelope,
            from: Sender { id: Some(task.agent.clone()), trust },
            summary: to_json(&task.summary()).into(),
        };
        let result = async {
            let view = match self.view(task).await {
                Err(passing) if passing.retryable => return Err(BusError::NoAnswer),
                view => view.unwrap_or_else(|_| task.summary()),
            };
            let size = view.reply.as_ref().map_or(0, |reply| reply.get().len());
            Ok(sized_work(size, move || to_json(&view)).await.into())
        };
        self.submit_callback(callback, result).await
    }

    pub async fn submit_callback(
        &self,
        Callback { of: (finished, generation), envelope: asked, from, summary }: Callback<'_>,
        result: impl Future<Output = Result<Bytes, BusError>>,
    ) -> Result<(), BusError> {
        let Some(to) = &asked.sender.id else { return Ok(()) };
        let id = TaskId(digest(&[&finished.0.to_be_bytes(), &generation.to_be_bytes()]));
        if let Some(existing) = self.load(id).await? {
            let has_started = existing.attempts > 0 || existing.is_settled();
            return if has_started { Ok(()) } else { self.secure(existing, None).await.map(drop) };
        }
        let envelope = Envelope {
            call: Envelope::new_call_id(),
            context: Context {
                parent: Some(asked.call),
                outer_span: Some(asked.call),
                deadline: None,
                ..asked.context.clone()
            },
            sender: from,
            content_type: Some("application/json".into()),
            request_id: asked.request_id.clone(),
        };
        let terms = Terms {
            id,
            fingerprint: 0,
            providers: Providers::None,
            callback: false,
            run_timeout: None,
            expires_in: DEFAULT_EXPIRY,
            max_attempts: DEFAULT_MAX_ATTEMPTS,
        };
        let mut callback = Task::new(terms, envelope, to.clone(), None, self.bus.now());
        callback.result_for = Some(asked.sender.clone());
        match self.submit(callback.clone(), &result.await?).await {
            Err(BusError::Full) => self.submit(callback, &summary).await.map(drop),
            submitted => submitted.map(drop),
        }
    }
}
