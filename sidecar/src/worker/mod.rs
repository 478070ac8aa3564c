//! A worker: it watches the waiting jobs, claims those that it has room for, and runs them.

mod claim;
mod execution;
mod fix;
mod gpus;
mod health;
mod home;
mod housekeeping;
mod log;
mod machine;
mod mask;
mod outputs;
mod placing;
mod sandbox;
mod schedule;
mod settings;

use std::{sync::Arc, time::Duration};

use claim::{Halt, Signals};
use foldhash::HashMap;
pub use gpus::{GpuChoice, detect as detect_gpus};
pub use home::Home;
use machine::{Machine, Reading};
use parking_lot::Mutex;
use reach_schemas::JobId;
pub use sandbox::{INHERITED, find_or_fetch_bwrap};
pub use settings::{Mount, Server, Settings};
use tokio::{sync::Notify, time::timeout};
use tokio_util::task::TaskTracker;

use crate::{
    bus::Mirror,
    jobs::{Board, Jobs, Rank, Tally},
    routing::Router,
    work::spawn_loop,
};

/// Beyond the time that its jobs get to end, the most that a worker waits to hand them back.
const HAND_BACK_TIME: Duration = Duration::from_secs(5);

pub struct Worker {
    settings: Settings,
    home: Home,
    router: Arc<Router>,
    jobs: Arc<Jobs>,
    board: Arc<Mirror<Board>>,
    machines: Vec<Machine>,
    state: Mutex<State>,
    /// Something may be able to start now.
    has_room: Notify,
    /// The offer may have changed.
    has_news: Notify,
    runs: TaskTracker,
}

#[derive(Default)]
struct State {
    running: HashMap<JobId, Running>,
    /// Jobs that this worker has dealt with, each with the revision which the board has yet to replace.
    passed: HashMap<JobId, u64>,
    is_draining: bool,
    tally: Tally,
}

/// A job that has a slot here, from before its claim until its end is stored.
struct Running {
    rank: Rank,
    machine: usize,
    /// UUIDs.
    cards: Vec<String>,
    signals: Arc<Signals>,
}

impl Worker {
    pub async fn start(
        settings: Settings,
        home: Home,
        router: Arc<Router>,
        jobs: Arc<Jobs>,
    ) -> anyhow::Result<Arc<Self>> {
        let machines = Machine::open_all(&settings, &home).await?;
        let (board, (state, has_room, has_news, runs)) = (jobs.board().await?, Default::default());
        let worker = Arc::new(Self { settings, home, router, jobs, board, machines, state, has_room, has_news, runs });
        worker.check_chosen_cards()?;
        worker.disown_earlier_runs().await?;
        worker.pause_where_unconfined().await;
        let offer = worker.offer();
        worker.jobs.publish_offer(worker.home.id, Some(&offer)).await?;
        for index in 0..worker.machines.len() {
            let watcher = worker.clone();
            spawn_loop("the watch on a machine's GPUs", async move {
                watcher.machines[index].watch(&watcher.settings, || watcher.note_change()).await
            });
        }
        spawn_loop("the scheduler", worker.clone().place_jobs());
        spawn_loop("the clean-up of folders", worker.clone().remove_old_folders());
        let gpus: usize = offer.worker.sites.iter().map(|site| site.gpus.len()).sum();
        tracing::info!(name = %worker.home.name, slots = offer.worker.slots, gpus, "ready");
        Ok(worker)
    }

    /// A card that was asked for by name and is not there is a mistake, not a smaller worker.
    fn check_chosen_cards(&self) -> anyhow::Result<()> {
        let Some(here) = self.machines.iter().find(|machine| machine.host().is_none()) else { return Ok(()) };
        let Reading { unknown_cards, gpu_warning, .. } = here.reading();
        anyhow::ensure!(
            unknown_cards.is_empty(),
            "--gpus names {}, but {}",
            unknown_cards.join(","),
            gpu_warning.unwrap_or("`nvidia-smi -L` shows no such card, or several".into())
        );
        Ok(())
    }

    fn note_change(&self) {
        self.has_room.notify_one();
        self.has_news.notify_one();
    }

    /// Works until `stop` has come and the jobs are done, or until it has come twice and they are handed back.
    pub async fn serve(&self, mut stop: impl AsyncFnMut()) {
        let stopping = async {
            stop().await;
            self.state.lock().is_draining = true;
            self.note_change();
            self.runs.close();
            if !self.runs.is_empty() {
                tracing::info!(
                    running = self.runs.len(),
                    "finishing the running jobs; a second signal hands them back"
                );
            }
            tokio::select! {
                () = self.runs.wait() => {}
                () = stop() => {
                    self.state.lock().running.values().for_each(|job| job.signals.halt(Halt::HandedBack));
                    let _ = timeout(self.settings.kill_after + HAND_BACK_TIME, self.runs.wait()).await;
                }
            }
        };
        tokio::select! {
            () = stopping => {}
            () = self.keep_offering() => {}
        }
        let _ = timeout(Duration::from_secs(2), self.jobs.publish_offer(self.home.id, None)).await;
    }
}
