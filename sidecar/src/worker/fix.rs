//! Asking an agent on the mesh to mend a job's code.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context as _, anyhow, bail, ensure};
use reach_schemas::{AgentId, AgentState, CapabilityName, ErrorCode, check_path, strict};
use serde::Deserialize;
use serde_json::json;
use tokio::{io::AsyncWriteExt, process::Command};

use super::Worker;
use crate::{
    access::Trust,
    call::{ANSWERS, Call, Context, Envelope, Payload},
    jobs::{End, Job},
    stored::to_json,
};

/// How much of the log and of the sources a fixer is shown.
pub const LOG_SHOWN: usize = 16 << 10;
const LARGEST_SOURCE: u64 = 128 << 10;
const SOURCES_SHOWN: usize = 512 << 10;

const LARGEST_REPLY: usize = 8 << 20;
const FIXER_TIMEOUT: Duration = Duration::from_secs(600);

/// A reply that does not parse is sent back once, with the reason.
const TRIES: usize = 2;

const CODE_ENDINGS: [&str; 22] = [
    "py", "sh", "bash", "r", "jl", "m", "js", "ts", "rs", "go", "c", "cc", "cpp", "cu", "h", "java", "lua", "yaml",
    "yml", "toml", "cfg", "ini",
];

type Texts = BTreeMap<String, String>;

pub struct Fix {
    /// Only those that differ.
    pub files: Texts,
    pub diff: String,
    /// From an agent that no operator has registered.
    pub is_agents: bool,
}

#[derive(Deserialize)]
struct Reply {
    files: Texts,
}

/// The code among `paths`, read before the job can change it. Files that the command names come first.
pub fn read_sources(work: &Path, mut paths: Vec<PathBuf>, command: &[String]) -> Texts {
    let is_named = |path: &Path| path.to_str().is_some_and(|path| command.iter().any(|word| word.contains(path)));
    let is_code = |path: &Path| {
        path.extension().is_some_and(|ending| CODE_ENDINGS.iter().any(|code| ending.eq_ignore_ascii_case(code)))
    };
    // Hidden files are where people keep their keys.
    paths.retain(|path| {
        (is_named(path) || is_code(path)) && !path.iter().any(|part| part.as_encoded_bytes().starts_with(b"."))
    });
    paths.sort_by_cached_key(|path| (!is_named(path), path.components().count(), path.clone()));
    paths.dedup();
    let mut room = SOURCES_SHOWN as u64;
    let read = |path: PathBuf| {
        let size = fs::symlink_metadata(work.join(&path)).ok().filter(fs::Metadata::is_file)?.len();
        let text = (size <= LARGEST_SOURCE.min(room)).then(|| fs::read_to_string(work.join(&path)).ok())??;
        room -= size;
        Some((path.to_str()?.to_owned(), text))
    };
    paths.into_iter().filter_map(read).collect()
}

impl Worker {
    /// The error says why there is no fix.
    pub(super) async fn ask_for_fix(
        &self,
        job: &Job,
        capability: &str,
        end: &End,
        log: &str,
        sources: &Texts,
    ) -> anyhow::Result<Fix> {
        let capability: CapabilityName = capability.parse().map_err(anyhow::Error::msg)?;
        let mut question = json!({
            "job_id": job.id,
            "attempt": job.attempt_number(),
            "command": job.request.command,
            "exit_code": end.exit_code,
            "log": log,
            "files": sources,
        });
        let mut rejection = anyhow!("the fixer was not asked");
        for _ in 0..TRIES {
            let (Reply { files }, is_agents) = self.call_fixer(job, &capability, to_json(&question)).await?;
            let plain = |(path, text): (String, String)| (path.trim_start_matches("./").to_owned(), text);
            let files: Texts =
                files.into_iter().map(plain).filter(|(path, text)| sources.get(path) != Some(text)).collect();
            ensure!(!files.is_empty(), "the fixer changed nothing");
            match self.check_syntax(job, &files).await {
                Ok(()) => return Ok(Fix { diff: diff(sources, &files), files, is_agents }),
                Err(fault) => rejection = fault,
            }
            question["rejected"] = json!({"files": files, "reason": rejection.to_string()});
        }
        bail!("the fixer's reply was rejected: {rejection}")
    }

    /// Its reply will run here, so it must be an agent whose jobs this worker would run, and provably that agent.
    /// Each comes with whether it registered itself. Any user could have done that, so those are asked only if neither
    /// the job's sender nor an operator has provided one.
    fn fixers(&self, job: &Job, capability: &CapabilityName) -> Vec<(AgentId, bool)> {
        let (directory, now) = (self.router.registry.directory(), self.router.registry.now());
        let is_trusted = |agent: &&AgentId| {
            self.settings.allow.iter().any(|pattern| pattern.matches(agent))
                && directory
                    .instances_of(agent)
                    .iter()
                    .all(|instance| instance.lease.is_verified() || instance.state(now) == AgentState::Expired)
        };
        let providers =
            directory.providers(capability, 0).flatten().filter(|instance| instance.state(now) != AgentState::Expired);
        let mut fixers: Vec<_> = providers.map(|instance| instance.agent()).filter(is_trusted).cloned().collect();
        fixers.dedup();
        let is_agents = |agent: &AgentId| {
            let mut in_force =
                directory.instances_of(agent).iter().filter(|each| each.state(now) != AgentState::Expired);
            in_force.any(|instance| instance.lease.registrant != Trust::Operator)
        };
        let is_provided = |agent: &AgentId| !is_agents(agent) || job.envelope.sender.id.as_ref() == Some(agent);
        if fixers.iter().any(is_provided) {
            fixers.retain(is_provided);
        }
        fixers.iter().map(|agent| (agent.clone(), is_agents(agent))).collect()
    }

    async fn call_fixer(
        &self,
        job: &Job,
        capability: &CapabilityName,
        question: Vec<u8>,
    ) -> anyhow::Result<(Reply, bool)> {
        self.router.bus.until_connected().await;
        self.router.registry.catch_up().await?;
        let (asked, payload) = (&job.envelope, Payload::new(question.into()).await);
        let mut failure = anyhow!("no verified agent that this worker allows (--allow) offers \"{capability}\"");
        for (fixer, is_agents) in self.fixers(job, capability) {
            // A chain of its own: the submitter may be its own fixer.
            let context = Context {
                chain: Vec::new(),
                hops: 0,
                parent: Some(asked.call),
                outer_span: Some(asked.call),
                ..asked.context.clone()
            };
            let envelope = Envelope {
                call: Envelope::new_call_id(),
                sender: asked.sender.clone(),
                request_id: rand::random::<u128>().into(),
                content_type: Some("application/json".into()),
                context,
            };
            let (target, capability, timeout) = (Some(fixer.clone()), Some(capability.clone()), Some(FIXER_TIMEOUT));
            let received = tokio::time::Instant::now();
            let call = Call {
                target,
                capability,
                providers: None,
                timeout,
                received,
                takes_stream: false,
                envelope,
                payload: payload.clone(),
            };
            let answering = async {
                let answer = self.router.call(&call, None).await?.answer;
                let body = answer
                    .body
                    .collect(&ANSWERS, LARGEST_REPLY, || ErrorCode::TooLarge.because("Its reply is too large."))
                    .await?;
                ensure!(
                    answer.head.failure().is_none(),
                    "HTTP {}: {}",
                    answer.head.status,
                    strict::quoted(&String::from_utf8_lossy(&body))
                );
                strict::from_json(&body)
                    .map_err(|cause| anyhow!("its reply is not {{\"files\": {{path: text}}}}: {cause}"))
            };
            match answering.await {
                Ok(reply) => return Ok((reply, is_agents)),
                Err(error) => failure = anyhow!("the fixer \"{fixer}\" failed: {error}"),
            }
        }
        Err(failure)
    }

    /// Only parses. A language whose parser is not on this machine passes.
    async fn check_syntax(&self, job: &Job, files: &Texts) -> anyhow::Result<()> {
        let profile = job.request.profile.as_ref().and_then(|name| self.settings.profiles.get(name));
        let python =
            profile.map(|path| path.join("bin/python3")).filter(|path| path.exists()).unwrap_or("python3".into());
        for (path, text) in files {
            check_path(path).map_err(anyhow::Error::msg)?;
            let fault = match Path::new(path).extension().and_then(|ending| ending.to_str()) {
                Some("py") => {
                    complaint(&python, &["-I", "-c", "import ast, sys; ast.parse(sys.stdin.buffer.read())"], text).await
                }
                Some("sh" | "bash") => complaint("bash".as_ref(), &["-n"], text).await,
                Some("json") => strict::from_json::<serde::de::IgnoredAny>(text.as_bytes()).err(),
                _ => None,
            };
            fault.map_or(Ok(()), |fault| Err(anyhow!("{path} does not parse: {fault}")))?;
        }
        crate::jobs::archive::of_texts(files).map(drop).context("its paths clash")
    }
}

/// The end of what the parser says, if it fails.
async fn complaint(parser: &Path, arguments: &[&str], text: &str) -> Option<String> {
    let mut command = Command::new(parser);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().ok()?;
    let mut input = child.stdin.take()?;
    let (_, output) = tokio::join!(async move { input.write_all(text.as_bytes()).await }, child.wait_with_output());
    let said = String::from_utf8_lossy(&output.ok().filter(|output| !output.status.success())?.stderr).into_owned();
    let lines: Vec<_> = said.lines().map(str::trim).collect();
    Some(lines[lines.len().saturating_sub(4)..].join(" "))
}

fn diff(before: &Texts, after: &Texts) -> String {
    let one = |(path, new): (&String, &String)| {
        let old = before.get(path).map_or("", String::as_str);
        let changes = similar::TextDiff::configure().timeout(Duration::from_millis(200)).diff_lines(old, new.as_str());
        changes.unified_diff().header(&format!("a/{path}"), &format!("b/{path}")).to_string()
    };
    after.iter().map(one).collect()
}
