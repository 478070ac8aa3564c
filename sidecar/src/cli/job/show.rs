//! Jobs for people to read.

use std::process::ExitCode;

use reach_schemas::{AttemptView, Command, DeviceId, JobPage, JobView, TaskStatus};

use crate::cli::output;

fn command(job: &JobView) -> String {
    match &job.command {
        Some(Command::Shell(script)) => script.clone(),
        Some(command) => command.words().join(" "),
        None => "(allocation)".into(),
    }
}

fn table(jobs: &[JobView]) -> anyhow::Result<()> {
    let row = |job: &JobView| {
        let variables = job.variables.iter().map(|(name, value)| format!("{name}={} ", value.0));
        let what: String = variables.chain([job.name.clone().unwrap_or_else(|| command(job))]).collect();
        let cards = Some(DeviceId::list(&job.gpus)).filter(|cards| !cards.is_empty());
        let (worker, age) = (output::or_dash(job.worker.as_ref()), output::age(job.created_at));
        let reason = job.reason.clone().unwrap_or_default();
        [job.job_id.to_string(), job.status.as_str().into(), worker, output::or_dash(cards), age, what, reason]
    };
    output::table(["JOB", "STATUS", "WORKER", "GPUS", "AGE", "WHAT", "REASON"], jobs.iter().map(row), "No jobs.")
}

pub fn page(page: &JobPage, as_json: bool) -> anyhow::Result<()> {
    if as_json {
        return output::json(page);
    }
    table(&page.jobs)?;
    output::hint_at_more(page.next_cursor.as_deref());
    Ok(())
}

fn attempt(attempt: &AttemptView) -> String {
    let AttemptView { attempt: number, worker, sandbox, host, outcome, exit_code, started_at, diff, .. } = attempt;
    let host = host.as_ref().map(|host| format!(" {host}")).unwrap_or_default();
    let code = exit_code.filter(|code| *code != 0).map(|code| format!(" with code {code}")).unwrap_or_default();
    let diff = diff.as_ref().map(|diff| format!(", then fixed:\n{}", diff.trim_end())).unwrap_or_default();
    format!(
        "{number}: {started_at} on {worker} ({sandbox}{host}), {}{code}{diff}",
        outcome.map_or("running", Into::into)
    )
}

pub fn job(job: &JobView, as_json: bool) -> anyhow::Result<()> {
    if as_json {
        return output::json(job);
    }
    let fields = [
        ("job", Some(job.job_id.to_string())),
        ("name", job.name.clone()),
        ("status", Some(job.status.as_str().into())),
        ("reason", job.reason.clone()),
        ("exit code", job.exit_code.map(|code| code.to_string())),
        ("command", Some(command(job))),
        ("queue", Some(format!("{}, priority {}", job.queue, job.priority))),
        ("gpus", Some(DeviceId::list(&job.gpus)).filter(|cards| !cards.is_empty())),
        ("sweep", job.parent_id.map(|id| id.to_string())),
        ("sender", Some(job.sender.clone())),
        ("trace", Some(job.trace_id.to_string())),
        ("created", Some(job.created_at.to_string())),
        ("settled", job.settled_at.map(|time| time.to_string())),
    ];
    output::fields(fields.into_iter().chain(job.attempts.iter().map(|each| ("attempt", Some(attempt(each))))))?;
    if job.jobs.is_empty() { Ok(()) } else { output::line("").and_then(|()| table(&job.jobs)) }
}

/// The job's own exit code, or 1 if it did not succeed and has none.
pub fn outcome(job: &JobView, as_json: bool) -> anyhow::Result<ExitCode> {
    if as_json {
        output::json(job)?;
    } else if job.status != TaskStatus::Succeeded {
        let still = if job.status.is_settled() { String::new() } else { format!("is still {}; ", job.status.as_str()) };
        eprintln!(
            "Job {} {}",
            job.job_id,
            output::plain(format!("{still}{}", job.reason.as_deref().unwrap_or_default()).trim_end_matches("; "))
        );
    }
    Ok(ExitCode::from(job.exit_code.map_or(1, |code| code as u8)))
}
