//! `reach task`

use std::{process::ExitCode, time::Duration};

use reach_schemas::{Rating, Seconds, TaskId, TaskPage, TaskStatus, TaskView, TasksQuery};

use super::{
    options::{ClientOptions, Place, gather_pages},
    output,
};

#[derive(clap::Args)]
pub struct Task {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List tasks: unsettled ones, then settled ones from the newest back
    List {
        /// queued, running, succeeded, failed or cancelled
        #[arg(long, env = "REACH_STATUS")]
        status: Option<TaskStatus>,
        /// The most tasks to list
        #[arg(long, env = "REACH_LIMIT", value_name = "N", default_value_t = 50)]
        limit: usize,
        /// Go on from an earlier list
        #[arg(long, env = "REACH_CURSOR")]
        cursor: Option<String>,
    },
    /// Show a task, with its reply or error
    Show { id: TaskId },
    /// Wait until a task settles and print its reply. Exits with 1 unless it succeeded
    Wait {
        id: TaskId,
        /// Give up after this long
        #[arg(long, env = "REACH_TIMEOUT", value_name = "DURATION")]
        timeout: Option<Seconds>,
    },
    /// Stop a task that has not settled
    Cancel { id: TaskId },
    /// Run a failed or cancelled task again
    Retry { id: TaskId },
    /// Rate a finished call from 1 to 5, for the ranking
    Rate { id: TaskId, rating: u8 },
}

impl Task {
    pub async fn run(self, place: &Place) -> anyhow::Result<ExitCode> {
        let (client, as_json) = (self.client.client(place)?, self.client.json);
        let shown = match self.action {
            Action::List { status, limit, cursor } => {
                let fetch = async |limit, cursor| {
                    let page =
                        client.tasks(&TasksQuery { status, cursor, limit: Some(limit), ..Default::default() }).await?;
                    Ok((page.tasks, page.next_cursor))
                };
                let (tasks, next_cursor) = output::or_json_error(gather_pages(limit, cursor, fetch).await, as_json)?;
                let page = TaskPage { tasks, next_cursor };
                return print_page(&page, as_json).map(|()| ExitCode::SUCCESS);
            }
            Action::Wait { id, timeout } => {
                let patience = timeout.map_or(Duration::MAX, |timeout| timeout.0);
                return print_outcome(
                    &output::or_json_error(client.wait_for_task(id, patience).await, as_json)?,
                    as_json,
                );
            }
            Action::Rate { id, rating } => {
                let given = output::or_json_error(client.rate(&Rating { task_id: id, rating }).await, as_json)?;
                return if as_json { output::json(&given) } else { Ok(()) }.map(|()| ExitCode::SUCCESS);
            }
            Action::Show { id } => client.task(id).await,
            Action::Cancel { id } => client.cancel_task(id).await,
            Action::Retry { id } => client.retry_task(id).await,
        };
        let task = output::or_json_error(shown, as_json)?;
        if as_json { output::json(&task) } else { print_task(&task) }.map(|()| ExitCode::SUCCESS)
    }
}

fn print_page(page: &TaskPage, as_json: bool) -> anyhow::Result<()> {
    if as_json {
        return output::json(page);
    }
    let rows = page.tasks.iter().map(|task| {
        let capability = task.capability.as_ref().map(ToString::to_string).unwrap_or_default();
        let error = task.error.as_ref().map_or("", |error| error.code.as_str());
        let (status, age) = (task.status.as_str().into(), output::age(task.created_at));
        [
            task.task_id.to_string(),
            status,
            task.sender.clone(),
            task.agent.to_string(),
            capability,
            task.attempts.to_string(),
            age,
            error.into(),
        ]
    });
    output::table(["TASK", "STATUS", "SENDER", "AGENT", "CAPABILITY", "ATTEMPTS", "AGE", "ERROR"], rows, "No tasks.")?;
    output::hint_at_more(page.next_cursor.as_deref());
    Ok(())
}

fn print_task(task: &TaskView) -> anyhow::Result<()> {
    let setbacks = task
        .setbacks
        .iter()
        .map(|each| ("setback", Some(format!("attempt {} at {}: {}", each.attempt, each.agent, each.code.as_str()))));
    let fields = [
        ("task", Some(task.task_id.to_string())),
        ("status", Some(task.status.as_str().into())),
        ("sender", Some(task.sender.clone())),
        ("agent", Some(task.agent.to_string())),
        ("capability", task.capability.as_ref().map(ToString::to_string)),
        ("request id", Some(task.request_id.to_string())),
        ("trace", Some(task.trace_id.to_string())),
        ("created", Some(task.created_at.to_string())),
        ("settled", task.settled_at.map(|time| time.to_string())),
        ("attempts", Some(task.attempts.to_string())),
    ];
    let outcome = [
        ("reply", task.reply.as_ref().map(ToString::to_string)),
        ("error", task.error.clone().map(|error| reach_client::Error::Refused(error).to_string())),
    ];
    output::fields(fields.into_iter().chain(setbacks).chain(outcome))
}

fn print_outcome(task: &TaskView, as_json: bool) -> anyhow::Result<ExitCode> {
    match (&task.reply, &task.error) {
        _ if as_json => output::json(task)?,
        (Some(reply), _) => output::reply(reply, task.reply_encoding)?,
        (None, Some(error)) => return Err(reach_client::Error::Refused(error.clone()).into()),
        (None, None) => anyhow::bail!("the task is still {}", task.status.as_str()),
    }
    Ok(if task.status == TaskStatus::Succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
