//! From the board to running jobs: ask the scheduler, take the cards, claim, and run.

use std::{sync::Arc, time::Duration};

use reach_schemas::{GpuState, JobId, JobOutcome, Seconds, Site, WorkerView};
use tokio::time::timeout;

use super::{
    Running, State, Worker,
    claim::{Claim, Signals},
    execution::{Cards, Execution},
    gpus,
    health::Venue,
    sandbox::{Local, Sandbox},
    schedule::{Placement, Use, pick},
};
use crate::{
    jobs::{self, Board, Holder, Offer, Record, Tally, misfit},
    work::vital,
};

/// While cards that a job waits for are held by others, who will not tell us when they let go.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

impl Worker {
    pub(super) fn offer(&self) -> Offer {
        self.survey(&self.state.lock()).0
    }

    /// The offer, and who has each card in it.
    fn survey(&self, state: &State) -> (Offer, Vec<Vec<Use>>) {
        let (mut sites, mut uses, settings) = (Vec::new(), Vec::new(), &self.settings);
        for (index, machine) in self.machines.iter().enumerate() {
            let mut reading = machine.reading();
            let is_fresh = reading.is_fresh();
            let use_of = |card: &mut reach_schemas::Gpu| match state
                .running
                .iter()
                .find(|(_, job)| job.machine == index && job.cards.contains(&card.uuid))
            {
                Some((id, job)) => {
                    (card.state, card.job_id) = (GpuState::InUse, Some(*id));
                    Use::Job(job.rank)
                }
                None if !is_fresh || card.state == GpuState::InUse => Use::Unsure,
                None if card.state == GpuState::Occupied => Use::Outsider,
                None => Use::Free,
            };
            uses.push(reading.cards.iter_mut().map(use_of).collect::<Vec<_>>());
            let sandboxes = machine.sandboxes.iter().map(|(kind, _)| *kind).collect();
            sites.push(Site {
                host: machine.host(),
                sandboxes,
                reachable: reading.is_reachable,
                gpus: reading.cards,
                gpu_warning: reading.gpu_warning,
                paused: machine.paused.lock().clone(),
            });
        }
        let worker = WorkerView {
            name: self.home.name.clone(),
            queues: settings.queues.clone(),
            slots: settings.slots.unwrap_or(settings.cores + uses.iter().map(Vec::len).sum::<usize>()),
            running: state.running.len(),
            draining: state.is_draining,
            sites,
            mounts: settings.mounts.keys().cloned().collect(),
            profiles: settings.profiles.keys().cloned().collect(),
            secrets: settings.secrets.keys().cloned().collect(),
        };
        let tally = Tally { unstarted: self.router.metrics.jobs.unstarted(), ..state.tally.clone() };
        (Offer { worker, allow: settings.allow.clone(), lasts: Seconds(settings.lease), tally }, uses)
    }

    pub(super) async fn place_jobs(self: Arc<Self>) {
        let mut changes = self.board.watch();
        loop {
            // A board that has lost its feed may show jobs that are long over.
            let awaits_cards = self.board.is_current() && self.place_what_fits(&self.board.read());
            let woken = async {
                tokio::select! {
                    _ = changes.changed() => {}
                    () = self.has_room.notified() => {}
                }
            };
            let _ = timeout(if awaits_cards { LOOK_AGAIN } else { Duration::MAX }, woken).await;
        }
    }

    /// Returns whether a job waits for cards that this worker does not hold itself.
    fn place_what_fits(self: &Arc<Self>, board: &Board) -> bool {
        let mut state = self.state.lock();
        state.passed.retain(|id, revision| board.open.get(id).is_some_and(|job| job.revision <= *revision));
        for (id, job) in &state.running {
            if board.open.get(id).is_some_and(|record| record.is_cancelling) && job.signals.halted().is_none() {
                job.signals.look.notify_one();
            }
        }
        loop {
            let is_untried = |id: &JobId| !state.running.contains_key(id) && !state.passed.contains_key(id);
            let firsts = board
                .lines
                .iter()
                .filter_map(|(demand, line)| Some((*line.iter().find(|(_, id)| is_untried(id))?.0, demand)));
            let waiting: Vec<_> = firsts.collect();
            if waiting.is_empty() {
                return false;
            }
            let (offer, uses) = self.survey(&state);
            let Some(placement) = pick(&offer, &uses, waiting.clone()) else {
                let is_awaited = |site: &Site| {
                    waiting.iter().any(|(_, demand)| demand.gpus > 0 && misfit(&offer, site, demand).is_none())
                };
                let awaited = (0..uses.len()).filter(|site| {
                    uses[*site].iter().any(|used| matches!(used, Use::Unsure | Use::Outsider | Use::Free))
                        && is_awaited(&offer.worker.sites[*site])
                });
                return awaited.inspect(|site| self.machines[*site].want_fresh_reading()).count() > 0;
            };
            let record = &board.open[&placement.rank.2];
            let sweep = record.member.as_ref().and_then(|member| board.open.get(&member.parent));
            if sweep.is_some_and(|sweep| sweep.is_cancelling)
                || self.router.trees.is_cancelled(&record.envelope.context)
            {
                // The steward settles it.
                state.passed.insert(record.id, record.revision);
            } else {
                self.begin(&mut state, record, &offer, placement);
            }
        }
    }

    fn begin(
        self: &Arc<Self>,
        state: &mut State,
        record: &Record,
        offer: &Offer,
        Placement { rank, site: index, cards }: Placement,
    ) {
        let (machine, site) = (&self.machines[index], &offer.worker.sites[index]);
        let uuids: Vec<_> = cards.iter().map(|card| site.gpus[*card].uuid.clone()).collect();
        let locks = uuids
            .iter()
            .filter(|_| site.host.is_none())
            .map(|uuid| gpus::try_lock(&self.settings.lock_folder, uuid).ok()?);
        let Some(locks) = locks.collect() else { return machine.outdate() };
        let wanted = record.request.sandbox();
        let (kind, mut sandbox) =
            machine.sandboxes.iter().find(|(kind, _)| Some(*kind) == wanted).unwrap_or(&machine.sandboxes[0]).clone();
        if record.is_allocation && site.host.is_none() {
            // Its `sleep` is our own, and needs no container.
            sandbox = Arc::new(Local(self.settings.confinement(&self.home)));
        }
        let holder = Holder {
            claim: rand::random(),
            lease: Seconds(self.settings.lease),
            worker: self.home.name.clone(),
            worker_id: self.home.id,
            host: site.host.clone(),
            sandbox: kind,
            gpus: cards.iter().map(|card| site.gpus[*card].device_id.clone()).collect(),
        };
        let signals = Arc::new(Signals::default());
        state
            .running
            .insert(record.id, Running { rank, machine: index, cards: uuids.clone(), signals: signals.clone() });
        let running = self.clone().run(record.clone(), holder, signals, sandbox, index, Cards { uuids, locks });
        self.runs.spawn(vital("the run of a job", running));
        self.has_news.notify_one();
    }

    async fn run(
        self: Arc<Self>,
        record: Record,
        holder: Holder,
        signals: Arc<Signals>,
        sandbox: Arc<dyn Sandbox>,
        machine: usize,
        cards: Cards,
    ) {
        let (id, revision) = (record.id, record.revision);
        let jobs::State::Queued { since } = record.state else { return };
        let mut outcome = None;
        if let Some(claim) = Claim::take(self.jobs.clone(), record, holder, signals).await {
            {
                let tally = &mut self.state.lock().tally;
                (tally.started, tally.waited_ms) =
                    (tally.started + 1, tally.waited_ms + self.router.bus.now().since(since).as_millis() as u64);
            }
            tracing::debug!(job = %id, "started");
            let (folder, venue) = (self.home.folder_of(id), Venue { machine, sandbox: claim.holder.sandbox });
            outcome = Execution { worker: &self, claim: &claim, sandbox: &*sandbox, venue, cards, folder }.run().await;
            match outcome {
                Some(outcome) => tracing::debug!(job = %id, outcome = <&str>::from(outcome), "ended"),
                None => {
                    tracing::warn!(job = %id, "the job was given away while this worker was cut off; its run here is stopped")
                }
            }
        }
        self.release_cards(id);
        let mut state = self.state.lock();
        let ran_on = state.running.remove(&id).map(|job| &self.machines[job.machine]);
        ran_on.filter(|_| outcome == Some(JobOutcome::HandedBack)).inspect(|machine| machine.outdate());
        state.passed.insert(id, revision);
        outcome.inspect(|outcome| *state.tally.ended.entry(<&str>::from(*outcome).into()).or_default() += 1);
        self.note_change();
    }

    /// For when the job's processes are dead and its locks are dropped.
    pub(super) fn release_cards(&self, job: JobId) {
        if let Some(job) = self.state.lock().running.get_mut(&job).filter(|job| !job.cards.is_empty()) {
            job.cards.clear();
            self.machines[job.machine].outdate();
            self.note_change();
        }
    }
}
