//! A client for the HTTP API of an Agent-Reach sidecar. It runs on Tokio.
//!
//! ```no_run
#![doc = include_str!("../examples/add.rs")]
//! ```

mod jobs;
#[doc(hidden)]
pub mod tls;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use jobs::Log;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
pub use reach_schemas as schemas;
use reach_schemas::{
    AgentId, AgentView, Agents, AgentsQuery, CallPage, CallRequest, CallsQuery, DiscoverQuery, Discovered, ErrorCode,
    Health, Mode, Rating, Reply, Seconds, SignIn, Status, TaskId, TaskPage, TaskQuery, TaskStatus, TaskView,
    TasksQuery, Trace, TraceId, TraceQuery,
};
pub use reqwest::Body;
use reqwest::{
    Method, RequestBuilder, Response,
    header::{self, HeaderMap, HeaderValue},
    redirect::Policy,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::sleep;
use url::Url;

const DEFAULT_URL: &str = "http://127.0.0.1:9501";
const LONG_POLL: Duration = Duration::from_secs(30);
const RESTART_GRACE: Duration = Duration::from_secs(15);
const RESTART_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The sidecar answered with an error, its own or the agent's.
    #[error("{0}{own_words}", own_words = .0.facts.agent_reply.as_ref().map(|reply| format!("\n{reply}")).unwrap_or_default())]
    Refused(reach_schemas::Error),
    #[error("no sidecar answers at {0}. Start one with `reach up`, or point REACH_URL at one")]
    NoSidecar(Url),
    #[error("the connection to the sidecar failed")]
    Http(#[from] reqwest::Error),
    #[error("the answer from {0} (HTTP {1}) is not a sidecar's")]
    Unreadable(Url, u16),
    #[error("the {0} is empty, or holds characters that cannot be sent")]
    Unsendable(&'static str),
    #[error("the file in REACH_TOKEN_FILE cannot be read")]
    TokenFile(#[source] std::io::Error),
    #[error("the CA file {} cannot be used: {}", .0.display(), .1)]
    CaFile(PathBuf, String),
    #[error("no secure connection to {0}: {1}. Check the URL, and name the certificate's CA in REACH_CA_FILE")]
    Tls(Url, String),
    #[error("the agent's reply is not of the expected type")]
    UnexpectedReply(#[source] serde_json::Error),
}

impl Error {
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused(error) => Some(error.code),
            _ => None,
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

fn trace_path(id: &TraceId) -> String {
    format!("/v1/traces/{}", utf8_percent_encode(id.as_str(), NON_ALPHANUMERIC))
}

/// A token must go to the sidecar and nowhere else, so it follows neither proxies nor redirects.
fn http_client(tls: rustls::ClientConfig) -> Result<reqwest::Client> {
    Ok(reqwest::Client::builder().tls_backend_preconfigured(tls).no_proxy().redirect(Policy::none()).build()?)
}

/// A body's bytes as they arrive.
pub struct Download(Response);

impl Download {
    /// `None` at the end. A body that breaks off ends in an error.
    pub async fn next(&mut self) -> Result<Option<bytes::Bytes>> {
        Ok(self.0.chunk().await?)
    }
}

/// Cheap to clone. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    headers: HeaderMap,
}

impl Client {
    /// Without a token, the caller is unverified.
    pub fn new(url: Url, token: Option<&str>) -> Result<Self> {
        // Reading the system's certificates takes longer than a call.
        let tls = if url.scheme() == "https" { tls::trusting_the_system() } else { tls::trusting(Vec::new()) };
        Self::with_tls(url, token, tls)
    }

    /// Trusts only the certificates of a PEM file: a CA's, or the sidecar's own if that is self-signed.
    pub fn with_ca_file(url: Url, token: Option<&str>, file: &Path) -> Result<Self> {
        let tls = tls::trusting_file(file).map_err(|cause| Error::CaFile(file.into(), cause))?;
        Self::with_tls(url, token, tls)
    }

    fn with_tls(url: Url, token: Option<&str>, tls: rustls::ClientConfig) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(token) = token {
            let bearer = HeaderValue::from_str(&format!("Bearer {token}")).ok().filter(|_| !token.is_empty());
            let mut bearer = bearer.ok_or(Error::Unsendable("token"))?;
            bearer.set_sensitive(true);
            headers.insert(header::AUTHORIZATION, bearer);
        }
        Ok(Self { http: http_client(tls)?, url, headers })
    }

    /// From `REACH_URL`, `REACH_TOKEN` and `REACH_CONTEXT`, as `reach run` sets them, or `REACH_TOKEN_FILE`.
    /// `REACH_CA_FILE` is for an https URL.
    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let url =
            variable("REACH_URL").as_deref().unwrap_or(DEFAULT_URL).parse().map_err(|_| Error::Unsendable("URL"))?;
        let in_file = || variable("REACH_TOKEN_FILE").map(std::fs::read_to_string);
        let token = variable("REACH_TOKEN").map(Ok).or_else(in_file).transpose().map_err(Error::TokenFile)?;
        let token = token.as_deref().map(str::trim);
        let client = match variable("REACH_CA_FILE") {
            Some(file) => Self::with_ca_file(url, token, file.as_ref())?,
            None => Self::new(url, token)?,
        };
        client.within(variable("REACH_CONTEXT").as_deref())
    }

    /// A client whose calls are part of the call that came with this `Reach-Context`.
    pub fn within(mut self, context: Option<&str>) -> Result<Self> {
        if let Some(context) = context {
            self.headers
                .insert("reach-context", HeaderValue::from_str(context).map_err(|_| Error::Unsendable("context"))?);
        }
        Ok(self)
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Calls the best provider of a capability, with a new request id. [`Self::route`] has all the options.
    pub async fn call<T: DeserializeOwned>(&self, capability: &str, payload: &impl Serialize) -> Result<T> {
        let call = CallRequest {
            capability: Some(capability.parse().map_err(|_| Error::Unsendable("capability"))?),
            payload: Some(serde_json::value::to_raw_value(payload).map_err(|_| Error::Unsendable("payload"))?),
            request_id: Some(rand::random::<u128>().into()),
            ..Default::default()
        };
        serde_json::from_str(self.route(&call).await?.reply.get()).map_err(Error::UnexpectedReply)
    }

    /// A sync call whose answer can be read as the agent writes it.
    pub async fn stream(&self, call: &CallRequest) -> Result<Download> {
        let (fields, payload) = call.clone().split();
        let request =
            self.request(Method::POST, "/v1/call").query(&fields).header(header::CONTENT_TYPE, "application/json");
        self.send(request.body(payload.map_or("{}".into(), |json| String::from(Box::<str>::from(json)))))
            .await
            .map(Download)
    }

    /// A sync call. One with a `request_id` is sent again if the sidecar goes away under it.
    pub async fn route(&self, call: &CallRequest) -> Result<Reply> {
        self.post("/v1/route", call, call.request_id.is_some()).await
    }

    /// An async call.
    pub async fn submit(&self, call: CallRequest) -> Result<TaskView> {
        let is_keyed = call.request_id.is_some();
        self.post("/v1/route", &CallRequest { mode: Some(Mode::Async), ..call }, is_keyed).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize, may_repeat: bool) -> Result<T> {
        let body = bytes::Bytes::from(serde_json::to_vec(body).map_err(|_| Error::Unsendable("request"))?);
        let request = || self.request(Method::POST, path).body(body.clone());
        if may_repeat { self.fetch_across_restarts(request).await } else { self.fetch(request()).await }
    }

    pub async fn task(&self, id: TaskId) -> Result<TaskView> {
        self.fetch(self.request(Method::GET, &format!("/v1/tasks/{id}"))).await
    }

    /// The task once it has settled, or as it stands after `patience`.
    pub async fn wait_for_task(&self, id: TaskId, patience: Duration) -> Result<TaskView> {
        self.wait_for(&format!("/v1/tasks/{id}"), patience, |task: &TaskView| task.status).await
    }

    async fn wait_for<T: DeserializeOwned>(
        &self,
        path: &str,
        patience: Duration,
        status: fn(&T) -> TaskStatus,
    ) -> Result<T> {
        let (started, mut found) = (Instant::now(), self.fetch(self.request(Method::GET, path)).await?);
        while !status(&found).is_settled() && started.elapsed() < patience {
            let query = TaskQuery { wait: Some(Seconds(LONG_POLL.min(patience.saturating_sub(started.elapsed())))) };
            match self.fetch(self.request(Method::GET, path).query(&query)).await {
                // The work outlives the sidecar and the broker, so the wait does too.
                Err(error) if error.code().is_none_or(|code| code == ErrorCode::BrokerUnavailable) => {
                    sleep(RESTART_PAUSE).await
                }
                answered => found = answered?,
            }
        }
        Ok(found)
    }

    pub async fn tasks(&self, query: &TasksQuery) -> Result<TaskPage> {
        self.fetch(self.request(Method::GET, "/v1/tasks").query(query)).await
    }

    pub async fn cancel_task(&self, id: TaskId) -> Result<TaskView> {
        self.fetch(self.request(Method::POST, &format!("/v1/tasks/{id}/cancel"))).await
    }

    pub async fn retry_task(&self, id: TaskId) -> Result<TaskView> {
        self.fetch(self.request(Method::POST, &format!("/v1/tasks/{id}/retry"))).await
    }

    pub async fn rate(&self, rating: &Rating) -> Result<Rating> {
        self.post("/v1/ratings", rating, false).await
    }

    pub async fn calls(&self, query: &CallsQuery) -> Result<CallPage> {
        self.fetch(self.request(Method::GET, "/v1/calls").query(query)).await
    }

    pub async fn trace(&self, id: &TraceId) -> Result<Trace> {
        self.trace_of(id, &TraceQuery::default()).await
    }

    pub async fn cancel_trace(&self, id: &TraceId) -> Result<Trace> {
        self.cancel_trace_of(id, &TraceQuery::default()).await
    }

    /// For operators, when several callers chose the id.
    pub async fn trace_of(&self, id: &TraceId, query: &TraceQuery) -> Result<Trace> {
        self.fetch(self.request(Method::GET, &trace_path(id)).query(query)).await
    }

    pub async fn cancel_trace_of(&self, id: &TraceId, query: &TraceQuery) -> Result<Trace> {
        self.fetch(self.request(Method::POST, &format!("{}/cancel", trace_path(id))).query(query)).await
    }

    pub async fn discover(&self, query: &DiscoverQuery) -> Result<Discovered> {
        self.fetch(self.request(Method::GET, "/v1/discover").query(query)).await
    }

    pub async fn agents(&self, query: &AgentsQuery) -> Result<Agents> {
        self.fetch(self.request(Method::GET, "/v1/agents").query(query)).await
    }

    pub async fn agent(&self, id: &AgentId) -> Result<AgentView> {
        self.fetch(self.request(Method::GET, &format!("/v1/agents/{id}"))).await
    }

    /// Sends one JSON-RPC request to the sidecar's MCP server, and returns its JSON-RPC answer.
    pub async fn mcp(
        &self,
        message: bytes::Bytes,
        headers: impl Iterator<Item = (&str, &str)>,
    ) -> Result<bytes::Bytes> {
        let accepted = [("content-type", "application/json"), ("accept", "application/json, text/event-stream")];
        let request = self.request(Method::POST, "/mcp").body(message);
        let response = self
            .deliver(headers.chain(accepted).fold(request, |request, (name, value)| request.header(name, value)))
            .await?;
        let is_json = response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_some_and(|label| label.as_bytes().starts_with(b"application/json"));
        if is_json && !response.headers().contains_key("reach-error") {
            Ok(response.bytes().await?)
        } else {
            Err(Error::Refused(self.read(response).await?))
        }
    }

    /// A link that signs this client's caller in to the dashboard, once.
    pub async fn dashboard_link(&self) -> Result<Url> {
        let SignIn { code } = self.fetch(self.request(Method::POST, "/v1/links")).await?;
        self.url.join(&format!("ui#code={code}")).map_err(|_| Error::Unsendable("URL"))
    }

    pub async fn status(&self) -> Result<Status> {
        self.fetch(self.request(Method::GET, "/v1/status")).await
    }

    pub async fn ready(&self) -> Result<Health> {
        self.fetch(self.request(Method::GET, "/readyz")).await
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}{path}", self.url.as_str().trim_end_matches('/'));
        self.http.request(method, url).headers(self.headers.clone())
    }

    /// A sidecar that was never there is reported at once; one that was is waited for.
    async fn fetch_across_restarts<T: DeserializeOwned>(&self, request: impl Fn() -> RequestBuilder) -> Result<T> {
        let mut lost_at = None;
        loop {
            match self.fetch(request()).await {
                Err(Error::Http(_)) if lost_at.get_or_insert_with(Instant::now).elapsed() < RESTART_GRACE => {}
                Err(Error::NoSidecar(_)) if lost_at.is_some_and(|lost_at| lost_at.elapsed() < RESTART_GRACE) => {}
                outcome => return outcome,
            }
            sleep(RESTART_PAUSE).await;
        }
    }

    async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.read(self.send(request).await?).await
    }

    async fn deliver(&self, request: RequestBuilder) -> Result<Response> {
        request.send().await.map_err(|error| match tls::cause_of(&error) {
            Some(cause) if error.is_connect() => Error::Tls(self.url.clone(), cause.to_string()),
            _ if error.is_connect() => Error::NoSidecar(self.url.clone()),
            _ => error.into(),
        })
    }

    /// Any answer but a success is an error.
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = self.deliver(request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        // On /v1/call, an agent's own error comes as it is.
        if response.url().path().ends_with("/v1/call") && response.headers().contains_key("reach-agent") {
            let (status, words) =
                (response.status().as_u16(), serde_json::value::to_raw_value(&response.text().await?).ok());
            let error = ErrorCode::AgentError
                .because(format!("The agent answered with HTTP {status}."))
                .delivered(schemas::Delivered::Yes);
            return Err(Error::Refused(
                error.with(|facts| (facts.agent_status, facts.agent_reply) = (Some(status), words)),
            ));
        }
        Err(Error::Refused(self.read(response).await?))
    }

    async fn read<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        let (status, body) = (response.status(), response.bytes().await?);
        serde_json::from_slice(&body).map_err(|_| Error::Unreadable(self.url.clone(), status.as_u16()))
    }
}
