//! The manifest of one agent folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use reach_schemas::{AllowScope, as_name, strict};
use serde_json::{Value, json};

use super::front_matter::FrontMatter;
use crate::document::Document;

/// The first that exists describes the agent.
pub const INSTRUCTION_FILES: [&str; 4] = ["SOUL.md", "CLAUDE.md", "AGENTS.md", "GEMINI.md"];
const SKILL_FILE: &str = "SKILL.md";

const LARGEST_FILE: usize = 4 << 20;
const LONGEST_DESCRIPTION: usize = 1024;

fn instructions(folder: &Path) -> Option<PathBuf> {
    INSTRUCTION_FILES.iter().map(|name| folder.join(name)).find(|file| file.exists())
}

/// A folder may also be a skill itself.
fn skill_files(folder: &Path) -> Vec<PathBuf> {
    let skills = fs::read_dir(folder.join("skills")).into_iter().flatten().flatten().map(|entry| entry.path());
    let skills = skills.filter(|skill| !super::is_hidden(skill));
    let mut files: Vec<_> =
        skills.chain([folder.into()]).map(|skill| skill.join(SKILL_FILE)).filter(|file| file.exists()).collect();
    files.sort();
    files
}

pub fn is_agent(folder: &Path) -> bool {
    instructions(folder).is_some() || has_skills(folder)
}

pub fn has_skills(folder: &Path) -> bool {
    !skill_files(folder).is_empty()
}

/// Such as a save that failed leaves behind.
pub fn empty_file(folder: &Path) -> Option<PathBuf> {
    instructions(folder).into_iter().chain(skill_files(folder)).find(|file| is_blank(file))
}

/// A power cut can leave a file of zeros.
fn is_blank(file: &Path) -> bool {
    let text = Document::read(file, "an agent's description", LARGEST_FILE).map(|document| document.text);
    text.is_ok_and(|text| text.chars().all(|letter| letter.is_whitespace() || letter == '\0'))
}

fn read(file: &Path) -> anyhow::Result<FrontMatter> {
    let text = Document::read(file, "an agent's description", LARGEST_FILE)?.text;
    let mut fields = FrontMatter::read(&text).map_err(|cause| anyhow!("{}: {cause}", file.display()))?;
    if let Some(scope) = &fields.allow_scope {
        let line = text.lines().position(|line| line.starts_with("allow_scope")).unwrap_or(0) + 1;
        let checked = if scope.is_object() {
            strict::parse::<AllowScope>(scope).map(drop)
        } else {
            Err("write it as {callers: [ID, …]}".into())
        };
        checked.map_err(|cause| anyhow!("{}: allow_scope at line {line}: {cause}", file.display()))?;
    }
    fields.description = fields.description.map(|text| text.chars().take(LONGEST_DESCRIPTION).collect());
    Ok(fields)
}

fn capability(file: &Path) -> anyhow::Result<Value> {
    let FrontMatter { name, description, allow_scope } = read(file)?;
    let name = name.map_or_else(|| super::name_of(file.parent().unwrap_or(file)), |name| as_name(&name));
    let mut capability = json!({"name": name, "description": description});
    for (rule, value) in allow_scope.iter().filter_map(Value::as_object).flatten() {
        ensure!(
            rule == "callers",
            "{}: a skill's allow_scope can have only `callers`; put {rule} into the agent's",
            file.display()
        );
        capability["callers"] = value.clone();
    }
    Ok(capability)
}

/// As a manifest's JSON. A skill that cannot be read is left out, and noted in `faults`.
pub fn describe(folder: &Path, id: &str, faults: &mut Vec<String>) -> anyhow::Result<Value> {
    let own = instructions(folder).as_deref().map(read).transpose()?.unwrap_or_default();
    let (files, mut capabilities, mut broken) = (skill_files(folder), Vec::<Value>::new(), Vec::new());
    for file in &files {
        match capability(file) {
            Ok(skill) if capabilities.iter().any(|known| known["name"] == skill["name"]) => {
                faults.push(format!(
                    "{}: another skill is named {} too, so this one is left out",
                    file.display(),
                    skill["name"]
                ));
            }
            Ok(mut skill) if is_blank(file) => {
                faults.push(format!(
                    "{} is empty and may have lost its `callers`, so only operators may call it",
                    file.display()
                ));
                skill["callers"] = json!([]);
                capabilities.push(skill);
            }
            Ok(skill) => capabilities.push(skill),
            Err(fault) => broken.push(format!("{fault:#}")),
        }
    }
    if files.is_empty() {
        capabilities.push(json!({"name": super::name_of(folder), "description": own.description}));
    }
    // Without any capability it could still be called by its id, around the rules of its skills.
    ensure!(!capabilities.is_empty(), "{} has no skill that can be read: {}", folder.display(), broken.join("; "));
    faults.extend(broken.iter().map(|fault| format!("{fault}; the skill is left out")));
    let agent = json!({"id": id, "name": own.name.unwrap_or(super::name_of(folder)), "description": own.description});
    let mut manifest =
        json!({"agent": agent, "capabilities": capabilities, "allow_scope": own.allow_scope.unwrap_or(json!({}))});
    if let Some(exposed) = manifest["allow_scope"]
        .get_mut("capabilities")
        .and_then(Value::as_array_mut)
        .filter(|_| capabilities.len() < files.len())
    {
        exposed.retain(|name| capabilities.iter().any(|skill| skill["name"] == *name));
    }
    Ok(manifest)
}
