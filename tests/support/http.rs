use bytes::Bytes;
use reqwest::{Method, RequestBuilder, header::HeaderMap};

use super::{Agent, Duration, Instant, Value, assert_mentions, json, until, with};

/// Someone who sends requests to one sidecar.
#[derive(Clone)]
pub struct Caller {
    pub url: String,
    http: reqwest::Client,
    headers: HeaderMap,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub took: Duration,
}

impl Answer {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn is(&self, status: u16) -> &Self {
        assert_eq!(self.status, status, "{}", self.text());
        self
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        self.is(200).json()
    }

    /// Checks the status, the code, and the shape that every error has.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> Value {
        let error = self.is(status).json();
        assert_eq!((error["code"].as_str(), self.header("reach-error")), (Some(code), Some(code)), "{error}");
        assert!(error["type"].as_str().unwrap().starts_with("error.") && error["retryable"].is_boolean(), "{error}");
        assert!(error["message"].is_string() && error["delivered"].is_string(), "{error}");
        error
    }

    #[track_caller]
    pub fn error_mentioning(&self, status: u16, code: &str, expected: &str) {
        assert_mentions(self.error(status, code)["message"].as_str().unwrap(), expected);
    }
}

impl Caller {
    pub fn at(address: &str) -> Self {
        let url = format!("http://{}", address.trim_start_matches("http://"));
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(reach_client::tls::trusting(Vec::new()))
            .no_proxy()
            .timeout(Duration::from_secs(90))
            .build()
            .unwrap();
        Self { url, http, headers: HeaderMap::new() }
    }

    pub fn with_header(&self, name: &str, value: &str) -> Self {
        let mut caller = self.clone();
        caller.headers.insert(name.parse::<reqwest::header::HeaderName>().unwrap(), value.parse().unwrap());
        caller
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with_header("authorization", &format!("Bearer {token}"))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).headers(self.headers.clone())
    }

    pub async fn try_send(request: RequestBuilder) -> reqwest::Result<Answer> {
        let started = Instant::now();
        let response = request.send().await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Answer { status, headers, body: response.bytes().await?, took: started.elapsed() })
    }

    pub async fn get(&self, path: &str) -> Answer {
        Self::try_send(self.request(Method::GET, path)).await.unwrap()
    }

    pub async fn delete(&self, path: &str) -> Answer {
        Self::try_send(self.request(Method::DELETE, path)).await.unwrap()
    }

    pub async fn post(&self, path: &str, body: impl Into<reqwest::Body>) -> Answer {
        Self::try_send(self.request(Method::POST, path).body(body)).await.unwrap()
    }

    pub async fn route(&self, call: Value) -> Answer {
        self.post("/v1/route", call.to_string()).await
    }

    pub async fn call(&self, target: &str, payload: Value) -> Answer {
        self.route(json!({"target": target, "payload": payload})).await
    }

    /// Makes an async call, and returns its task's id.
    pub async fn submit(&self, call: Value) -> Value {
        self.route(with(call, json!({"mode": "async"}))).await.is(202).json()["task_id"].take()
    }

    pub async fn task(&self, id: &Value) -> Value {
        self.get(&format!("/v1/tasks/{}", id.as_str().unwrap())).await.ok()
    }

    pub async fn settled(&self, id: &Value) -> Value {
        let task = self.get(&format!("/v1/tasks/{}?wait=45", id.as_str().unwrap())).await.ok();
        assert!(task["settled_at"].is_string(), "it does not settle: {task}");
        task
    }

    /// Registers `agent` with the capability `work`, unless `more` says otherwise.
    pub async fn try_register(&self, id: &str, agent: &Agent, more: Value) -> Answer {
        let manifest = with(json!({"name": id, "endpoint": agent.endpoint(), "capabilities": ["work"]}), more);
        self.post("/v1/register", manifest.to_string()).await
    }

    /// Returns the lease's id.
    pub async fn register(&self, id: &str, agent: &Agent, more: Value) -> String {
        self.try_register(id, agent, more).await.ok()["lease_id"].as_str().unwrap().into()
    }

    /// The ids that discovery lists, best first.
    pub async fn providers(&self, capability: &str) -> Vec<String> {
        let found = self.get(&format!("/v1/discover?capability={capability}")).await.ok();
        found["agents"].as_array().unwrap().iter().map(|entry| entry["agent_id"].as_str().unwrap().into()).collect()
    }

    pub async fn until_providers(&self, capability: &str, count: usize) {
        until(&format!("{count} provide {capability}"), async || self.providers(capability).await.len() == count).await;
    }

    pub async fn until_live_instances(&self, id: &str, count: usize) {
        until(&format!("{id} has {count} live instances"), async || {
            let agent = self.get(&format!("/v1/agents/{id}")).await.json();
            agent["instances"].as_array().into_iter().flatten().filter(|each| each["state"] == "live").count() == count
        })
        .await;
    }

    pub async fn is_ready(&self) -> bool {
        Self::try_send(self.request(Method::GET, "/readyz")).await.is_ok_and(|answer| answer.status == 200)
    }

    /// The sum of a metric's series whose labels include all of `labels`.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        let text = self.get("/metrics").await.is(200).text();
        let series = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        let matching = series.filter(|line| labels.iter().all(|label| line.contains(label)));
        matching.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
