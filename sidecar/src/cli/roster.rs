//! Keeping the agents of `reach run` registered as their files say, through every edit.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use foldhash::HashMap;
use reach_schemas::{AgentId, ErrorCode, Manifest};
use tokio::time::sleep;

use crate::{
    folders::{FOLDER_MARK, Found, PROJECT_MARK, Source, empty_file, mark_of},
    hosting::CommandAgent,
    sidecar::Sidecar,
    work::blocking,
};

/// An edit counts once two readings in a row agree. A file that is half written could lack its allow-list.
const READING_INTERVAL: Duration = Duration::from_millis(400);

pub struct Roster<'a, Equip> {
    sidecar: &'a Sidecar,
    /// Given a manifest, its folder and its project, it sets the endpoint or gives the command.
    equip: Equip,
    served: HashMap<AgentId, Manifest>,
    told: Vec<String>,
}

impl<'a, Equip> Roster<'a, Equip>
where
    Equip: AsyncFnMut(&mut Manifest, Option<&Path>, Option<&str>) -> anyhow::Result<Option<Arc<CommandAgent>>>,
{
    pub fn new(sidecar: &'a Sidecar, equip: Equip) -> Self {
        Self { sidecar, equip, served: HashMap::default(), told: Vec::new() }
    }

    /// Returns only if the first registration fails. After that, an agent whose files are broken stays as it was.
    pub async fn follow(mut self, mut source: Source, first: Found) -> anyhow::Error {
        if let Err(error) = self.apply(&first).await {
            return error;
        }
        source.is_project = Some(first.project.is_some());
        let mut last = Ok(first);
        self.tell(last.iter().flat_map(|found| found.faults.clone()).collect());
        loop {
            sleep(READING_INTERVAL).await;
            let source = source.clone();
            let reading = blocking(move || source.read()).await.map_err(|error| format!("{error:#}"));
            if reading == last {
                let faults = match &reading {
                    Ok(found) => found
                        .faults
                        .iter()
                        .cloned()
                        .chain(self.apply(found).await.err().map(|error| format!("{error:#}")))
                        .collect(),
                    Err(fault) => vec![format!("{fault}; until that is mended, the agent stays as it was")],
                };
                self.tell(faults);
            }
            last = reading;
        }
    }

    fn tell(&mut self, faults: Vec<String>) {
        faults.iter().filter(|fault| !self.told.contains(fault)).for_each(|fault| tracing::warn!("{fault}"));
        self.told = faults;
    }

    /// One agent's failure does not keep the others from their edits.
    async fn apply(&mut self, found: &Found) -> anyhow::Result<()> {
        let mut outcome = Ok(());
        for (manifest, folder) in &found.agents {
            if self.served.get(&manifest.agent.id) != Some(manifest) {
                outcome = outcome.and(self.serve(manifest, folder.as_deref(), found.project.as_deref()).await);
            }
        }
        let is_gone = |id: &AgentId, _: &mut Manifest| {
            outcome.is_ok()
                && !found.agents.iter().any(|(manifest, _)| manifest.agent.id == *id)
                && !found.broken.contains(&id.to_string())
        };
        for (id, _) in Vec::from_iter(self.served.extract_if(is_gone)) {
            self.sidecar.retire(&id).await?;
        }
        outcome
    }

    async fn serve(&mut self, written: &Manifest, folder: Option<&Path>, project: Option<&str>) -> anyhow::Result<()> {
        let (id, mut manifest) = (&written.agent.id, written.clone());
        if let Some(folder) = folder {
            if !self.served.contains_key(id) {
                self.refuse_namesakes(written, project).await?;
            }
            let lists = |manifest: &Manifest| {
                let own = manifest.capabilities.iter().filter_map(|each| each.callers.clone());
                (manifest.allow_scope.clone(), own.collect::<Vec<_>>())
            };
            // At a start, the mesh still knows the rules of the last run.
            let before = self.served.get(id).cloned().or_else(|| self.sidecar.last_manifest_of(id));
            let has_changed = before.is_some_and(|before| lists(&before) != lists(written));
            if let Some(file) = has_changed.then(|| empty_file(folder)).flatten() {
                bail!("{} is empty, so the rules of \"{id}\" stay as they were", file.display());
            }
        }
        let command = (self.equip)(&mut manifest, folder, project).await?;
        while let Err(error) = self.sidecar.host(manifest.clone(), command.clone()).await {
            ensure!(error.code == ErrorCode::BrokerUnavailable, error);
            sleep(Duration::from_millis(250)).await;
        }
        self.served.insert(id.clone(), written.clone());
        Ok(())
    }

    async fn refuse_namesakes(&self, ours: &Manifest, project: Option<&str>) -> anyhow::Result<()> {
        let is_namesake = |other: &Manifest| {
            let differs = |kind| mark_of(other, kind) != mark_of(ours, kind);
            let their_project = mark_of(other, PROJECT_MARK).and(other.agent.id.as_str().split('.').next());
            other.agent.id == ours.agent.id && differs(FOLDER_MARK)
                || project.is_some() && their_project == project && differs(PROJECT_MARK)
        };
        match self.sidecar.find_live(is_namesake).await {
            Some(other) => bail!(
                "another folder is on the mesh as \"{other}\", and the two would mix their calls: give this one another --name"
            ),
            None => Ok(()),
        }
    }
}
