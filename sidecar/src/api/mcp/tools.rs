//! The tools, and the request that each stands for.

use bytes::Bytes;
use http::{Method, Request};
use reach_schemas::{
    AgentId, AgentList, CallRequest, CallerPattern, CapabilityName, DiscoverQuery, JobId, JobRequest, LogsQuery, Mode,
    RequestId, Seconds, TaskId, TaskQuery, strict,
};
use rmcp::model::{Tool, ToolAnnotations};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::stored::to_json;

/// Most clients give up on a tool after a minute, and would never learn the id of the task that goes on.
const DEFAULT_TIMEOUT: Seconds = Seconds::new(50);
const DEFAULT_TAIL: u64 = 16 << 10;
const LONGEST_TAIL: u64 = 1 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Call<'a> {
    /// What to ask for. Without `target`, the best provider gets the call.
    capability: Option<CapabilityName>,
    /// The id of the agent to call.
    target: Option<AgentId>,
    /// Only these agents may get the call: ids, or prefixes such as `team-*`.
    providers: Option<Vec<CallerPattern>>,
    /// What the agent gets: any JSON, as the capability's input_schema describes it.
    #[serde(borrow)]
    #[schemars(with = "Option<serde_json::Value>", extend("type" = ["object", "string", "array", "number", "boolean", "null"]))]
    payload: Option<&'a RawValue>,
    /// `async` returns a task at once.
    mode: Option<Mode>,
    /// How long to wait: 50 seconds unless set. The call goes on after that, as a task.
    timeout: Option<Seconds>,
    /// A repeat with the same key gets the same result, and no second run.
    request_id: Option<RequestId>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Status {
    #[serde(alias = "task_id", alias = "job_id")]
    id: TaskId,
    /// Wait up to this long for it to end.
    wait: Option<Seconds>,
    /// Stop it.
    #[serde(default)]
    cancel: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Logs {
    #[serde(alias = "job_id")]
    id: JobId,
    /// How many bytes of the end: 16,384 unless set, 1,048,576 at most.
    tail: Option<u64>,
}

fn tool<Arguments: JsonSchema>(name: &'static str, description: &'static str, only_reads: bool) -> Tool {
    // Some clients cannot follow a `$ref`.
    let generator = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true).into_generator();
    let mut schema = generator.into_root_schema_for::<Arguments>().as_object().cloned().unwrap_or_default();
    schema.retain(|key, _| !["$schema", "title", "description"].contains(&key.as_str()));
    Tool::new(name, description, schema).annotate(ToolAnnotations::new().read_only(only_reads))
}

pub fn all() -> Vec<Tool> {
    vec![
        tool::<DiscoverQuery>(
            "discover",
            "Find agents by capability or by words, best first, with the input that each takes. Without arguments, list all.",
            true,
        ),
        tool::<Call<'_>>("call", "Call an agent, by capability or id, and return its reply.", false),
        tool::<Status>(
            "task",
            "Get the state and result of a call by its task_id. It can wait for the end, or cancel the call.",
            false,
        ),
        tool::<JobRequest>(
            "submit_job",
            "Run a command on a worker, with GPUs if asked for. Give its code in `files`. Returns a job_id at once.",
            false,
        ),
        tool::<Status>(
            "job_status",
            "Get the state and exit code of a job, or why it waits. It can wait for the end, or cancel the job.",
            false,
        ),
        tool::<Logs>("job_logs", "Read the end of a job's output.", true),
    ]
}

fn request(method: Method, path: String, body: impl Into<Bytes>) -> Result<Request<Bytes>, String> {
    Request::builder().method(method).uri(path).body(body.into()).map_err(|error| error.to_string())
}

fn get(path: String, query: impl Serialize) -> Result<Request<Bytes>, String> {
    request(
        Method::GET,
        format!("{path}?{}", serde_urlencoded::to_string(query).map_err(|error| error.to_string())?),
        "",
    )
}

/// `None` if there is no such tool. A call without a key of its own gets `spare_key`.
pub fn request_for(tool: &str, arguments: &Bytes, spare_key: RequestId) -> Option<Result<Request<Bytes>, String>> {
    let status = |kind| match strict::from_json(arguments)? {
        Status { id, cancel: true, .. } => request(Method::POST, format!("/v1/{kind}/{id}/cancel"), ""),
        Status { id, wait, .. } => get(format!("/v1/{kind}/{id}"), TaskQuery { wait }),
    };
    Some(match tool {
        "discover" => strict::from_json(arguments).and_then(|query: DiscoverQuery| get("/v1/discover".into(), query)),
        "call" => strict::from_json(arguments).and_then(
            |Call { capability, target, providers, payload, mode, timeout, request_id }| {
                let (timeout, request_id) = (timeout.or(Some(DEFAULT_TIMEOUT)), request_id.or(Some(spare_key)));
                let payload = payload.map(ToOwned::to_owned);
                let providers = providers.map(AgentList);
                let call: CallRequest = CallRequest {
                    capability,
                    target,
                    providers,
                    payload,
                    mode,
                    timeout,
                    request_id,
                    ..Default::default()
                };
                request(Method::POST, "/v1/route".into(), to_json(&call))
            },
        ),
        "task" => status("tasks"),
        "submit_job" => request(Method::POST, "/v1/jobs".into(), arguments.clone()),
        "job_status" => status("jobs"),
        "job_logs" => strict::from_json(arguments).and_then(|Logs { id, tail }| {
            get(
                format!("/v1/jobs/{id}/logs"),
                LogsQuery { tail: Some(tail.unwrap_or(DEFAULT_TAIL).min(LONGEST_TAIL)), ..Default::default() },
            )
        }),
        _ => return None,
    })
}
