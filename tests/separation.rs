//! Every route, MCP tool and A2A method, tried by each kind of caller on what belongs to Ann.

use std::collections::BTreeSet;

use reqwest::Method;

use crate::support::*;

/// In all that is Ann's alone. An answer that holds it has shown her things.
const PRIVATE: &str = "ann-private";

/// In the order of the verdicts' letters. Those who may change her things come last.
const CALLERS: [&str; 7] = ["nobody", "expired", "revoked", "bob", "viewer", "ann", "operator"];

/// A request, and a letter for each caller: S it sees Ann's things, Y it is served without them, - it is refused.
struct Row {
    name: &'static str,
    /// The path of a route, or the arguments of a tool or method. Words in capitals stand for ids.
    detail: &'static str,
    body: &'static str,
    verdicts: &'static str,
}

const fn row(name: &'static str, detail: &'static str, body: &'static str, verdicts: &'static str) -> Row {
    Row { name, detail, body, verdicts }
}

const AS_ANN: &str = r#"{"target": "echo", "sender": "ann", "request_id": "key", "payload": "ann-private"}"#;

#[rustfmt::skip]
const ROUTES: &[Row] = &[
    row("post /v1/route", "/v1/route", AS_ANN, "-----SS"),
    row("post /v1/route", "/v1/route", r#"{"target": "ann"}"#, "-----YY"),
    row("post /v1/route", "/v1/route", r#"{"target": "echo", "request_id": "key", "payload": 1}"#, "Y--Y--Y"),
    row("post /v1/call", "/v1/call?target=echo&sender=ann", "", "-----YY"),
    row("get /v1/agents", "/v1/agents", "", "Y--YSSS"),
    row("get /v1/agents/{id}", "/v1/agents/ann", "", "Y--YSSS"),
    row("post /v1/agents/{id}/heartbeat", "/v1/agents/ann/heartbeat", "", "-----YY"),
    row("get /v1/discover", "/v1/discover", "", "Y--YYYY"),
    row("get /v1/tasks", "/v1/tasks", "", "---YSSS"),
    row("get /v1/tasks", "/v1/tasks?sender=ann&request_id=key", "", "---YSSS"),
    row("get /v1/tasks/{id}", "/v1/tasks/DONE", "", "----SSS"),
    row("get /v1/tasks/{id}/events", "/v1/tasks/DONE/events", "", "----SSS"),
    row("post /v1/tasks/{id}/cancel", "/v1/tasks/WAITING/cancel", "", "-----SS"),
    row("post /v1/tasks/{id}/retry", "/v1/tasks/WAITING/retry", "", "-----SS"),
    // The operator comes second, and a call is rated once.
    row("post /v1/ratings", "/v1/ratings", r#"{"task_id": "DONE", "rating": 1}"#, "-----Y-"),
    row("get /v1/calls", "/v1/calls?sender=ann", "", "---YSSS"),
    row("get /v1/traces/{id}", "/v1/traces/ann-private", "", "----SSS"),
    row("post /v1/bundles", "/v1/bundles", "ARCHIVE", "---Y-YY"),
    row("post /v1/jobs", "/v1/jobs", r#"{"command": "true", "sender": "ann"}"#, "-----YY"),
    row("post /v1/jobs", "/v1/jobs", r#"{"command": "true", "bundle": "BUNDLE"}"#, "-----YY"),
    row("post /v1/jobs", "/v1/jobs", r#"{"command": "true", "after": ["JOB"]}"#, "-----YY"),
    row("get /v1/jobs", "/v1/jobs?sender=ann", "", "---YSSS"),
    row("get /v1/jobs/{id}", "/v1/jobs/JOB", "", "----SSS"),
    row("get /v1/jobs/{id}/logs", "/v1/jobs/JOB/logs", "", "----SSS"),
    row("get /v1/jobs/{id}/artifacts", "/v1/jobs/JOB/artifacts", "", "----SSS"),
    row("get /v1/jobs/{id}/artifacts/{path}", "/v1/jobs/JOB/artifacts/ann-private", "", "----SSS"),
    row("post /v1/jobs/{id}/cancel", "/v1/jobs/JOB/cancel", "", "-----SS"),
    row("get /v1/workers", "/v1/workers", "", "---YYYY"),
    row("get /v1/gpus", "/v1/gpus", "", "---YYYY"),
    row("post /v1/gpus/allocate", "/v1/gpus/allocate", r#"{"ttl": 1}"#, "---Y-YY"),
    row("post /v1/links", "/v1/links", "", "---YYYY"),
    row("post /v1/sessions", "/v1/sessions", r#"{"code": "code_guessed"}"#, "-------"),
    // It ends only a session that the request itself holds.
    row("delete /v1/sessions", "/v1/sessions", "", "-YYYYYY"),
    row("get /v1/status", "/v1/status", "", "Y--YYYY"),
    row("get /healthz", "/healthz", "", "YYYYYYY"),
    row("get /readyz", "/readyz", "", "YYYYYYY"),
    row("get /metrics", "/metrics", "", "Y--YYYY"),
    row("get /openapi.json", "/openapi.json", "", "Y--YYYY"),
    row("get /ui", "/ui", "", "YYYYYYY"),
    row("get /a2a/{id}/.well-known/agent-card.json", "/a2a/ann/.well-known/agent-card.json", "", "Y--YSSS"),
    row("post /v1/register", "/v1/register", r#"{"name": "ann", "endpoint": "ENDPOINT"}"#, "-----YY"),
    row("post /v1/traces/{id}/cancel", "/v1/traces/ann-private/cancel", "", "-----SS"),
    row("delete /v1/agents/{id}", "/v1/agents/ann", "", "-----YY"),
    // Her task waits for this open id.
    row("delete /v1/agents/{id}", "/v1/agents/away?forget=true", "", "------Y"),
];

#[rustfmt::skip]
const TOOLS: &[Row] = &[
    row("discover", "{}", "", "Y--YYYY"),
    row("call", r#"{"target": "ann"}"#, "", "-----YY"),
    row("task", r#"{"id": "DONE"}"#, "", "----SSS"),
    row("task", r#"{"id": "WAITING", "cancel": true}"#, "", "-----SS"),
    row("submit_job", r#"{"command": "true", "bundle": "BUNDLE"}"#, "", "-----YY"),
    row("job_status", r#"{"id": "JOB"}"#, "", "----SSS"),
    row("job_status", r#"{"id": "JOB", "cancel": true}"#, "", "-----SS"),
    row("job_logs", r#"{"id": "JOB"}"#, "", "----SSS"),
];

const MESSAGE: &str = r#"{"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}}"#;
const ANSWER: &str =
    r#"{"message": {"messageId": "n", "taskId": "DONE", "role": "ROLE_USER", "parts": [{"text": ""}]}}"#;
const PUSH: &str = r#"{"taskId": "DONE", "id": "1", "url": "http://127.0.0.1:1"}"#;

/// The body is the agent whose endpoint is asked.
#[rustfmt::skip]
const A2A_METHODS: &[Row] = &[
    row("SendMessage", MESSAGE, "ann", "-----YY"),
    row("SendMessage", ANSWER, "echo", "-------"),
    row("SendStreamingMessage", MESSAGE, "ann", "-----YY"),
    row("GetTask", r#"{"id": "DONE"}"#, "echo", "----SSS"),
    row("ListTasks", r#"{"contextId": "ann-private"}"#, "echo", "---YSSS"),
    row("SubscribeToTask", r#"{"id": "WAITING"}"#, "away", "----SSS"),
    row("CancelTask", r#"{"id": "WAITING"}"#, "away", "-----SS"),
    row("GetExtendedAgentCard", "{}", "ann", "-------"),
    row("CreateTaskPushNotificationConfig", PUSH, "echo", "-------"),
    row("GetTaskPushNotificationConfig", PUSH, "echo", "-------"),
    row("ListTaskPushNotificationConfigs", PUSH, "echo", "-------"),
    row("DeleteTaskPushNotificationConfig", PUSH, "echo", "-------"),
];

/// A mesh in which Ann has an agent, tasks, a trace, a bundle and a job.
struct Team {
    lab: Lab,
    callers: Vec<Caller>,
    ids: Vec<(&'static str, String)>,
    _parts: (Process, [Agent; 2]),
}

impl Team {
    async fn start() -> Self {
        let (lab, agents) = (Lab::start().await, [Agent::echo().await, Agent::echo().await]);
        lab.set_cards(&[H100; 3]);
        let token = async |words: &[&str]| {
            lab.mesh.reach(&[&["token", "--nats", &lab.mesh.nats.url()], words].concat()).await.ok()
        };
        let mut callers = vec![(*lab.sidecar).clone()];
        for words in [&["ann", "--expires", "1ms"][..], &["eve"], &["bob"], &["--viewer"], &["ann"], &["--operator"]] {
            callers.push(lab.with_token(&token(words).await));
        }
        token(&["--revoke", "eve"]).await;
        let (ann, worker) = (&callers[5], lab.worker(&["--allow", "*", "--slots", "8"]).await);
        let scope = json!({"callers": ["ann"], "capabilities": ["work"]});
        let own = json!({"allow_scope": scope, "capabilities": ["work", PRIVATE], "reentrant": true});
        ann.register("ann", &agents[0], own).await;
        lab.route(json!({"target": "ann", "capability": PRIVATE, "request_id": "hidden"})).await.ok();
        for id in ["echo", "away"] {
            lab.sidecar.register(id, &agents[1], json!({})).await;
        }
        lab.sidecar.delete("/v1/agents/away").await.is(204);
        let call = json!({"target": "echo", "request_id": "key", "trace_id": PRIVATE, "payload": PRIVATE});
        let done = ann.route(call).await.ok()["task_id"].take();
        let waiting = ann.submit(json!({"target": "away", "trace_id": "ann-private-too"})).await;
        let job = ann.submit_job(script("echo ann-private | tee ann-private")).await;
        ann.succeeded(&job).await;
        let bundle = ann.post("/v1/bundles", archive()).await.ok()["bundle_id"].take();
        let text = |id: Value| id.as_str().unwrap().to_owned();
        let ids = vec![
            ("DONE", text(done)),
            ("WAITING", text(waiting)),
            ("BUNDLE", text(bundle)),
            ("JOB", job),
            ("ENDPOINT", agents[0].endpoint()),
        ];
        Self { lab, callers, ids, _parts: (worker, agents) }
    }

    fn with_ids(&self, text: &str) -> String {
        self.ids.iter().fold(text.into(), |text, (word, id)| text.replace(word, id))
    }

    /// All that a refused request must leave as it is.
    async fn state(&self) -> Value {
        let mut state = Vec::new();
        for path in ["/v1/tasks/DONE", "/v1/tasks/WAITING", "/v1/jobs/JOB"] {
            state.push(self.lab.get(&self.with_ids(path)).await.ok());
        }
        state.push(self.lab.get("/v1/agents/ann").await.json()["manifest"].take());
        state.into()
    }

    /// `ask` returns whether the caller was served, and with what.
    async fn check(&self, rows: &[Row], ask: impl AsyncFn(&Caller, &Row) -> (bool, String)) {
        for row in rows {
            let before = self.state().await;
            for ((name, caller), expected) in CALLERS.iter().zip(&self.callers).zip(row.verdicts.chars()) {
                if *name == "ann" {
                    assert_eq!(self.state().await, before, "{} {} has changed Ann's things", row.name, row.detail);
                }
                let (is_served, said) = ask(caller, row).await;
                let verdict = match (is_served, said.contains(PRIVATE)) {
                    (_, true) => 'S',
                    (true, false) => 'Y',
                    (false, false) => '-',
                };
                assert_eq!(verdict, expected, "{} {} {} as {name}: {said}", row.name, row.detail, row.body);
            }
        }
    }

    /// Of a stream, which may not end, only the first piece.
    async fn rpc(&self, caller: &Caller, path: &str, method: &str, params: &str) -> String {
        let body = format!(r#"{{"jsonrpc": "2.0", "id": 1, "method": "{method}", "params": {params}}}"#);
        let request = caller.request(Method::POST, path).header("content-type", "application/json");
        let request = request.header("accept", "application/json, text/event-stream").body(self.with_ids(&body));
        let mut answer = request.send().await.unwrap();
        match answer.content_length() {
            Some(_) => answer.text().await.unwrap(),
            None => String::from_utf8_lossy(&answer.chunk().await.unwrap().unwrap()).into(),
        }
    }
}

fn archive() -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_size(0);
    header.set_mode(0o644);
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_data(&mut header, "file", &[][..]).unwrap();
    builder.into_inner().unwrap()
}

fn names(rows: &[Row]) -> BTreeSet<String> {
    rows.iter().map(|row| row.name.into()).collect()
}

/// The paths that the router matches, read from its source, with `{}` for each variable part.
fn routed_paths() -> BTreeSet<String> {
    let arms = include_str!("../sidecar/src/api/routes.rs").lines().map(str::trim);
    let patterns = arms.filter(|line| line.starts_with("[\"")).filter_map(|line| line[1..].split(']').next());
    let segment =
        |part: &str| part.strip_prefix('"').map_or("/{}".into(), |name| format!("/{}", &name[..name.len() - 1]));
    patterns.map(|pattern| pattern.split(", ").filter(|part| *part != "..").map(segment).collect()).collect()
}

#[tokio::test]
async fn every_route_gives_each_caller_only_what_is_theirs() {
    let team = Team::start().await;
    let described = team.lab.get("/openapi.json").await.ok();
    for (path, methods) in described["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            assert!(names(ROUTES).contains(&format!("{method} {path}")), "the table lacks {method} {path}");
        }
    }
    let path_of = |row: &Row| row.name.split_once(' ').unwrap().1.replace("{id}", "{}").replace("{path}", "{}");
    // Those two have tables of their own.
    let tried: BTreeSet<_> = ROUTES.iter().map(path_of).chain(["/mcp".into(), "/a2a/{}".into()]).collect();
    assert_eq!(routed_paths(), tried);

    team.check(ROUTES, async |caller, row| {
        let method: Method = row.name.split(' ').next().unwrap().to_uppercase().parse().unwrap();
        let body = if row.body == "ARCHIVE" { archive() } else { team.with_ids(row.body).into() };
        let answer = Caller::try_send(caller.request(method, &team.with_ids(row.detail)).body(body)).await.unwrap();
        (answer.status < 300, answer.text())
    })
    .await;
}

#[tokio::test]
async fn every_mcp_tool_gives_each_caller_only_what_is_theirs() {
    let team = Team::start().await;
    let listed: Value = serde_json::from_str(&team.rpc(&team.lab, "/mcp", "tools/list", "{}").await).unwrap();
    let tools = listed["result"]["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap().into());
    assert_eq!(tools.collect::<BTreeSet<String>>(), names(TOOLS));

    team.check(TOOLS, async |caller, row| {
        let params = format!(r#"{{"name": "{}", "arguments": {}}}"#, row.name, row.detail);
        let said = team.rpc(caller, "/mcp", "tools/call", &params).await;
        (said.contains(r#""isError":false"#), said)
    })
    .await;
}

#[tokio::test]
async fn every_a2a_method_gives_each_caller_only_what_is_theirs() {
    use a2a::methods::*;
    let all = [
        SEND_MESSAGE,
        SEND_STREAMING_MESSAGE,
        GET_TASK,
        LIST_TASKS,
        CANCEL_TASK,
        SUBSCRIBE_TO_TASK,
        CREATE_PUSH_CONFIG,
        GET_PUSH_CONFIG,
        LIST_PUSH_CONFIGS,
        DELETE_PUSH_CONFIG,
        GET_EXTENDED_AGENT_CARD,
    ];
    assert_eq!(all.map(String::from).into_iter().collect::<BTreeSet<_>>(), names(A2A_METHODS));
    let team = Team::start().await;

    team.check(A2A_METHODS, async |caller, row| {
        let said = team.rpc(caller, &format!("/a2a/{}", row.body), row.name, row.detail).await;
        (said.contains(r#""result":"#), said)
    })
    .await;
}
