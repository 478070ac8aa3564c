//! The agents at a path: a manifest file, an agent folder, or a project whose folders are agents.

mod agent;
mod front_matter;

use std::{
    fs,
    path::{Path, PathBuf},
};

pub use agent::empty_file;
use anyhow::{Context, anyhow, ensure};
#[cfg(test)]
pub use front_matter::FrontMatter;
use reach_schemas::{AgentId, CallerPattern, MAX_MANIFEST, Manifest, Seconds, as_name};
use serde_json::{Value, json};

use crate::{
    digest::digest,
    document::{Document, from_yaml},
    host,
};

const COMMAND_TIMEOUT: Seconds = Seconds::new(86_400);

/// The keys of `metadata` that tell one folder from another of the same name.
pub const FOLDER_MARK: &str = "folder";
pub const PROJECT_MARK: &str = "project";

#[derive(Clone)]
pub struct Source {
    pub path: PathBuf,
    /// In place of the folder's own.
    pub name: Option<AgentId>,
    /// Its agents are commands, which get stricter defaults.
    pub are_commands: bool,
    /// As found at the start. Ids and allow-lists depend on it, so a new subfolder must not change it.
    pub is_project: Option<bool>,
}

#[derive(Default, PartialEq)]
pub struct Found {
    /// Each with its folder, unless it is from a manifest file.
    pub agents: Vec<(Manifest, Option<PathBuf>)>,
    pub project: Option<String>,
    /// Agents of a project that are there but cannot be read.
    pub broken: Vec<String>,
    pub faults: Vec<String>,
}

/// Without dots: `a.*` must not take in the agents of a project `a.b`.
fn name_of(folder: &Path) -> String {
    as_name(&folder.file_name().unwrap_or_default().to_string_lossy()).replace('.', "-")
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Equal for one folder on one machine.
fn mark(folder: &Path) -> Value {
    format!("{:016x}", digest(&[host::name().as_bytes(), folder.as_os_str().as_encoded_bytes()]) as u64).into()
}

pub fn mark_of<'m>(manifest: &'m Manifest, kind: &str) -> Option<&'m Value> {
    manifest.agent.metadata.as_ref()?.get(kind)
}

pub fn invalid(path: &Path, cause: String) -> anyhow::Error {
    anyhow!("{} is not a valid manifest: {cause}", path.display())
}

/// The manifest of one agent, not yet checked: that of a file or a folder, or for a URL one that names it as an A2A card.
pub fn read_document(path: &Path) -> anyhow::Result<Value> {
    if let Some(url) = path.to_str().filter(|text| text.starts_with("http://") || text.starts_with("https://")) {
        return Ok(json!({"a2a_card": url}));
    }
    if path.is_dir() {
        let found = Source { path: path.into(), name: None, are_commands: false, is_project: None }.read()?;
        found.faults.iter().for_each(|fault| tracing::warn!("{fault}"));
        ensure!(found.project.is_none(), "{} is a project of several agents: name one of its folders", path.display());
        return Ok(serde_json::to_value(&found.agents[0].0)?);
    }
    let Document { text, is_json } = Document::read(path, "a manifest", MAX_MANIFEST)?;
    if is_json { Manifest::parse_json(text.as_bytes()) } else { from_yaml(&text) }.map_err(|cause| invalid(path, cause))
}

impl Source {
    pub fn read(&self) -> anyhow::Result<Found> {
        if !self.path.is_dir() {
            ensure!(self.name.is_none(), "--name is for folders; a manifest has its own");
            return Ok(Found { agents: vec![(self.read_file()?, None)], ..Default::default() });
        }
        let root = self.path.canonicalize()?;
        let name = self.name.as_ref().map_or_else(|| name_of(&root), |name| name.as_str().replace('.', "-"));
        let is_member = |folder: &PathBuf| !folder.ends_with("skills") && !is_hidden(folder) && agent::is_agent(folder);
        let entries = fs::read_dir(&root).with_context(|| format!("cannot read {}", root.display()))?;
        let mut members: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_member).collect();
        members.sort();
        let mut found = Found::default();
        let has_soul = |folder: &PathBuf| folder.join(agent::INSTRUCTION_FILES[0]).exists();
        // A cloned repository or a folder of notes often has an instruction file too.
        let is_one_agent = members.is_empty()
            || !self.are_commands && agent::is_agent(&root)
            || (agent::has_skills(&root) || has_soul(&root)) && !members.iter().any(has_soul);
        if !self.is_project.unwrap_or(!is_one_agent) {
            let files = agent::INSTRUCTION_FILES.join(", ");
            ensure!(
                agent::is_agent(&root),
                "{} is no agent's folder: it has none of {files} or skills/*/SKILL.md",
                root.display()
            );
            found.agents.push((self.describe(&root, &name, "*", &[], &mut found.faults)?, Some(root)));
            return Ok(found);
        }
        // At a project's top, the other instruction files are what its agents have in common.
        members.extend(Some(root.clone()).filter(has_soul));
        let siblings: Vec<_> = members.iter().map(|folder| name_of(folder)).collect();
        for (index, folder) in members.into_iter().enumerate() {
            let id = format!("{name}.{}", siblings[index]);
            let described = match siblings[..index].contains(&siblings[index]) {
                true => Err(anyhow!("{} would be a second {id}: rename it", folder.display())),
                false => self.describe(&folder, &id, &format!("{name}.*"), &siblings, &mut found.faults),
            };
            match described {
                Ok(mut manifest) => {
                    manifest.agent.metadata.get_or_insert_default()[PROJECT_MARK] = mark(&root);
                    found.agents.push((manifest, Some(folder)));
                }
                Err(fault) => {
                    found.faults.push(format!("{fault:#}"));
                    found.broken.push(id);
                }
            }
        }
        Ok(Found { project: Some(name), ..found })
    }

    fn read_file(&self) -> anyhow::Result<Manifest> {
        let manifest = read_document(&self.path)
            .and_then(|document| self.complete(document, "*").map_err(|cause| invalid(&self.path, cause)))?;
        ensure!(
            manifest.agent.a2a_card.is_none(),
            "an A2A agent runs by itself: give its manifest to `reach up --manifest`"
        );
        Ok(manifest)
    }

    /// `callers` may call it unless it says otherwise. In its lists, the name of one of its `siblings` means that agent.
    fn describe(
        &self,
        folder: &Path,
        id: &str,
        callers: &str,
        siblings: &[String],
        faults: &mut Vec<String>,
    ) -> anyhow::Result<Manifest> {
        let mut document = agent::describe(folder, id, faults)?;
        let qualify = |rules: &mut Value| {
            for caller in rules.get_mut("callers").and_then(Value::as_array_mut).into_iter().flatten() {
                if let Some(sibling) = siblings.iter().find(|sibling| *caller == **sibling) {
                    *caller = callers.replace('*', sibling).into();
                }
            }
        };
        qualify(&mut document["allow_scope"]);
        document["capabilities"].as_array_mut().into_iter().flatten().for_each(qualify);
        document["agent"]["metadata"] = json!({FOLDER_MARK: mark(folder)});
        self.complete(document, callers).map_err(|cause| anyhow!("{}: {cause}", folder.display()))
    }

    /// A command often has a shell, and edits its folder.
    fn complete(&self, document: Value, callers: &str) -> Result<Manifest, String> {
        let has_own_limit = document.get("agent").unwrap_or(&document).get("max_concurrency").is_some();
        let mut manifest = Manifest::from_value(document)?;
        if self.are_commands {
            let (agent, everyone) = (&mut manifest.agent, CallerPattern::try_from(callers.to_owned())?);
            if agent.endpoint.is_some()
                || agent.health.is_some()
                || manifest.capabilities.iter().any(|each| each.endpoint.is_some())
            {
                return Err("with --exec the command is the agent, so it has no `endpoint` or `health`".into());
            }
            if !has_own_limit {
                agent.max_concurrency = std::num::NonZeroU32::MIN;
            }
            (agent.timeout, agent.run_timeout) =
                (agent.timeout.or(Some(COMMAND_TIMEOUT)), agent.run_timeout.or(Some(COMMAND_TIMEOUT)));
            manifest.allow_scope.callers.get_or_insert(vec![everyone]);
        }
        Ok(manifest)
    }
}
