//! The chores of open jobs: dependencies, sweeps, expiry, lost workers, cancelled trees and callbacks.
//!
//! One process at a time does them, and none while no job is open. Two at once only waste work.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures_util::{StreamExt, stream::FuturesUnordered};
use reach_schemas::{JobId, JobOutcome};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Board, End, Job, Jobs, Record, State,
    board::{SUMMARY, Summary},
};
use crate::{
    access::Principal,
    bus::{BusError, Mirror, log_retry},
    ledger::{Duties, Vigil, Work},
    stored::{self, to_json},
    tasks::Callback,
    work::spawn_loop,
};

const WAKE_TOPIC: &str = "jobs";
const TERM: Duration = Duration::from_secs(4);
const ROUND: Duration = Duration::from_millis(500);

/// After a wake-up, the job that it was for may take this long to be written.
const LINGER: Duration = Duration::from_secs(6);

/// A pass looks at every open job, so the steward rests this many times as long as the last one took.
const REST_FACTOR: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_millis(5);
const MOST_CHORES: usize = 64;

/// Its submitter gets this long to write a sweep's jobs.
const SWEEP_GRACE: Duration = Duration::from_secs(2);

enum Chore {
    Cancel,
    Expire,
    HearOf(Vec<JobId>),
    SweepStarted,
    SumUp,
    Vigil,
    CallBack,
}

impl Jobs {
    pub(super) async fn wake_steward(&self) {
        self.bus.announce(WAKE_TOPIC, Default::default()).await;
    }

    pub async fn start_steward(self: &Arc<Self>) -> Result<(), BusError> {
        let (jobs, duties) = (self.clone(), Duties::new(&self.bus));
        let (mut wake_ups, mut link) = (self.bus.notices(WAKE_TOPIC).await?, self.bus.watch_link());
        let (woken, mut was_woken) = tokio::sync::watch::channel(Instant::now());
        spawn_loop("the listener for jobs", async move {
            loop {
                tokio::select! {
                    _ = wake_ups.next() => woken.send_replace(Instant::now() + LINGER),
                    Ok(()) = link.changed() => woken.send_replace(Instant::now()),
                };
            }
        });
        spawn_loop("the steward", async move {
            loop {
                jobs.bus.until_connected().await;
                let is_awaited = *was_woken.borrow_and_update() > Instant::now();
                if !is_awaited && matches!(jobs.is_all_done().await, Ok(true)) {
                    let _ = was_woken.changed().await;
                    continue;
                }
                if duties.take("jobs", TERM).await
                    && let Err(error) = jobs.serve_term(&duties, || *was_woken.borrow() > Instant::now()).await
                {
                    log_retry("look after jobs", &error);
                }
                sleep(ROUND).await;
            }
        });
        Ok(())
    }

    /// Whether the last thing written is a summary which saw all before it settled.
    async fn is_all_done(&self) -> Result<bool, BusError> {
        let last = self.records.store().state().await?.last_seq;
        if last == 0 {
            return Ok(true);
        }
        let (summary, revision) = Summary::read(self.records.store()).await?;
        Ok(revision == last && summary.open == 0 && summary.first_open == revision)
    }

    /// Until another has the duty, or nothing is left to do.
    async fn serve_term(self: &Arc<Self>, duties: &Duties, is_awaited: impl Fn() -> bool) -> Result<(), BusError> {
        let board = self.board().await?;
        let reporting = async {
            let mut reported = None;
            while duties.take("jobs", TERM).await {
                let (summary, last_change) =
                    Some(board.read()).map(|board| (board.summary(), board.last_change)).unwrap_or_default();
                if reported.replace(last_change) != Some(last_change) {
                    self.records.store().put(SUMMARY, stored::encode(&summary)).await?;
                } else if summary.open == 0 && !is_awaited() {
                    break;
                }
                sleep(ROUND).await;
            }
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = reporting => outcome,
            () = self.do_chores(&board) => Ok(()),
        };
        board.close();
        outcome
    }

    async fn do_chores(&self, board: &Mirror<Board>) {
        let (mut changes, mut chores, mut busy) = (board.watch(), FuturesUnordered::new(), HashSet::default());
        // A chore is not repeated on a record that the mirror has yet to replace, unless it takes long to.
        let mut resting: HashMap<JobId, (u64, Instant)> = HashMap::default();
        let mut last_beats = HashMap::default();
        loop {
            let started = Instant::now();
            resting.retain(|_, (_, until)| *until > started);
            let due = self.due_chores(&board.read(), &mut last_beats, |job| {
                !busy.contains(&job.id) && resting.get(&job.id).is_none_or(|(revision, _)| *revision != job.revision)
            });
            for (job, chore) in due {
                busy.insert(job.id);
                chores.push(async move {
                    let (id, revision) = (job.id, job.revision);
                    if let Err(error) = self.do_chore(job, chore).await {
                        log_retry("look after a job", &format_args!("{id}: {error}"));
                    }
                    (id, revision)
                });
            }
            let rested = started + (started.elapsed() * REST_FACTOR).max(SHORTEST_REST);
            let mut next_pass = std::pin::pin!(async {
                sleep_until(rested).await;
                let _ = timeout(ROUND, changes.changed()).await;
            });
            loop {
                tokio::select! {
                    Some((id, revision)) = chores.next() => {
                        busy.remove(&id);
                        resting.insert(id, (revision, Instant::now() + ROUND));
                    }
                    () = &mut next_pass => break,
                }
            }
        }
    }

    /// `last_beats` remembers, for each running job, its revision and since when it has had that.
    fn due_chores(
        &self,
        board: &Board,
        last_beats: &mut HashMap<JobId, (u64, Instant)>,
        is_free: impl Fn(&Record) -> bool,
    ) -> Vec<(Record, Chore)> {
        let now = self.bus.now();
        last_beats.retain(|id, (revision, _)| board.open.get(id).is_some_and(|job| job.revision == *revision));
        // For each sweep, how many of its jobs still wait, and how many are open at all.
        let mut sweeps = HashMap::<JobId, (usize, usize)>::default();
        for (job, member) in board.open.values().filter_map(|job| Some((job, job.member.as_ref()?))) {
            let (waiting, open) = sweeps.entry(member.parent).or_default();
            (*waiting, *open) = (*waiting + usize::from(job.attempts.is_empty()), *open + 1);
        }
        let mut chore_of = |job: &Record| {
            let parent = job.member.as_ref().and_then(|member| board.open.get(&member.parent));
            let is_unwanted =
                || parent.is_some_and(|parent| parent.is_cancelling) || self.trees.is_cancelled(&job.envelope.context);
            match &job.state {
                State::Settled(_) => Some(Chore::CallBack),
                _ if !job.is_cancelling && is_unwanted() => Some(Chore::Cancel),
                State::Queued { .. } => job.is_overdue(now).then_some(Chore::Expire),
                State::Blocked(awaited) => {
                    let is_over = |id: &JobId| board.open.get(id).is_none_or(|other| other.is_settled());
                    Some(awaited.iter().copied().filter(is_over).collect::<Vec<_>>())
                        .filter(|over| !over.is_empty())
                        .map(Chore::HearOf)
                }
                State::Running { .. } => {
                    let (_, since) = last_beats.entry(job.id).or_insert((job.revision, Instant::now()));
                    (since.elapsed() > job.attempts.last()?.holder.lease.0 / 2).then_some(Chore::Vigil)
                }
                State::Sweeping { has_started } => match sweeps.get(&job.id) {
                    None => Some(Chore::SumUp),
                    Some((waiting, open)) => (!has_started && waiting < open).then_some(Chore::SweepStarted),
                },
            }
        };
        let due = board.open.values().filter(|job| is_free(job)).filter_map(|job| Some((job, chore_of(job)?)));
        due.take(MOST_CHORES).map(|(job, chore)| (job.clone(), chore)).collect()
    }

    async fn do_chore(&self, mut job: Record, chore: Chore) -> Result<(), BusError> {
        match chore {
            Chore::Cancel => self.change(job, Job::cancelled).await.map(drop),
            Chore::Expire => self.change(job, Job::expired).await.map(drop),
            Chore::SweepStarted => {
                let started = |job: Job, _| {
                    (!job.is_settled()).then_some(Job { state: State::Sweeping { has_started: true }, ..job })
                };
                self.change(job, started).await.map(drop)
            }
            Chore::HearOf(dependencies) => {
                for id in dependencies {
                    let status = self.load(id).await?.map(|dependency| dependency.status());
                    let Some(changed) = self.change(job, |job, now| job.heard_of(id, status, now)).await?.record()
                    else {
                        break;
                    };
                    job = changed;
                }
                Ok(())
            }
            Chore::SumUp => self.sum_up(job).await,
            Chore::Vigil => {
                let looks = job.attempts.last().map_or(0, |attempt| attempt.holder.lease.0.as_secs() as u32 / 2);
                match self.records.keep_vigil(&job, looks.max(1), true).await {
                    Vigil::Dead(silent) => self.declare_lost(silent, "its worker fell silent").await,
                    _ => Ok(()),
                }
            }
            Chore::CallBack => {
                let summary = to_json(&job.summary(&[])).into();
                let callback = Callback {
                    of: (job.id, 0),
                    envelope: &job.envelope,
                    from: Principal::Operator.sender(None),
                    summary,
                };
                let result = async { Ok(to_json(&self.view(&job).await.map_err(|_| BusError::NoAnswer)?).into()) };
                self.tasks.submit_callback(callback, result).await?;
                self.change(job, |job, _| job.owes_callback.then_some(Job { owes_callback: false, ..job }))
                    .await
                    .map(drop)
            }
        }
    }

    async fn sum_up(&self, sweep: Record) -> Result<(), BusError> {
        let members = self.members(&sweep).await?;
        if let Some(ends) = members.iter().map(|member| member.as_ref()?.end()).collect::<Option<Vec<_>>>() {
            return self.change(sweep, |sweep, now| sweep.summed_up(&ends, now)).await.map(drop);
        }
        let is_late = sweep.created + SWEEP_GRACE < self.bus.now();
        let missing: Vec<_> = (0..members.len()).filter(|index| is_late && members[*index].is_none()).collect();
        self.create_members(&sweep, missing.into_iter()).await
    }

    /// Ends the run that `silent` shows, unless its holder has spoken since.
    pub async fn declare_lost(&self, silent: Record, cause: &str) -> Result<(), BusError> {
        let pulse = silent.pulse();
        let lost = |job: Job, now| {
            (job.pulse() == pulse).then_some(job)?.ended(
                pulse?.claim,
                End::new(JobOutcome::WorkerLost, cause, now),
                None,
            )
        };
        self.change(silent, lost).await.map(drop)
    }
}
