//! One run of a task, from its claim to its stored end.

use std::{pin::Pin, sync::Arc, time::Duration};

use bytes::Bytes;
use reach_schemas::{Delivered, ErrorCode, TaskStatus};
use tokio::time::sleep;

use super::{Content, Ending, Outcome, Record, Task, Tasks, Update, result_lost};
use crate::{
    bus::{BusError, Retries, ServerTime, insist},
    ledger::{Vigil, Work, pause_after_renewal},
    telemetry::Written,
};

/// A sync call that still runs by then gets its payload stored and a pointer, and so outlives both sidecars.
const FIRST_RENEWAL: Duration = Duration::from_secs(1);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(1500);

const LOOKS_UNTIL_DEAD: u32 = 6;

pub struct Claim {
    tasks: Arc<Tasks>,
    record: Record,
    token: u64,
    /// Of a sync call whose payload is not stored yet.
    unstored_payload: Option<Bytes>,
    payload: Option<Content>,
    pointer: Option<u64>,
}

/// A run's end, as stored.
pub struct Ended {
    pub task: Task,
    /// Resolves when a settled task is in the index.
    pub listed: Option<Written>,
}

impl Tasks {
    /// Records a sync call as running. `None` if its key has a record already.
    pub async fn start(self: &Arc<Self>, task: Task, payload: Bytes) -> Result<Option<Claim>, BusError> {
        let token = rand::random();
        let Some(running) = task.claimed(token, None) else { return Ok(None) };
        let record = self.write_claim(running, 0, token).await?;
        Ok(record.map(|record| Claim {
            tasks: self.clone(),
            record,
            token,
            unstored_payload: Some(payload),
            payload: None,
            pointer: None,
        }))
    }

    /// Claims the queued task exactly as `record` shows it. `None` if it has changed since.
    pub async fn claim(self: &Arc<Self>, record: Record, pointer: u64) -> Result<Option<Claim>, BusError> {
        let token = rand::random();
        let Some(running) = record.value.claimed(token, Some(pointer)) else { return Ok(None) };
        let record = self.write_claim(running, record.revision, token).await?;
        Ok(record.map(|record| Claim {
            tasks: self.clone(),
            record,
            token,
            unstored_payload: None,
            payload: None,
            pointer: Some(pointer),
        }))
    }

    /// The record, if the claim is ours. An error means that it was not stored.
    async fn write_claim(&self, running: Task, revision: u64, token: u64) -> Result<Option<Record>, BusError> {
        match self.records.write(running.clone(), revision).await {
            Err(error) if error.is_uncertain() => {
                // It may be stored, and then nobody else would run the task. Writing it again shows whether it is.
                let settling = insist("claim a task", || async {
                    match self.records.write(running.clone(), revision).await? {
                        Some(record) => Ok(Some(record)),
                        None => Ok(self.load(running.id()).await?.filter(|record| record.is_held_by(token))),
                    }
                });
                Box::pin(settling).await
            }
            written => written,
        }
    }

    /// Waits until the run that `record` shows is over, and ends it if its holder has died.
    /// With `until_alive` it also stops at the holder's first sign of life, and only then returns true.
    pub async fn outlast(&self, record: Record, until_alive: bool) -> bool {
        let record = match self.records.keep_vigil(&record, LOOKS_UNTIL_DEAD, until_alive).await {
            Vigil::Dead(record) => record,
            other => return matches!(other, Vigil::Alive),
        };
        let message =
            format!("The sidecar of \"{}\" stopped during the run. Retry the task if it is safe to.", record.agent);
        let lost = Ending::cut_short(&ErrorCode::ConnectionLost.because(message).delivered(Delivered::Unknown));
        let silent = record.pulse();
        let ended = |task: Task, now| (task.pulse() == silent).then_some(task)?.ended(silent?.claim, lost.clone(), now);
        let _ = self.change(record, ended).await;
        false
    }
}

impl Claim {
    pub fn task(&self) -> &Task {
        &self.record.value
    }

    pub fn token(&self) -> u64 {
        self.token
    }

    /// Does `work` and renews the claim meanwhile. `None` if the task was cancelled or given away.
    pub async fn hold<T>(&mut self, work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let renewing = async {
            sleep(FIRST_RENEWAL).await;
            Box::pin(self.keep_renewing()).await;
        };
        tokio::select! {
            biased;
            done = work => Some(done),
            () = renewing => None,
        }
    }

    async fn keep_renewing(&mut self) {
        let token = self.token;
        while let Some(pause) = pause_after_renewal(self.store(|task, _| task.renewed(token)), RENEWAL_INTERVAL).await {
            if self.pointer.is_none() && self.secure().await.is_ok() {
                continue;
            }
            sleep(pause).await;
        }
    }

    /// Gives a sync call what an async one has from the start: a stored payload and a pointer.
    async fn secure(&mut self) -> Result<(), BusError> {
        self.store_payload().await?;
        let token = self.token;
        if self.store(|task, _| task.renewed(token)).await? {
            self.pointer = Some(self.tasks.enqueue(&self.record).await?);
        }
        Ok(())
    }

    async fn store_payload(&mut self) -> Result<(), BusError> {
        if let Some(payload) = &self.unstored_payload {
            self.payload = Some(self.tasks.store_payload(self.record.id(), payload).await?);
            self.unstored_payload = None;
        }
        Ok(())
    }

    /// Whether the step applied. Either way, the record is then as the broker has it.
    async fn store(&mut self, step: impl Fn(Task, ServerTime) -> Option<Task>) -> Result<bool, BusError> {
        let completed = |mut task: Task, now| {
            task.payload = task.payload.or(self.payload.clone());
            task.pointer = task.pointer.into_iter().chain(self.pointer).min();
            step(task, now)
        };
        let update = self.tasks.store_change(self.record.clone(), completed).await?;
        let applied = matches!(update, Update::Changed(_));
        if let Some(record) = update.record() {
            self.record = record;
        }
        Ok(applied)
    }

    /// Stores how the run ended, however long the broker takes to come back.
    ///
    /// If the broker refuses that for good, it stores that the result is lost. If it refuses that too, the claim lapses.
    pub async fn end(mut self, mut ending: Ending) -> Ended {
        let (mut retries, mut has_shrunk) = (Retries::to("store the end of a run"), false);
        loop {
            let error = match self.try_to_end(&ending).await {
                Ok(listed) => return Ended { task: self.record.value, listed },
                Err(error) => error,
            };
            let Err(cause) = Box::pin(retries.after(error)).await else { continue };
            if has_shrunk && matches!(cause, BusError::Full) {
                // Letting go would run the task again, with no more room for its result.
                Box::pin(retries.pause(&cause)).await;
                continue;
            }
            if has_shrunk {
                return Ended { task: self.record.value, listed: None };
            }
            has_shrunk = true;
            (self.unstored_payload, self.payload) = (None, None);
            if matches!(ending, Ending::Final(Outcome::Answered(..))) {
                ending = Ending::Final(result_lost(cause));
            }
        }
    }

    async fn try_to_end(&mut self, ending: &Ending) -> Result<Option<Written>, BusError> {
        if !matches!(ending, Ending::Final(Outcome::Answered(head, _)) if head.failure().is_none()) {
            Box::pin(self.store_payload()).await?;
        }
        let (token, is_streamed) =
            (self.token, matches!(ending, Ending::Final(Outcome::Answered(_, Content::Blob(_)))));
        self.store(|task, now| task.ended(token, ending.clone(), now)).await?;
        // This also follows a write that seemed to fail and did not. Doing it twice is harmless.
        match self.record.status() {
            TaskStatus::Running => Ok(None),
            // Whoever cancelled it has seen to the rest.
            TaskStatus::Cancelled if !matches!(ending, Ending::Final(Outcome::Cancelled)) => Ok(None),
            TaskStatus::Queued if self.pointer.is_some() => {
                self.tasks.announce(&self.record.value).await;
                Ok(None)
            }
            TaskStatus::Queued => Box::pin(self.tasks.enqueue(&self.record)).await.map(|_| None),
            _ => self
                .tasks
                .conclude(&self.record.value, self.pointer.is_some() || is_streamed || self.record.output.is_some())
                .await
                .map(Some),
        }
    }
}
