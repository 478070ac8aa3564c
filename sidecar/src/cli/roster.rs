//! Keeping the agents of `reach run` registered as their files say, through every edit.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::ensure;
use foldhash::HashMap;
use reach_schemas::{AgentId, ErrorCode, Manifest};
use tokio::time::sleep;

use crate::{
    folders::{Found, Source, mark_of},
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
    pub async fn follow(mut self, source: Source, first: Found) -> anyhow::Error {
        if let Err(error) = self.apply(&first).await {
            return error;
        }
        let (project, mut last) = (first.project.clone(), Ok(first));
        self.tell(last.iter().flat_map(|found| found.faults.clone()).collect());
        loop {
            sleep(READING_INTERVAL).await;
            let source = source.clone();
            let reading = blocking(move || source.read()).await.map_err(|error| format!("{error:#}"));
            if reading == last {
                let faults = match &reading {
                    // Its agents' ids and allow-lists would change with that.
                    Ok(found) if found.project != project => {
                        vec!["a change between an agent's folder and a project takes a restart".into()]
                    }
                    Ok(found) => found
                        .faults
                        .iter()
                        .cloned()
                        .chain(self.apply(found).await.err().map(|error| format!("{error:#}")))
                        .collect(),
                    Err(fault) => vec![fault.clone()],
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
        if folder.is_some() && !self.served.contains_key(id) {
            let is_namesake =
                self.sidecar.live_manifests(id).await.iter().any(|other| mark_of(other) != mark_of(written));
            ensure!(
                !is_namesake,
                "another agent is on the mesh as \"{id}\", and the two would share their calls: give this one another --name"
            );
        }
        let command = (self.equip)(&mut manifest, folder, project).await?;
        while let Err(error) = self.sidecar.host(manifest.clone(), command.clone()).await {
            ensure!(error.code == ErrorCode::BrokerUnavailable, error);
            sleep(Duration::from_millis(250)).await;
        }
        self.served.insert(id.clone(), written.clone());
        Ok(())
    }
}
