//! `reach job submit`

use std::{
    num::NonZeroU32,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::anyhow;
use clap::builder::FalseyValueParser;
use reach_client::Client;
use reach_schemas::{
    AgentId, AutoFix, Command, JobId, JobRequest, JobView, LogsQuery, Name, RequestId, SandboxKind, Scalar, Seconds,
    Size, TaskStatus, strict,
};

use super::{folder::Folder, show, sweep, transfer};
use crate::{
    cli::{
        compute::Compute,
        options::{ClientOptions, Place},
        output,
        serving::StopSignals,
    },
    document::{Document, from_yaml},
    stored::to_json,
};

const LARGEST_JOB_FILE: usize = 8 << 20;

/// A followed job that has not started by then is said to wait, and why.
const QUIET_WAIT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Submit {
    /// The command, or as one word a script for `sh -c`
    #[arg(last = true, value_name = "CMD", required_unless_present = "file")]
    command: Vec<String>,
    /// A JSON or YAML file with the fields of POST /v1/jobs. Flags win over it
    #[arg(short, long, env = "REACH_JOB_FILE")]
    file: Option<PathBuf>,
    /// Send this folder along, without what .gitignore names [default: only files that the command names]
    #[arg(long, env = "REACH_JOB_DIR")]
    dir: Option<PathBuf>,
    /// List the files that would be sent, and submit nothing
    #[arg(long, env = "REACH_DRY_RUN", value_parser = FalseyValueParser::new())]
    dry_run: bool,
    /// Print its output, and exit with its exit code. Ctrl-C leaves it running
    #[arg(long, env = "REACH_FOLLOW", value_parser = FalseyValueParser::new())]
    follow: bool,
    /// A label for lists
    #[arg(long, env = "REACH_JOB_NAME")]
    name: Option<String>,
    #[arg(long, env = "REACH_JOB_GPUS", value_name = "N")]
    gpus: Option<u32>,
    /// Of each card, such as 80GB
    #[arg(long, env = "REACH_JOB_GPU_MEMORY", value_name = "SIZE")]
    gpu_memory: Option<Size>,
    /// Such as H100
    #[arg(long, env = "REACH_JOB_GPU_MODEL", value_name = "MODEL")]
    gpu_model: Option<String>,
    /// A variable for the job (repeatable)
    #[arg(short, long, env = "REACH_JOB_ENV", value_name = "NAME=VALUE", value_parser = assignment)]
    env: Vec<(String, String)>,
    /// One job for each value, or combination of values. Commas within brackets or quotes do not separate (repeatable)
    #[arg(long, env = "REACH_JOB_SWEEP", value_name = "NAME=A,B", value_parser = assignment)]
    sweep: Vec<(String, String)>,
    /// A Python package to install (repeatable)
    #[arg(long = "requirement", env = "REACH_JOB_REQUIREMENT", value_name = "PACKAGE")]
    requirements: Vec<String>,
    /// A data folder of the worker's (repeatable)
    #[arg(long = "mount", env = "REACH_JOB_MOUNT", value_name = "NAME", value_delimiter = ',')]
    mounts: Vec<Name>,
    /// A conda or venv environment of the worker's
    #[arg(long, env = "REACH_JOB_PROFILE", value_name = "NAME")]
    profile: Option<Name>,
    /// A secret of the worker's (repeatable)
    #[arg(long = "secret", env = "REACH_JOB_SECRET", value_name = "NAME", value_delimiter = ',')]
    secrets: Vec<Name>,
    /// local, docker or ssh
    #[arg(long, env = "REACH_JOB_SANDBOX", value_name = "KIND")]
    sandbox: Option<SandboxKind>,
    /// Run it in a container of this image
    #[arg(long, env = "REACH_JOB_IMAGE")]
    image: Option<String>,
    /// The container's memory [default: 4GiB]
    #[arg(long, env = "REACH_JOB_MEMORY", value_name = "SIZE")]
    memory: Option<Size>,
    /// Give the container a network
    #[arg(long, env = "REACH_JOB_NETWORK", value_parser = FalseyValueParser::new())]
    network: bool,
    /// Run it on this SSH host of the worker's
    #[arg(long, env = "REACH_JOB_REMOTE_SERVER", value_name = "NAME")]
    remote_server: Option<String>,
    #[arg(long, env = "REACH_JOB_QUEUE", value_name = "NAME")]
    queue: Option<Name>,
    /// Higher runs first [default: 0]
    #[arg(long, env = "REACH_JOB_PRIORITY", value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    #[arg(long, env = "REACH_JOB_WORKER", value_name = "NAME")]
    worker: Option<Name>,
    /// For one run [default: none]
    #[arg(long, env = "REACH_JOB_TIMEOUT", value_name = "DURATION")]
    timeout: Option<Seconds>,
    /// How long it may wait for a worker [default: 7d]
    #[arg(long, env = "REACH_JOB_EXPIRES_IN", value_name = "DURATION")]
    expires_in: Option<Seconds>,
    /// How many runs may be lost with their worker [default: 3]
    #[arg(long, env = "REACH_JOB_MAX_ATTEMPTS", value_name = "N")]
    max_attempts: Option<NonZeroU32>,
    /// Keep only these files (repeatable) [default: all that it creates or changes]
    #[arg(long = "output", env = "REACH_JOB_OUTPUT", value_name = "GLOB")]
    outputs: Vec<String>,
    /// Start only once this job has succeeded (repeatable)
    #[arg(long, env = "REACH_JOB_AFTER", value_name = "ID", value_delimiter = ',')]
    after: Vec<JobId>,
    /// When it fails, have an agent mend its code and run it again
    #[arg(long, env = "REACH_JOB_AUTO_FIX", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auto_fix: Option<bool>,
    /// A repeat with this key gets the same job [default: a new one]
    #[arg(long, env = "REACH_JOB_REQUEST_ID", value_name = "KEY")]
    request_id: Option<RequestId>,
    /// Deliver the finished job to the sender's own endpoint
    #[arg(long, env = "REACH_JOB_CALLBACK", value_parser = FalseyValueParser::new())]
    callback: bool,
    /// Submit as this agent
    #[arg(long, env = "REACH_CALL_SENDER", value_name = "ID")]
    sender: Option<AgentId>,
    /// Settings, in place of the project's .openags/config.yaml
    #[arg(long, env = "REACH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The Reach-Context of the call being served, which makes the job a part of it
    #[arg(long, env = "REACH_CONTEXT", value_name = "CONTEXT")]
    context: Option<String>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("give NAME=VALUE")
}

fn read_job_file(path: &Path) -> anyhow::Result<JobRequest> {
    let Document { text, is_json } = Document::read(path, "a job", LARGEST_JOB_FILE)?;
    // Read as text, a version such as 3.10 does not turn into 3.1.
    let json =
        if is_json { Ok(text.into_bytes()) } else { from_yaml::<JobRequest<String>>(&text).map(|job| to_json(&job)) };
    json.and_then(|json| strict::from_json(&json))
        .map_err(|cause| anyhow!("{} is not a valid job: {cause}", path.display()))
}

impl Submit {
    pub async fn run(mut self, place: &Place, options: &ClientOptions) -> anyhow::Result<ExitCode> {
        let (dir, context) = (self.dir.take(), self.context.take());
        let compute = Compute::load(self.config.as_deref(), dir.as_deref().unwrap_or(".".as_ref()))?;
        let (is_dry_run, follow, mut job) = (self.dry_run, self.follow, self.request()?);
        compute.complete(&mut job)?;
        job.check().map_err(|cause| anyhow!("the job is not valid: {cause}"))?;
        let data_dir = place.data_dir().ok().map(|folder| folder.path().into());
        let folder = match &dir {
            Some(dir) => Some(Folder::whole(dir, data_dir)?),
            None if job.bundle.is_some() => None,
            None => Folder::named_by(&named_words(&job), data_dir)?,
        };
        let files = folder
            .iter()
            .flat_map(|folder| &folder.entries)
            .filter_map(|(path, size)| Some((path.to_string_lossy(), (*size)?)));
        if is_dry_run {
            match options.json {
                true => output::json(
                    &serde_json::json!({"job": job, "files": files.map(|(path, _)| path).collect::<Vec<_>>()}),
                )?,
                false => files
                    .into_iter()
                    .try_for_each(|(path, size)| output::line(format!("{size:>12}  {}", output::plain(&path))))?,
            }
            return Ok(ExitCode::SUCCESS);
        }
        if dir.is_none() && folder.is_some() {
            let names: Vec<_> = files.map(|(path, _)| output::plain(&path)).collect();
            eprintln!("Sending only {}; `--dir .` sends the whole folder.", names.join(", "));
        }
        let client = options.client(place)?.within(context.as_deref())?;
        if let Some(folder) = folder {
            job.bundle = Some(transfer::upload(&client, folder).await?);
        }
        let submitted = client.submit_job(&job).await?;
        if follow {
            return follow_job(&client, &submitted, options.json).await;
        }
        submitted
            .reason
            .iter()
            .filter(|reason| reason.starts_with("no worker"))
            .for_each(|reason| eprintln!("It waits: {}.", output::plain(reason)));
        if options.json { output::json(&submitted) } else { output::line(submitted.job_id) }.map(|()| ExitCode::SUCCESS)
    }

    fn request(self) -> anyhow::Result<JobRequest> {
        let mut job = self.file.as_deref().map(read_job_file).transpose()?.unwrap_or_default();
        macro_rules! take {
            ($($field:ident),*) => { $(job.$field = self.$field.or(job.$field.take());)* };
        }
        take!(
            name,
            gpus,
            gpu_memory,
            gpu_model,
            profile,
            sandbox,
            image,
            memory,
            remote_server,
            queue,
            priority,
            worker
        );
        take!(timeout, expires_in, max_attempts, request_id, sender);
        match &self.command[..] {
            [] => {}
            [script] if script.contains(char::is_whitespace) => job.command = Some(Command::Shell(script.clone())),
            words => job.command = Some(Command::Arguments(words.iter().cloned().map(Scalar).collect())),
        }
        job.env.extend(self.env.into_iter().map(|(name, value)| (name, Scalar(value))));
        // A flag replaces the file's values of its variable, and adds to those of earlier flags.
        self.sweep.iter().for_each(|(name, _)| drop(job.sweep.remove(name)));
        for (name, list) in self.sweep {
            let values = sweep::values(&list).map_err(|cause| anyhow!("--sweep {name}: {cause}"))?;
            job.sweep.entry(name).or_default().extend(values.into_iter().map(Scalar));
        }
        job.requirements.extend(self.requirements);
        job.mounts.extend(self.mounts);
        job.secrets.extend(self.secrets);
        job.after.extend(self.after);
        job.outputs = Some(self.outputs).filter(|globs| !globs.is_empty()).or(job.outputs.take());
        job.network = self.network.then_some(true).or(job.network);
        job.callback = self.callback.then_some(true).or(job.callback);
        if self.auto_fix.is_some_and(|is_on| !is_on || job.fixer().is_none()) {
            job.auto_fix = self.auto_fix.map(AutoFix::Switch);
        }
        job.request_id.get_or_insert_with(|| rand::random::<u128>().into());
        Ok(job)
    }
}

/// The words of its command that could be files which it needs and does not have.
fn named_words(job: &JobRequest) -> Vec<String> {
    let words = match &job.command {
        Some(Command::Shell(script)) => script.split_whitespace().map(String::from).collect(),
        command => command.iter().flat_map(Command::words).collect::<Vec<_>>(),
    };
    // A program without a slash is looked for on the PATH, and what follows a `>` is written.
    let is_input = |(index, word): &(usize, &String)| {
        index.checked_sub(1).map_or(word.contains('/'), |before| !words[before].ends_with('>'))
    };
    words
        .iter()
        .enumerate()
        .filter(is_input)
        .map(|(_, word)| word.clone())
        .filter(|word| !job.files.contains_key(word))
        .collect()
}

async fn follow_job(client: &Client, job: &JobView, as_json: bool) -> anyhow::Result<ExitCode> {
    let (id, mut signals) = (job.job_id, StopSignals::listen()?);
    eprintln!("Job {id}");
    let following = async {
        transfer::print_log(client, id, LogsQuery { follow: true, ..Default::default() }, as_json).await?;
        show::outcome(&client.wait_for_job(id, Duration::MAX).await?, as_json)
    };
    let interrupted = async {
        if tokio::time::timeout(QUIET_WAIT, signals.next()).await.is_err() {
            let waiting =
                client.job(id).await.ok().filter(|job| job.status == TaskStatus::Queued).and_then(|job| job.reason);
            waiting.inspect(|reason| eprintln!("It is queued: {}.", output::plain(reason)));
            signals.next().await;
        }
    };
    tokio::select! {
        outcome = following => outcome,
        () = interrupted => {
            eprintln!("\nThe job goes on. `reach job logs -f {id}` follows it, and `reach job cancel {id}` stops it.");
            Ok(ExitCode::from(130))
        }
    }
}
