//! A machine that a worker runs jobs on: its sandboxes, and what its cards were last seen to do.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use parking_lot::Mutex;
use reach_schemas::{Gpu, GpuState, Pause, SandboxKind};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    gpus::{self, DETECTION_TIMEOUT, Found},
    home::Home,
    sandbox::{Docker, Local, Sandbox, Ssh},
    settings::Settings,
};

/// Cards are given out only on a reading this young.
const FRESH_FOR: Duration = Duration::from_secs(2);
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
const UNREACHABLE_INTERVAL: Duration = Duration::from_secs(3);

pub struct Machine {
    /// `None` for the worker's own.
    pub ssh: Option<Arc<Ssh>>,
    pub sandboxes: Vec<(SandboxKind, Arc<dyn Sandbox>)>,
    pub paused: Mutex<Vec<Pause>>,
    reading: Mutex<Reading>,
    is_wanted: Notify,
}

#[derive(Clone, Default)]
pub struct Reading {
    pub cards: Vec<Gpu>,
    pub gpu_warning: Option<String>,
    /// Chosen by the operator, and not there.
    pub unknown_cards: Vec<String>,
    pub is_reachable: bool,
    taken: Option<Instant>,
    /// Rises when cards are let go, which outdates a reading that is being taken.
    edition: u64,
    is_swept: bool,
}

impl Reading {
    pub fn is_fresh(&self) -> bool {
        self.taken.is_some_and(|taken| taken.elapsed() < FRESH_FOR)
    }
}

impl Machine {
    /// In the order of the sandboxes. Fails unless at least one can be used now.
    pub async fn open_all(settings: &Settings, home: &Home) -> anyhow::Result<Vec<Self>> {
        let machine = |ssh, sandboxes| Self {
            ssh,
            sandboxes,
            paused: Mutex::default(),
            reading: Mutex::default(),
            is_wanted: Notify::new(),
        };
        let (mut here, cache) = (Vec::<(_, Arc<dyn Sandbox>)>::new(), home.path.join("environments"));
        for kind in &settings.sandboxes {
            match kind {
                SandboxKind::Local => here.push((*kind, Arc::new(Local(settings.confinement(home))))),
                SandboxKind::Docker => {
                    let docker = Docker::open(home.id, cache.join("docker"))
                        .await
                        .context("the docker sandbox cannot be used")?;
                    here.push((*kind, Arc::new(docker)));
                }
                SandboxKind::Ssh => {}
            }
        }
        let remote = settings.servers.iter().map(|server| Arc::new(Ssh::new(server.clone(), home.id, settings)));
        let mut machines: Vec<_> =
            remote.map(|ssh| machine(Some(ssh.clone()), vec![(SandboxKind::Ssh, ssh)])).collect();
        if !here.is_empty() {
            let place = if settings.sandboxes[0] == SandboxKind::Ssh { machines.len() } else { 0 };
            machines.insert(place, machine(None, here));
        }
        let looks = futures_util::future::join_all(machines.iter().map(|machine| machine.look(settings))).await;
        let mut failures: Vec<_> = looks.into_iter().filter_map(Result::err).collect();
        if !failures.is_empty() && !machines.iter().any(|machine| machine.reading().is_reachable) {
            return Err(failures.remove(0));
        }
        failures.iter().for_each(|failure| tracing::warn!("{failure:#}"));
        Ok(machines)
    }

    pub fn host(&self) -> Option<String> {
        self.ssh.as_ref().map(|ssh| ssh.server.name.clone())
    }

    pub fn reading(&self) -> Reading {
        self.reading.lock().clone()
    }

    /// What was read no longer holds. A new reading is taken at once.
    pub fn outdate(&self) {
        let mut reading = self.reading.lock();
        (reading.taken, reading.edition) = (None, reading.edition + 1);
        self.is_wanted.notify_one();
    }

    pub fn want_fresh_reading(&self) {
        self.is_wanted.notify_one();
    }

    /// Takes readings for ever, and calls `on_reading` after each.
    pub async fn watch(&self, settings: &Settings, on_reading: impl Fn()) {
        loop {
            let before = self.reading();
            let _ = timeout(
                if before.is_reachable { IDLE_INTERVAL } else { UNREACHABLE_INTERVAL },
                self.is_wanted.notified(),
            )
            .await;
            if self.reading.lock().is_fresh() {
                continue;
            }
            if let Err(error) = self.look(settings).await {
                before.is_reachable.then(|| tracing::warn!("{error:#}"));
                tokio::time::sleep(FRESH_FOR).await;
            }
            on_reading();
        }
    }

    async fn look(&self, settings: &Settings) -> anyhow::Result<()> {
        let Reading { edition, is_swept, .. } = self.reading();
        let detecting = async {
            let Some(ssh) = &self.ssh else { return detect_here(settings).await };
            if !is_swept {
                ssh.sweep().await?;
            }
            ssh.detect().await
        };
        let found = timeout(DETECTION_TIMEOUT, detecting).await.context("nvidia-smi does not answer").flatten();
        let mut reading = self.reading.lock();
        reading.is_reachable = found.is_ok() || self.ssh.is_none();
        let found = found.inspect_err(|error| reading.gpu_warning = self.ssh.is_none().then(|| format!("{error:#}")));
        let Found { cards, warning, unknown } =
            found.with_context(|| format!("cannot look at {}", self.host().unwrap_or("this machine's GPUs".into())))?;
        if let Some(warning) = warning.as_ref().filter(|_| warning != reading.gpu_warning) {
            tracing::warn!(host = self.host(), "GPUs may be missing: {warning}");
        }
        (reading.cards, reading.gpu_warning, reading.unknown_cards) = (cards, warning, unknown);
        (reading.taken, reading.is_swept) = ((reading.edition == edition).then(Instant::now), true);
        Ok(())
    }
}

async fn detect_here(settings: &Settings) -> anyhow::Result<Found> {
    let mut found = gpus::detect(&settings.gpus).await?;
    for card in &mut found.cards {
        let lock = gpus::try_lock(&settings.lock_folder, &card.uuid);
        if lock.with_context(|| format!("cannot lock a card in {}", settings.lock_folder.display()))?.is_none() {
            card.state = GpuState::InUse;
        }
    }
    Ok(found)
}
