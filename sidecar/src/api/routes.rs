//! Which handler answers which request.

use std::sync::Arc;

use http::Method;
use percent_encoding::percent_decode_str;
use reach_schemas::{AgentId, EntryKind, ErrorCode, ErrorType, Result, TaskId, TraceId, strict::quoted};

use super::{
    Api, dashboard,
    jobs::JobResource,
    request::Request,
    response::{self, Response},
};
use crate::access::Principal;

/// What a listener offers.
#[derive(Clone, Copy, PartialEq)]
pub enum Surface {
    Everything,
    /// Probes and metrics only, for any `Host`.
    Monitoring,
}

enum Resource {
    Route,
    Call,
    Register,
    Agents,
    Agent(AgentId),
    Heartbeat(AgentId),
    Discover,
    Tasks,
    Task(TaskId),
    CancelTask(TaskId),
    RetryTask(TaskId),
    TaskEvents(TaskId),
    OfJobs(JobResource),
    Calls,
    Trace(TraceId),
    CancelTrace(TraceId),
    Ratings,
    Mcp,
    A2a(AgentId),
    A2aCard(AgentId),
    Dashboard(String),
    Links,
    Sessions,
    Status,
    Health,
    Ready,
    Metrics,
    OpenApi,
}

impl Resource {
    fn at(path: &str, surface: Surface) -> Result<Self> {
        let mut segments = [""; 5];
        let count = path.split('/').skip(1).zip(&mut segments).map(|(segment, slot)| *slot = segment).count();
        Ok(match segments[..count] {
            ["healthz"] => Self::Health,
            ["readyz"] => Self::Ready,
            ["metrics"] => Self::Metrics,
            _ if surface == Surface::Monitoring => {
                return Err(ErrorCode::NotFound.because("This port serves only /metrics, /healthz and /readyz."));
            }
            ["v1", "route"] => Self::Route,
            ["v1", "call"] => Self::Call,
            ["v1", "register"] => Self::Register,
            ["v1", "agents"] => Self::Agents,
            ["v1", "agents", id] => Self::Agent(in_path(id)?),
            ["v1", "agents", id, "heartbeat"] => Self::Heartbeat(in_path(id)?),
            ["v1", "discover"] => Self::Discover,
            ["v1", "tasks"] => Self::Tasks,
            ["v1", "tasks", id] => Self::Task(task_id(id)?),
            ["v1", "tasks", id, "cancel"] => Self::CancelTask(task_id(id)?),
            ["v1", "tasks", id, "retry"] => Self::RetryTask(task_id(id)?),
            ["v1", "tasks", id, "events"] => Self::TaskEvents(task_id(id)?),
            ["v1", "bundles"] => Self::OfJobs(JobResource::Bundles),
            ["v1", "jobs"] => Self::OfJobs(JobResource::Jobs),
            ["v1", "jobs", id] => Self::OfJobs(JobResource::Job(task_id(id)?)),
            ["v1", "jobs", id, "cancel"] => Self::OfJobs(JobResource::Cancel(task_id(id)?)),
            ["v1", "jobs", id, "logs"] => Self::OfJobs(JobResource::Logs(task_id(id)?)),
            ["v1", "jobs", id, "artifacts"] => Self::OfJobs(JobResource::Artifacts(task_id(id)?)),
            ["v1", "jobs", id, "artifacts", _] => {
                let rest = percent_decode_str(path.splitn(6, '/').last().unwrap_or_default());
                Self::OfJobs(JobResource::Artifact(task_id(id)?, rest.decode_utf8_lossy().into()))
            }
            ["v1", "workers"] => Self::OfJobs(JobResource::Workers),
            ["v1", "gpus"] => Self::OfJobs(JobResource::Gpus),
            ["v1", "gpus", "allocate"] => Self::OfJobs(JobResource::Allocate),
            ["v1", "calls"] => Self::Calls,
            ["v1", "traces", id] => Self::Trace(in_path(id)?),
            ["v1", "traces", id, "cancel"] => Self::CancelTrace(in_path(id)?),
            ["v1", "ratings"] => Self::Ratings,
            ["mcp"] | ["mcp", ""] => Self::Mcp,
            ["a2a", id] | ["a2a", id, ""] => Self::A2a(in_path(id)?),
            ["a2a", id, ".well-known", "agent-card.json"] => Self::A2aCard(in_path(id)?),
            ["ui", ..] => Self::Dashboard(path["/ui".len()..].trim_start_matches('/').into()),
            ["v1", "links"] => Self::Links,
            ["v1", "sessions"] => Self::Sessions,
            ["v1", "status"] => Self::Status,
            ["openapi.json"] => Self::OpenApi,
            _ => {
                let message = format!("There is nothing at {}. GET /openapi.json lists the routes.", quoted(path));
                return Err(ErrorCode::NotFound.because(message));
            }
        })
    }

    fn methods(&self) -> &'static str {
        match self {
            Self::Route
            | Self::Call
            | Self::Register
            | Self::Heartbeat(_)
            | Self::CancelTask(_)
            | Self::RetryTask(_) => "POST",
            Self::CancelTrace(_) | Self::Ratings | Self::Links | Self::Mcp | Self::A2a(_) => "POST",
            Self::OfJobs(JobResource::Bundles | JobResource::Cancel(_) | JobResource::Allocate) => "POST",
            Self::OfJobs(JobResource::Jobs) => "GET, HEAD, POST",
            Self::Sessions => "POST, DELETE",
            Self::Agent(_) => "GET, HEAD, DELETE",
            _ => "GET, HEAD",
        }
    }
}

fn task_id(segment: &str) -> Result<TaskId> {
    segment.parse().map_err(|cause| ErrorCode::NotFound.because(format!("{cause}.")))
}

fn in_path<T: std::str::FromStr<Err = String>>(segment: &str) -> Result<T> {
    let text = percent_decode_str(segment).decode_utf8_lossy();
    text.parse().map_err(|cause| ErrorCode::BadRequest.because(format!("{cause}.")))
}

impl Api {
    pub(super) async fn answer(self: &Arc<Self>, mut request: Request, surface: Surface) -> Response {
        let mut caller = Principal::Unverified;
        let answer = match Resource::at(request.head.uri.path(), surface) {
            Ok(resource) if !resource.methods().split(", ").any(|method| request.head.method == method) => {
                Ok(response::wrong_method(resource.methods()))
            }
            Ok(resource) => self.dispatch(resource, &mut request, surface, &mut caller).await,
            Err(error) => Err(error),
        };
        request.discard_body();
        answer.unwrap_or_else(|error| {
            // One with a trace was a call, and is in the log as that.
            if error.kind == ErrorType::Forbidden && error.facts.trace_id.is_none() {
                self.log_event(EntryKind::Refusal, &caller, None, Some(&error));
            }
            // Not the message, which can quote what the caller sent.
            let (agent, trace_id) = (error.facts.agent.as_ref(), error.facts.trace_id.as_ref());
            let (agent, trace_id) = (agent.map(tracing::field::display), trace_id.map(tracing::field::display));
            tracing::debug!(code = error.code.as_str(), agent, trace_id, "request failed");
            response::error(&error)
        })
    }

    /// Everything but calls is boxed, to keep small the future that each request needs.
    async fn dispatch(
        self: &Arc<Self>,
        resource: Resource,
        request: &mut Request,
        surface: Surface,
        caller: &mut Principal,
    ) -> Result<Response> {
        *caller = match resource {
            // The dashboard's files are the same for everyone, and a code is its own proof.
            Resource::Health | Resource::Ready | Resource::Dashboard(_) | Resource::Sessions => Principal::Unverified,
            Resource::Metrics if surface == Surface::Monitoring => Principal::Unverified,
            Resource::Metrics | Resource::OpenApi => self.identify(request).await?,
            _ => self.authenticate(request).await?,
        };
        let caller = match resource {
            // These tell for themselves what a viewer may do.
            Resource::Mcp | Resource::A2a(_) | Resource::Links | Resource::Status => &*caller,
            _ => caller.in_request(request.head.method.is_safe())?,
        };
        match resource {
            Resource::Route => self.route(request, caller).await,
            Resource::Call => self.call(request, caller).await,
            Resource::Register => Box::pin(self.register(request, caller)).await,
            Resource::Agents => self.list_agents(request, caller),
            Resource::Agent(id) if request.head.method == Method::DELETE => {
                Box::pin(self.leave(&id, request, caller)).await
            }
            Resource::Agent(id) => Box::pin(self.show_agent(&id, caller)).await,
            Resource::Heartbeat(id) => Box::pin(self.heartbeat(&id, request, caller)).await,
            Resource::Discover => Box::pin(self.discover(request, caller)).await,
            Resource::Tasks => Box::pin(self.list_tasks(request, caller)).await,
            Resource::Task(id) => Box::pin(self.show_task(id, request, caller)).await,
            Resource::CancelTask(id) => Box::pin(self.cancel_task(id, caller)).await,
            Resource::RetryTask(id) => Box::pin(self.retry_task(id, caller)).await,
            Resource::TaskEvents(id) => Box::pin(self.task_events(id, request, caller)).await,
            Resource::OfJobs(resource) => Box::pin(self.serve_jobs(resource, request, caller)).await,
            Resource::Calls => Box::pin(self.search_calls(request, caller)).await,
            Resource::Trace(id) => Box::pin(self.show_trace(id, request, caller)).await,
            Resource::CancelTrace(id) => Box::pin(self.cancel_trace(id, request, caller)).await,
            Resource::Ratings => Box::pin(self.rate(request, caller)).await,
            Resource::Dashboard(name) => dashboard::file(&name),
            Resource::Mcp => Box::pin(self.serve_mcp(request, caller)).await,
            Resource::A2a(id) => Box::pin(self.serve_a2a(id, request, caller)).await,
            Resource::A2aCard(id) => Box::pin(self.a2a_card(&id, request, caller)).await,
            Resource::Links => self.issue_link(request),
            Resource::Sessions if request.head.method == Method::DELETE => self.sign_out(request),
            Resource::Sessions => Box::pin(self.sign_in(request)).await,
            Resource::Status => Ok(self.status(caller)),
            Resource::Health => Ok(Self::health()),
            Resource::Ready => self.readiness(request.query()?),
            Resource::Metrics => Ok(Box::pin(self.metrics()).await),
            Resource::OpenApi => Ok(response::bytes(response::JSON, reach_schemas::OPENAPI)),
        }
    }
}
