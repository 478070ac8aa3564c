//! The command line.

use std::{fs, net::TcpStream};

use crate::support::*;

/// Answers with its environment.
const AGENT: &str = r#"
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({**os.environ, "path": self.path}).encode())
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"#;

#[tokio::test]
async fn run_gives_an_agent_a_port_a_token_and_no_credentials() {
    let mesh = Mesh::on(Nats::start("authorization { user: u, password: long-password }").await);
    let url = format!("nats://u:long-password@127.0.0.1:{}", mesh.nats.port);
    let hub = mesh.up(&["--nats", &url]).await;
    mesh.write("m.yaml", "name: child\nendpoint: /inbox\ncapabilities: [work]\n");
    let mut command = mesh.command(&["run", "m.yaml", "--", "python3", "-c", AGENT, "{port}"]);
    let mut run = Process::spawn(command.env("REACH_NATS", &url).env("MY_BROKER", &url));

    hub.until_providers("work", 1).await;
    let seen = hub.call("child", json!({})).await.ok()["reply"].take();
    assert_eq!((&seen["path"], &seen["REACH_AGENT_ID"]), (&json!("/inbox"), &json!("child")));
    assert!(!seen.to_string().contains("long-password"), "{seen}");
    let own_sidecar = Caller::at(seen["REACH_URL"].as_str().unwrap()).with_token(seen["REACH_TOKEN"].as_str().unwrap());
    assert_eq!(own_sidecar.get("/v1/status").await.ok()["caller"], "child");

    assert!(run.terminate().await.success());
    assert!(hub.providers("work").await.is_empty());
    assert!(TcpStream::connect(format!("127.0.0.1:{}", seen["PORT"].as_str().unwrap())).is_err());
}

#[tokio::test]
async fn run_joins_up_and_its_agent_cannot_outlive_it() {
    let workspace = Workspace::new();
    workspace.write("m.yaml", "name: child\ncapabilities: [work]\n");
    assert_mentions(&workspace.reach(&["run", "m.yaml", "--", "true"]).await.failure(), "reach up");
    let hub = workspace.up(&[]).await;
    let mut run = Process::spawn(&mut workspace.command(&["run", "m.yaml", "--", "python3", "-c", AGENT, "{port}"]));
    hub.until_providers("work", 1).await;
    let port = hub.call("child", json!({})).await.ok()["reply"]["PORT"].as_str().unwrap().to_owned();

    run.kill();

    until("the agent is gone", async || TcpStream::connect(format!("127.0.0.1:{port}")).is_err()).await;
    let exited = Process::spawn(&mut workspace.command(&["run", "m.yaml", "--", "sh", "-c", "exit 7"])).exit().await;
    assert_eq!(exited.code(), Some(7));
    assert_mentions(
        &workspace.reach(&["run", "m.yaml", "--", "./absent"]).await.failure(),
        "cannot start \"./absent\"",
    );
}

#[tokio::test]
async fn run_hints_when_the_agent_does_not_listen() {
    let (mesh, hub, _far) = Mesh::pair().await;
    mesh.write("m.yaml", "name: deaf\n");
    let run = Process::spawn(&mut mesh.command(&["run", "m.yaml", "--", "sleep", "60"]));

    until("it hints", async || run.log().contains("$PORT")).await;
    hub.get("/v1/agents/deaf").await.error(404, "agent_not_found");
}

#[tokio::test]
async fn clients_print_tables_and_json() {
    let (mesh, near, _far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    near.register("worker", &agent, json!({"capabilities": [{"name": "work", "description": "red \u{1b}[31m\ntext"}]}))
        .await;

    assert_mentions(&mesh.reach(&["agents"]).await.ok(), "worker  live");
    assert_eq!(mesh.reach(&["agents", "--json"]).await.json()["agents"][0]["agent_id"], "worker");
    let table = mesh.reach(&["discover", "wor"]).await.ok();
    assert!(table.contains("partial") && table.lines().count() == 2 && !table.contains('\u{1b}'), "{table}");

    mesh.write("payload.json", "\u{feff}[1.0]\r\n");
    assert_eq!(mesh.reach(&["call", "worker", r#"{"n": 1.0}"#]).await.ok(), r#"{"n": 1.0}"#);
    assert_eq!(mesh.reach(&["call", "work", "plain words"]).await.ok(), "plain words");
    assert_eq!(mesh.reach(&["call", "--capability", "work", "@payload.json"]).await.ok(), "[1.0]");
    assert_eq!(mesh.reach(&["call", "worker", "--json"]).await.json()["agent"], "worker");
    assert_mentions(&mesh.reach(&["call", "worker", r#"{"status": 418}"#]).await.failure(), r#"{"status": 418}"#);
    assert_mentions(&mesh.reach(&["call", "worker", "{broken"]).await.failure(), "malformed JSON");
    assert_mentions(&mesh.reach(&["call", "nobody", "--json"]).await.stdout, "no_provider");
}

#[tokio::test]
async fn clients_are_operator_only_when_given_no_token() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    mesh.write(
        "m.json",
        json!({"name": "vault", "endpoint": agent.endpoint(), "allow_scope": {"callers": []}}).to_string(),
    );
    let mut sidecar = mesh.sidecar_with(&["--manifest", "m.json", "--token-dir", "tokens"]).await;
    let token = fs::read_to_string(mesh.path("tokens/vault.token")).unwrap();

    mesh.reach(&["call", "vault"]).await.ok();
    for (variable, value, refusal) in
        [("REACH_TOKEN", "wrong", "bad_token"), ("REACH_TOKEN_FILE", "tokens/vault.token", "caller_not_allowed")]
    {
        let mut command = mesh.command(&["call", "vault"]);
        command.env(variable, value);
        assert_mentions(&Workspace::output(command).await.failure(), refusal);
    }
    let impostor = Agent::echo().await;
    mesh.reach(&["call", "--target", "vault", "--url", &impostor.endpoint()]).await.failure();
    assert!(!impostor.last().headers.contains_key("authorization"));

    sidecar.restart().await;
    assert_eq!(fs::read_to_string(mesh.path("tokens/vault.token")).unwrap(), token);
}

#[tokio::test]
async fn doctor_says_what_is_wrong() {
    let (mut mesh, near, _far) = Mesh::pair().await;
    assert_eq!(mesh.reach(&["doctor", "--json"]).await.json()["ok"], true);

    let nowhere = mesh.reach(&["doctor", "--url", &format!("http://127.0.0.1:{}", free_port())]).await;
    assert!(!nowhere.succeeded && nowhere.stdout.contains("reach up"), "{}", nowhere.stdout);

    mesh.nats.process.kill();
    until("it has noticed", async || !near.is_ready().await).await;
    let outage = mesh.reach(&["doctor"]).await;
    assert!(!outage.succeeded && outage.stdout.contains("cannot connect to NATS"), "{}", outage.stdout);
}
