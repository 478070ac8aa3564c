//! A worker's hold on one job.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

use crate::{
    bus::{BusError, ServerTime, insist},
    jobs::{Holder, Job, Jobs, Record},
    ledger::pause_after_renewal,
};

/// Why a run is stopped before its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Halt {
    Cancelled,
    HandedBack,
    /// The job is no longer this worker's, and nothing more of it may be published.
    Lost,
}

/// How the rest of the worker reaches a run.
#[derive(Default)]
pub struct Signals {
    halt: watch::Sender<Option<Halt>>,
    /// Its record has changed, so it should be renewed now to see how.
    pub look: Notify,
}

impl Signals {
    /// The first reason stands, except that a lost job is lost.
    pub fn halt(&self, reason: Halt) {
        self.halt.send_modify(|halt| *halt = if reason == Halt::Lost { Some(reason) } else { halt.or(Some(reason)) });
    }

    pub fn halted(&self) -> Option<Halt> {
        *self.halt.borrow()
    }

    pub async fn until(&self, wanted: impl Fn(Halt) -> bool) {
        let _ = self.halt.subscribe().wait_for(|halt| halt.is_some_and(&wanted)).await;
    }
}

pub struct Claim {
    pub jobs: Arc<Jobs>,
    pub holder: Holder,
    pub signals: Arc<Signals>,
    record: Mutex<Record>,
    /// Until then, nobody can have taken this worker for lost.
    sure_until: watch::Sender<Instant>,
}

impl Claim {
    /// `None` if another worker was first, or the job has been cancelled.
    pub async fn take(jobs: Arc<Jobs>, record: Record, holder: Holder, signals: Arc<Signals>) -> Option<Self> {
        let (record, sure_until) = (Mutex::new(record), watch::Sender::new(Instant::now()));
        let claim = Self { jobs, holder, signals, record, sure_until };
        // After a write that seemed to fail and did not, the next try finds the job held.
        claim.change(|job, now| job.claimed(claim.holder.clone(), now)).await.ok()?.then_some(claim)
    }

    pub fn job(&self) -> Job {
        self.record.lock().value.clone()
    }

    /// Stores a change however long the broker takes to come back. Returns whether the job is still held after it.
    pub async fn change(&self, step: impl Fn(Job, ServerTime) -> Option<Job>) -> Result<bool, BusError> {
        insist("store a job's state", || self.try_change(&step)).await
    }

    async fn try_change(&self, step: impl Fn(Job, ServerTime) -> Option<Job>) -> Result<bool, BusError> {
        let (known, asked) = (self.record.lock().clone(), Instant::now());
        let Some(current) = self.jobs.change(known, step).await?.record() else { return Ok(false) };
        let is_held = current.is_held_by(self.holder.claim);
        if is_held {
            self.sure_until.send_replace(asked + self.holder.lease.0 / 2);
        }
        if current.is_cancelling {
            self.signals.halt(Halt::Cancelled);
        }
        let mut record = self.record.lock();
        if current.revision > record.revision {
            *record = current;
        }
        Ok(is_held)
    }

    /// Renews the claim, and returns only when it is lost.
    pub async fn keep(&self) {
        let interval = self.holder.lease.0 / 4;
        let mut pause = Some(interval);
        while let Some(wait) = pause {
            let _ = timeout(wait, self.signals.look.notified()).await;
            let renewal = self.try_change(|job, _| job.renewed(self.holder.claim));
            pause = pause_after_renewal(renewal, interval.max(Duration::from_millis(100))).await;
        }
        self.signals.halt(Halt::Lost);
    }

    /// Waits until the job is known to be still this worker's. For a lost one it never returns.
    pub async fn until_sure(&self) {
        let _ = self.sure_until.subscribe().wait_for(|until| *until > Instant::now()).await;
    }

    /// Does `work`, unless the job is lost first.
    pub async fn while_held<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.signals.until(|halt| halt == Halt::Lost) => None,
            done = work => Some(done),
        }
    }
}
