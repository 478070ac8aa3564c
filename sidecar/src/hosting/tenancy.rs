//! When a local instance's lease is renewed, probed, written and given up. It reads no clock.

use std::time::Duration;

use reach_schemas::Seconds;
use tokio::time::Instant;

use crate::{
    access::Provenance,
    registry::{Lease, Presence},
    retry,
};

const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// How long an agent with a health URL is waited for after its lease has expired.
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);

pub struct Tenancy {
    lease: Lease,
    until: Instant,
    next_probe: Option<Instant>,
    failed_probes: u32,
    /// Counts changes, so that one made during a write is not taken for stored.
    edition: u64,
    stored_edition: u64,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Probe,
    Write,
    Sleep(Instant),
    End,
}

impl Tenancy {
    pub fn new(lease: Lease, now: Instant) -> Self {
        let mut tenancy = Self {
            until: now + lease.lasts.0,
            lease,
            next_probe: None,
            failed_probes: 0,
            edition: 0,
            stored_edition: 0,
        };
        tenancy.plan_probe(now);
        tenancy
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    /// The lease as it should be stored now, and its edition, if the stored one is out of date.
    pub fn unwritten(&self, now: Instant) -> Option<(Lease, u64)> {
        let lasts = Seconds::rounded(self.until.saturating_duration_since(now));
        (!self.is_stored()).then(|| (Lease { lasts, ..self.lease.clone() }, self.edition))
    }

    pub fn note_written(&mut self, edition: u64) {
        self.stored_edition = edition;
    }

    pub fn write_again(&mut self) {
        self.edition += 1;
    }

    fn is_stored(&self) -> bool {
        self.stored_edition == self.edition
    }

    pub fn is_in_force(&self, now: Instant) -> bool {
        self.lease.presence.may_take_calls() && (now < self.until || self.lease.is_renewed_by_sidecar())
    }

    pub fn next_step(&self, now: Instant, connected: bool) -> Step {
        let end = match self.lease.provenance {
            _ if !self.lease.is_renewed_by_sidecar() => self.until,
            Provenance::File => now + GIVE_UP_AFTER,
            _ => self.until + GIVE_UP_AFTER,
        };
        // With a `restart_grace` of 0, leaving ends the lease at once, and that must still be stored.
        let has_news = !self.is_stored() && !self.lease.presence.may_take_calls();
        if self.lease.presence == Presence::Forgotten || (now >= end && !(has_news && connected)) {
            Step::End
        } else if self.next_probe.is_some_and(|due| due <= now) {
            Step::Probe
        } else if !self.is_stored() && connected {
            Step::Write
        } else if self.is_stored() && !self.lease.presence.may_take_calls() {
            Step::End
        } else {
            Step::Sleep(self.next_probe.map_or(end, |due| due.min(end)))
        }
    }

    pub fn renew(&mut self, now: Instant) {
        self.until = now + self.lease.manifest.ttl.0;
        self.write_again();
        self.probe_soon_if_down(now);
    }

    pub fn probe_soon(&mut self, now: Instant) {
        if matches!(self.lease.presence, Presence::Live | Presence::Down) {
            self.next_probe = Some(now);
        }
    }

    pub fn probe_soon_if_down(&mut self, now: Instant) {
        if self.lease.presence == Presence::Down {
            self.next_probe = Some(now);
        }
    }

    /// Records whether the agent answered a probe or a connection.
    pub fn observe(&mut self, answered: bool, may_renew: bool, now: Instant) {
        if !matches!(self.lease.presence, Presence::Live | Presence::Down) {
            return;
        }
        let presence = if answered { Presence::Live } else { Presence::Down };
        if std::mem::replace(&mut self.lease.presence, presence) != presence {
            self.write_again();
        }
        self.failed_probes = if answered { 0 } else { self.failed_probes.saturating_add(1) };
        let is_due = self.until < now + self.lease.manifest.ttl.0 * 3 / 4;
        if answered && may_renew && is_due && self.lease.is_renewed_by_sidecar() {
            self.renew(now);
        }
        self.plan_probe(now);
    }

    /// Leaves discovery. Callers wait for the agent to come back for its `restart_grace`.
    pub fn withdraw(&mut self, presence: Presence, now: Instant) {
        let grace_ends = now + self.lease.manifest.agent.restart_grace.0;
        let will_be_taken_back = presence != Presence::Left && self.lease.provenance != Provenance::File;
        // Draining has no end of its own: the next withdrawal ends it.
        let keeps_its_time = will_be_taken_back || presence == Presence::Draining;
        self.until = if keeps_its_time { self.until.max(grace_ends) } else { grace_ends };
        (self.lease.presence, self.next_probe) = (presence, None);
        self.write_again();
    }

    fn plan_probe(&mut self, now: Instant) {
        let pause = match self.lease.presence {
            Presence::Down if self.failed_probes > 300 => Some(LONGEST_PROBE_INTERVAL),
            Presence::Down => Some(retry::delay(self.failed_probes, Duration::from_millis(500))),
            _ if self.lease.is_renewed_by_sidecar() => Some(LONGEST_PROBE_INTERVAL.min(self.lease.manifest.ttl.0 / 3)),
            _ => None,
        };
        self.next_probe = pause.map(|pause| now + pause);
    }
}
