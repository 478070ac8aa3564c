//! `/mcp`: a few fixed tools. Each is a request to this same API, made as the caller.

mod tools;

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::{HeaderMap, header, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper::body::Body as _;
use reach_schemas::{ErrorCode, RequestId, Result};
use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
        PaginatedRequestParams, ServerCapabilities, ServerConfig,
    },
    service::RequestContext,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    Api, Surface,
    calls::ENVELOPE_SIZE,
    request::{Peer, Request, too_large},
    response::{self, Response},
};
use crate::{
    access::Principal,
    call::{ANSWERS, Body},
    work::sized_work,
};

const INSTRUCTIONS: &str = "Agent-Reach is a mesh of agents and of workers that run jobs. Find what can be done with `discover`, \
    then `call` it. A result that is an error says what went wrong and what to do next.";

/// It keeps no sessions, so any sidecar can answer and a restart breaks nothing.
static SERVICE: LazyLock<StreamableHttpService<Tools, NeverSessionManager>> = LazyLock::new(|| {
    // The API's own guard has checked the Host, unless there is a token. No web page may come here at all.
    let config = StreamableHttpServerConfig::default().disable_allowed_hosts().enforce_origin_validation();
    let config =
        config.with_legacy_session_mode(false).with_json_response(true).with_max_request_body_bytes(ENVELOPE_SIZE);
    StreamableHttpService::new(|| Ok(Tools), Default::default(), config)
});

struct Tools;

/// What a tool needs beyond what `rmcp` parses.
#[derive(Clone)]
struct Extras {
    api: Arc<Api>,
    peer: Peer,
    /// As they were written: parsing would round large numbers, and copy a large payload several times.
    arguments: Bytes,
    spare_key: RequestId,
}

/// Cancels the call with the spare key if the client gives up first. Nobody could ever ask for its result.
struct Unanswered(Option<(Arc<Api>, Principal, RequestId)>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        let Some((api, caller, key)) = self.0.take() else { return };
        tokio::spawn(
            async move { api.cancel_task(api.tasks.id_for(&caller.sender(None), &key).await?, &caller).await },
        );
    }
}

/// The message with its arguments taken out, and those.
fn lift_arguments(body: Bytes) -> Result<(Bytes, Bytes), serde_json::Error> {
    #[derive(Deserialize)]
    struct Message<'a> {
        #[serde(borrow)]
        params: Params<'a>,
    }

    #[derive(Deserialize)]
    struct Params<'a> {
        #[serde(borrow)]
        arguments: &'a RawValue,
    }

    let none = Bytes::from_static(b"{}");
    match serde_json::from_slice::<Message<'_>>(&body) {
        Ok(Message { params: Params { arguments } }) if arguments.get().starts_with('{') => {
            let start = arguments.get().as_ptr().addr() - body.as_ptr().addr();
            let end = start + arguments.get().len();
            Ok(([&body[..start], &none, &body[end..]].concat().into(), body.slice(start..end)))
        }
        Err(error) if !error.is_data() => Err(error),
        _ => Ok((body, none)),
    }
}

impl Api {
    pub(super) async fn serve_mcp(self: &Arc<Self>, request: &mut Request, caller: &Principal) -> Result<Response> {
        let body = request.body(self.max_body + ENVELOPE_SIZE, || too_large("The message", self.max_body)).await?;
        let rpc_error = |code: i32, message: String| {
            Ok(response::with_status(
                400,
                response::json(&json!({"jsonrpc": "2.0", "id": null, "error": {"code": code, "message": message}})),
            ))
        };
        let (message, arguments) = match sized_work(body.len(), move || lift_arguments(body)).await {
            Ok(parts) => parts,
            Err(error) => return rpc_error(-32700, format!("Parse error: {error}")),
        };
        let (mut head, spare_key) = (request.head.clone(), RequestId::from(rand::random::<u128>()));
        let mut unanswered = Unanswered(Some((self.clone(), caller.clone(), spare_key.clone())));
        head.extensions.insert(Extras { api: self.clone(), peer: request.peer, arguments, spare_key });
        let (head, body) = SERVICE.handle(http::Request::from_parts(head, Full::new(message))).await.into_parts();
        unanswered.0 = None;
        let body = match body.size_hint().exact() {
            Some(_) => {
                Body::Whole(body.collect().await.map(|all| all.to_bytes()).unwrap_or_else(|never| match never {}))
            }
            None => Body::streamed(None, body.into_data_stream().map_err(|never| match never {})),
        };
        match body {
            // `rmcp` says this in plain text.
            Body::Whole(said) if said.starts_with(b"fail to deserialize") => {
                rpc_error(-32600, "Invalid request: it is no JSON-RPC message".into())
            }
            body => Ok(Response::from_parts(head, body)),
        }
    }
}

/// Those that say who the caller is, and where in a call tree.
fn callers_headers(all: &HeaderMap) -> HeaderMap {
    let names = [header::AUTHORIZATION.as_str(), "reach-context", "traceparent"];
    all.iter()
        .filter(|(name, _)| names.contains(&name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        let config = ServerConfig::new(ServerCapabilities::builder().enable_tools().build());
        config
            .with_server_info(Implementation::new("agent-reach", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let head = context.extensions.get::<Parts>().and_then(|head| Some((head, head.extensions.get::<Extras>()?)));
        let (head, Extras { api, peer, arguments, spare_key }) =
            head.ok_or_else(|| ErrorData::internal_error("the request is gone", None))?;
        let (name, arguments, key) = (call.name.clone(), arguments.clone(), spare_key.clone());
        let unknown = || {
            ErrorData::invalid_params(
                format!("There is no tool {}.", reach_schemas::strict::quoted(&call.name)),
                None::<Value>,
            )
        };
        let response = match sized_work(arguments.len(), move || tools::request_for(&name, &arguments, key))
            .await
            .ok_or_else(unknown)?
        {
            Ok(mut inner) => {
                *inner.headers_mut() = callers_headers(&head.headers);
                let answering = Box::pin(api.answer(Request::made_here(inner, *peer), Surface::Everything));
                context
                    .ct
                    .run_until_cancelled(answering)
                    .await
                    .ok_or_else(|| ErrorData::internal_error("cancelled", None))?
            }
            Err(cause) => {
                response::error(&ErrorCode::BadRequest.because(format!("The arguments are not valid: {cause}")))
            }
        };
        let is_success = response.status().is_success();
        let (is_success, text) = match response.into_body().whole(&ANSWERS).await {
            Ok(body) => (
                is_success,
                String::from_utf8(body.into())
                    .unwrap_or_else(|binary| String::from_utf8_lossy(binary.as_bytes()).into()),
            ),
            Err(broken) => (false, broken.to_string()),
        };
        let content = vec![ContentBlock::text(text)];
        Ok(if is_success { CallToolResult::success(content) } else { CallToolResult::error(content) }.into())
    }
}
