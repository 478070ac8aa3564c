//! Settings files for jobs and workers: the project's, then the user's. They are OpenAGS's files, so other keys are ignored.

use std::{
    collections::BTreeMap,
    env,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{anyhow, ensure};
use reach_schemas::{AutoFix, JobRequest, SandboxKind, Seconds, strict::quoted};
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    document::{Document, from_yaml},
    worker::Server,
};

const LARGEST_FILE: usize = 1 << 20;

/// In a project's folder. The first that exists counts.
const PROJECT_FILES: [&str; 2] = [".agent-reach/config", ".openags/config"];
const ENDINGS: [&str; 3] = ["yaml", "yml", "json"];

/// Each key, with the other words that people would use for it.
const TOP_KEYS: &[(&str, &[&str])] = &[
    ("compute", &[]),
    ("remote_servers", &[]),
    ("experiment_sandbox", &["sandbox", "execution_mode"]),
    ("experiment_timeout", &[]),
    ("compute.gpu_count", &["gpu_count"]),
];
const BLOCK_KEYS: &[(&str, &[&str])] = &[
    ("execution_mode", &["sandbox", "experiment_sandbox", "mode"]),
    ("remote_server", &[]),
    ("gpu_count", &["gpus", "gpu"]),
    ("timeout", &[]),
    ("experiment_timeout", &[]),
    ("auto_fix", &[]),
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    experiment_sandbox: Option<SandboxKind>,
    experiment_timeout: Option<Seconds>,
    remote_servers: Option<Vec<RemoteServer>>,
    compute: Option<Block>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Block {
    execution_mode: Option<SandboxKind>,
    remote_server: Option<String>,
    gpu_count: Option<u32>,
    timeout: Option<Seconds>,
    experiment_timeout: Option<Seconds>,
    auto_fix: Option<AutoFix>,
}

#[derive(Deserialize)]
struct RemoteServer {
    name: Option<String>,
    host: String,
    port: Option<u16>,
    user: Option<String>,
    key_file: Option<String>,
    gpus: Option<Vec<String>>,
}

#[derive(Default)]
pub struct Compute {
    pub sandbox: Option<SandboxKind>,
    pub servers: Vec<Server>,
    remote_server: Option<String>,
    gpus: Option<u32>,
    timeout: Option<Seconds>,
    auto_fix: Option<AutoFix>,
}

fn parse(text: &str) -> Result<File, String> {
    type Keys = BTreeMap<String, IgnoredAny>;

    #[derive(Deserialize)]
    struct Outline {
        compute: Option<Keys>,
    }

    // Ignoring a slip would run a job outside the sandbox that was meant for it.
    let refuse_slips = |keys: Option<Keys>, known: &[(&str, &[&str])]| {
        for key in keys.iter().flat_map(Keys::keys).filter(|key| known.iter().all(|(own, _)| own != key)) {
            let word = key.trim().to_lowercase();
            let is_meant = |(own, others): &&(&str, &[&str])| {
                others.contains(&word.as_str()) || strsim::osa_distance(&word, own) <= own.len().min(12) / 6
            };
            if let Some((meant, _)) = known.iter().find(is_meant) {
                return Err(format!("unknown key {}: did you mean \"{meant}\"?", quoted(key)));
            }
        }
        Ok(())
    };
    let file = from_yaml::<Option<File>>(text)?.unwrap_or_default();
    refuse_slips(from_yaml(text).ok(), TOP_KEYS)?;
    refuse_slips(from_yaml(text).ok().and_then(|Outline { compute }| compute), BLOCK_KEYS)?;
    Ok(file)
}

impl Compute {
    /// `given` stands in for the project's file, which is otherwise looked for from `folder` upwards.
    pub fn load(given: Option<&Path>, folder: &Path) -> anyhow::Result<Self> {
        let home = env::home_dir();
        let config_home =
            env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).or(home.as_ref().map(|home| home.join(".config")));
        let users = [
            config_home.map(|folder| folder.join("agent-reach/config")),
            home.as_ref().map(|home| home.join(PROJECT_FILES[1])),
        ];
        let folder = std::path::absolute(folder)?;
        let above = folder.ancestors().take_while(|folder| Some(*folder) != home.as_deref());
        // Anyone can put a file into /tmp, and it would say where this user's code goes.
        let is_ours =
            |file: &PathBuf| file.metadata().is_ok_and(|file| file.uid() == rustix::process::getuid().as_raw());
        let spellings = |stem: PathBuf| ENDINGS.map(|ending| stem.with_extension(ending));
        let stems = above.flat_map(|folder| PROJECT_FILES.map(|stem| folder.join(stem)));
        let projects = given.map(PathBuf::from).or_else(|| stems.flat_map(spellings).find(is_ours));
        let mut settings = Self::default();
        for path in
            projects.into_iter().chain(users.into_iter().flatten().flat_map(spellings).filter(|file| file.is_file()))
        {
            let text = Document::read(&path, "settings", LARGEST_FILE)?.text;
            let file = parse(&text).map_err(|cause| anyhow!("{} is not valid: {cause}", path.display()))?;
            settings.fill_from(file, home.as_deref());
        }
        Ok(settings)
    }

    /// What is set already stays.
    fn fill_from(&mut self, file: File, home: Option<&Path>) {
        // Forms save a field that was left empty as "".
        let filled = |text: Option<String>| text.filter(|text| !text.is_empty());
        let block = file.compute.unwrap_or_default();
        self.sandbox = self.sandbox.or(block.execution_mode).or(file.experiment_sandbox);
        self.remote_server = self.remote_server.take().or(filled(block.remote_server));
        self.gpus = self.gpus.or(block.gpu_count);
        self.timeout = self.timeout.or(block.timeout).or(block.experiment_timeout).or(file.experiment_timeout);
        self.auto_fix = self.auto_fix.take().or(block.auto_fix);
        for RemoteServer { name, host, port, user, key_file, gpus } in file.remote_servers.unwrap_or_default() {
            let expanded = |path: String| {
                path.strip_prefix("~/").zip(home).map_or(path.clone().into(), |(rest, home)| home.join(rest))
            };
            let (name, key_file) = (filled(name).unwrap_or(host.clone()), filled(key_file).map(expanded));
            if !self.servers.iter().any(|known| known.name == name) {
                self.servers.push(Server {
                    name,
                    host,
                    port,
                    user: filled(user),
                    key_file,
                    gpus: gpus.filter(|cards| !cards.is_empty()),
                });
            }
        }
    }

    /// Fills in what a job leaves open.
    pub fn complete(self, job: &mut JobRequest) -> anyhow::Result<()> {
        job.sandbox = job.sandbox().or(self.sandbox).or(self.remote_server.as_ref().map(|_| SandboxKind::Ssh));
        if job.sandbox == Some(SandboxKind::Ssh) && job.remote_server.is_none() {
            let is_known =
                |name: &String| self.servers.is_empty() || self.servers.iter().any(|server| server.name == *name);
            ensure!(self.remote_server.iter().all(is_known), "compute.remote_server names none of the remote_servers");
            job.remote_server = self.remote_server;
        }
        job.gpus = job.gpus.or(self.gpus);
        job.timeout = job.timeout.or(self.timeout.filter(|timeout| !timeout.0.is_zero()));
        job.auto_fix = job.auto_fix.take().or(self.auto_fix);
        Ok(())
    }
}
