//! Every mesh agent as an A2A 1.0 agent: a card, and a JSON-RPC endpoint whose tasks are ours.

mod card;
mod message;
mod stream;
mod task;

use std::sync::Arc;

use a2a::{
    A2AError, CancelTaskRequest, GetTaskRequest, ListTasksRequest, SubscribeToTaskRequest, TaskState, error_code,
    methods,
};
use bytes::Bytes;
use http::HeaderName;
use reach_schemas::{AgentId, Error, ErrorCode, ErrorType, Result, TaskStatus, strict};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use task::Shown;

use super::{
    Api,
    calls::ENVELOPE_SIZE,
    request::{Request, too_large},
    response::{self, Response},
    tasks::{Intent, page_size},
};
use crate::{
    access::Principal,
    tasks::{Outcome, Selection, Task},
    work::{detached, sized_work},
};

/// After this many a short page goes out, with its token.
const MOST_READS_FOR_A_PAGE: usize = 100;

/// One request to one agent's endpoint.
#[derive(Clone)]
struct Rpc {
    api: Arc<Api>,
    agent: AgentId,
    caller: Principal,
    id: Value,
}

/// A JSON-RPC error, with the HTTP status that it goes out with.
struct Refusal(u16, a2a::JsonRpcError);

impl From<A2AError> for Refusal {
    fn from(error: A2AError) -> Self {
        Self(200, error.into())
    }
}

impl From<Error> for Refusal {
    /// Clients look at the HTTP status to know when to sign in or to slow down.
    fn from(error: Error) -> Self {
        let (status, code) = match (error.kind, error.code) {
            (_, ErrorCode::NotFound) => (200, error_code::TASK_NOT_FOUND),
            (ErrorType::Forbidden | ErrorType::Busy, _) | (_, ErrorCode::TooLarge) => {
                (error.status(), error_code::INVALID_REQUEST)
            }
            (ErrorType::Invalid, _) | (_, ErrorCode::NoProvider | ErrorCode::AgentNotFound) => {
                (200, error_code::INVALID_PARAMS)
            }
            _ => (200, error_code::INTERNAL_ERROR),
        };
        Self(status, A2AError::new(code, error.to_string()).into())
    }
}

impl From<crate::bus::BusError> for Refusal {
    fn from(error: crate::bus::BusError) -> Self {
        Error::from(error).into()
    }
}

#[derive(Serialize)]
struct Answered<'a, T> {
    jsonrpc: &'static str,
    id: &'a Value,
    result: T,
}

/// The id, the method and the parameters.
fn open(body: &Bytes) -> (Value, Result<(String, Bytes), A2AError>) {
    #[derive(Deserialize)]
    struct Envelope<'a> {
        jsonrpc: Option<Value>,
        #[serde(default)]
        id: Value,
        method: Option<Value>,
        #[serde(borrow)]
        params: Option<&'a RawValue>,
    }

    match serde_json::from_slice::<Envelope<'_>>(body) {
        Ok(Envelope { jsonrpc: Some(version), id, method: Some(Value::String(method)), params })
            if body.trim_ascii_start().starts_with(b"{") && version == "2.0" && !id.is_object() && !id.is_array() =>
        {
            (
                id,
                Ok((
                    method,
                    params.map_or(Bytes::from_static(b"{}"), |params| body.slice_ref(params.get().as_bytes())),
                )),
            )
        }
        Err(error) if !error.is_data() => (Value::Null, Err(A2AError::parse_error(error.to_string()))),
        other => (
            other.map(|envelope| envelope.id).unwrap_or_default(),
            Err(A2AError::invalid_request("It is no single JSON-RPC 2.0 request.")),
        ),
    }
}

fn parameters<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, A2AError> {
    strict::from_json(json).map_err(A2AError::invalid_params)
}

impl Api {
    pub(super) async fn serve_a2a(
        self: &Arc<Self>,
        agent: AgentId,
        request: &mut Request,
        caller: &Principal,
    ) -> Result<Response> {
        // Files come as base64.
        let body =
            request.body(self.max_body / 3 * 4 + ENVELOPE_SIZE, || too_large("The message", self.max_body)).await?;
        let (id, opened) = sized_work(body.len(), move || open(&body)).await;
        let mut rpc = Rpc { api: self.clone(), agent, caller: caller.clone(), id };
        let answering = async {
            let version = request.header(const { HeaderName::from_static("a2a-version") })?;
            if let Some(other) = version.filter(|version| !version.is_empty() && version.split('.').next() != Some("1"))
            {
                return Err(A2AError::version_not_supported(other).into());
            }
            let (method, params) = opened?;
            let only_reads = [methods::GET_TASK, methods::LIST_TASKS, methods::SUBSCRIBE_TO_TASK].contains(&&*method);
            rpc.caller = caller.in_request(only_reads)?.clone();
            rpc.answer(&method, params, request).await
        };
        Ok(answering.await.unwrap_or_else(|Refusal(status, error)| {
            response::with_status(status, response::json(&json!({"jsonrpc": "2.0", "id": rpc.id, "error": error})))
        }))
    }
}

impl Rpc {
    fn answered<T: Serialize>(&self, result: T) -> Answered<'_, T> {
        Answered { jsonrpc: "2.0", id: &self.id, result }
    }

    async fn answer(&self, method: &str, params: Bytes, request: &Request) -> Result<Response, Refusal> {
        let result = |shown: Shown| response::json(&self.answered(shown));
        Ok(match method {
            methods::SEND_MESSAGE => self.send(params, request, false).await?,
            methods::SEND_STREAMING_MESSAGE => self.send(params, request, true).await?,
            methods::GET_TASK => {
                let turn = self.latest_turn(&parameters::<GetTaskRequest>(&params)?.id, Intent::Read).await?;
                result(self.show(&turn).await?)
            }
            methods::CANCEL_TASK => result(self.cancel(&parameters::<CancelTaskRequest>(&params)?.id, request).await?),
            methods::SUBSCRIBE_TO_TASK => {
                let turn = self.latest_turn(&parameters::<SubscribeToTaskRequest>(&params)?.id, Intent::Read).await?;
                if turn.record.is_settled() && self.show(&turn).await?.status.state.is_terminal() {
                    return Err(A2AError::unsupported_operation("The task has ended. GetTask has its result.").into());
                }
                self.stream(turn).await?
            }
            methods::LIST_TASKS => response::json(&self.answered(self.list(parameters(&params)?).await?)),
            methods::GET_EXTENDED_AGENT_CARD => {
                return Err(A2AError::unsupported_operation("There is no extended card.").into());
            }
            known if methods::is_valid(known) => return Err(A2AError::push_notification_not_supported().into()),
            unknown => return Err(A2AError::method_not_found(&strict::quoted(unknown)).into()),
        })
    }

    async fn cancel(&self, id: &str, request: &Request) -> Result<Shown, Refusal> {
        let mut turn = self.latest_turn(id, Intent::Change).await?;
        if let Some(theirs) = self.question_of(&turn).await? {
            self.end_question(&turn, theirs.id, request).await?;
            let shown = self.show(&self.latest_turn(id, Intent::Change).await?).await?;
            let is_cancelled = shown.status.state == TaskState::Canceled;
            return is_cancelled.then_some(shown).ok_or_else(|| A2AError::task_not_cancelable(id).into());
        }
        let (tasks, record) = (self.api.tasks.clone(), turn.record.clone());
        let update =
            detached(async move { tasks.change(record, |task, now| task.settled(Outcome::Cancelled, now)).await })
                .await?;
        turn.record = update
            .record()
            .filter(|task| task.status() == TaskStatus::Cancelled)
            .ok_or_else(|| A2AError::task_not_cancelable(id))?;
        self.show(&turn).await
    }

    async fn list(&self, wanted: ListTasksRequest) -> Result<impl Serialize, Refusal> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            tasks: Vec<Shown>,
            next_page_token: String,
            page_size: usize,
            total_size: usize,
        }

        let owner = match &self.caller {
            Principal::Unverified | Principal::Viewer => {
                return Err(ErrorCode::TokenRequired.because("Listing tasks needs a token.").into());
            }
            Principal::Agent(own) => Some(own),
            Principal::Operator => None,
        };
        let page_size = page_size(wanted.page_size.filter(|size| *size > 0).map(|size| size as usize)).min(100);
        let mut next =
            wanted.page_token.as_ref().filter(|token| !token.is_empty()).map(|token| token.parse()).transpose()?;
        let mut tasks = Vec::new();
        for _ in 0..MOST_READS_FOR_A_PAGE {
            let selection = Selection { owner, agent: Some(&self.agent), status: None, limit: page_size - tasks.len() };
            let found;
            (found, next) = self.api.tasks.list(&selection, next).await?;
            for task in found {
                tasks.extend(self.show_if_wanted(&task, &wanted).await?);
            }
            if next.is_none() || tasks.len() >= page_size {
                break;
            }
        }
        Ok(Page {
            total_size: tasks.len(),
            tasks,
            next_page_token: next.map(|cursor| cursor.to_string()).unwrap_or_default(),
            page_size,
        })
    }

    async fn show_if_wanted(&self, task: &Task, wanted: &ListTasksRequest) -> Result<Option<Shown>, Refusal> {
        let is_other_context =
            |context: &String| !context.is_empty() && context != task.envelope.context.trace_id.as_str();
        if task.result_for.is_some()
            || task::is_later_turn(task)
            || wanted.context_id.as_ref().is_some_and(is_other_context)
        {
            return Ok(None);
        }
        let mut shown = self.show(&self.latest_turn(&task.id().to_string(), Intent::Read).await?).await?;
        shown.artifacts.retain(|_| wanted.include_artifacts == Some(true));
        let is_recent = wanted.status_timestamp_after.is_none_or(|after| shown.status.timestamp >= Some(after));
        let is_in_state =
            wanted.status.as_ref().is_none_or(|state| [&TaskState::Unspecified, &shown.status.state].contains(&state));
        Ok((is_recent && is_in_state).then_some(shown))
    }
}
