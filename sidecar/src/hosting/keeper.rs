//! The background work of a lease: probing its agent, and keeping the stored copy true.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::{Instant, sleep, timeout_at},
};

use super::{Hosting, Resident, tenancy::Step};
use crate::{
    bus::{Change, log_retry},
    registry::{Presence, parse_lease_key},
    retry,
};

impl Hosting {
    /// Runs for as long as the resident is here.
    pub(super) async fn keep(self: Arc<Self>, resident: Arc<Resident>) {
        let mut failed_writes = 0;
        loop {
            match self.next_step(&resident) {
                Step::Probe => Box::pin(self.probe(&resident)).await,
                Step::Write => match Box::pin(self.write_lease(&resident)).await {
                    Ok(()) => failed_writes = 0,
                    Err(error) => {
                        log_retry("store a lease", &error);
                        failed_writes += 1;
                        sleep(retry::delay(failed_writes, Duration::from_secs(1))).await;
                    }
                },
                Step::Sleep(until) => drop(timeout_at(until, resident.changed.notified()).await),
                Step::End => {
                    // A registration may be about to reuse this resident.
                    let _in_order = self.write_lock(resident.id).await;
                    if self.next_step(&resident) == Step::End {
                        return self.evict(&resident);
                    }
                }
            }
        }
    }

    fn next_step(&self, resident: &Resident) -> Step {
        resident.tenancy.lock().next_step(Instant::now(), self.bus.is_connected())
    }

    async fn probe(&self, resident: &Resident) {
        let answered = resident.setup().probe().await;
        let mut tenancy = resident.tenancy.lock();
        let may_renew = tenancy.lease().is_verified() || !self.tokens.is_protected(&resident.agent);
        let before = tenancy.lease().presence;
        tenancy.observe(answered, may_renew, Instant::now());
        if tenancy.lease().presence != before {
            tracing::info!(agent = %resident.agent, "the agent {}", if answered { "answers" } else { "stopped answering" });
        }
    }

    fn evict(&self, resident: &Resident) {
        let mut residents = self.residents.write();
        if let Some(siblings) = residents.get_mut(&resident.agent) {
            siblings.retain(|sibling| sibling.id != resident.id);
            if siblings.is_empty() {
                residents.remove(&resident.agent);
            }
        }
    }

    /// Reacts to what others write to our leases, and writes them all again after a reconnect.
    pub(super) async fn follow_registry(self: Arc<Self>, mut changes: broadcast::Receiver<Change>) {
        loop {
            match changes.recv().await {
                Ok(Change::Key(key)) => {
                    if let Some(resident) = parse_lease_key(&key).and_then(|(agent, id)| self.resident(&agent, id)) {
                        self.reconcile(&resident, false);
                    }
                }
                Err(RecvError::Closed) => return,
                missed => {
                    let rewrite = missed.is_ok();
                    self.all_residents().iter().for_each(|resident| self.reconcile(resident, rewrite));
                }
            }
        }
    }

    pub(super) async fn follow_tokens(self: Arc<Self>, mut changes: broadcast::Receiver<Change>) {
        while !matches!(changes.recv().await, Err(RecvError::Closed)) {
            // One pass serves all the changes that have piled up.
            changes = changes.resubscribe();
            self.withdraw_ousted();
        }
    }

    /// They leave rather than being forgotten, so that the id's tasks wait for its owner.
    pub(super) fn withdraw_ousted(&self) {
        for resident in self.all_residents() {
            if resident.presence().may_take_calls() && self.is_ousted(&resident) {
                tracing::info!(agent = %resident.agent, "its id is protected now, so it must register with its token");
                resident.change(|tenancy, now| tenancy.withdraw(Presence::Left, now));
            }
        }
    }

    pub(super) fn reconcile(&self, resident: &Resident, rewrite: bool) {
        let directory = self.registry.directory();
        let stored = directory.instance(&resident.agent, resident.id).map(|instance| instance.lease.presence);
        resident.change(|tenancy, now| {
            if directory.was_forgotten(resident.id, &tenancy.lease().lease_id) {
                tenancy.withdraw(Presence::Forgotten, now);
            }
            let wrongly_reported = stored == Some(Presence::Down) && tenancy.lease().presence == Presence::Live;
            if rewrite || wrongly_reported {
                tenancy.write_again();
            }
        });
    }
}
