//! What goes in and what comes out of a plain call.

use std::process::Command;

use http::StatusCode;

use crate::support::*;

#[tokio::test]
async fn a_call_crosses_the_mesh_with_its_headers() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;
    let token = mesh.token("boss").await;

    let reply = near.with_token(&token).route(json!({"capability": "work", "payload": {"n": 1}})).await.ok();

    assert_eq!((&reply["type"], &reply["status"]), (&json!("reply"), &json!("delivered")));
    assert_eq!((&reply["agent"], &reply["reply"]), (&json!("worker"), &json!({"n": 1})));
    let got = agent.last();
    for (header, expected) in [
        ("content-type", "application/json"),
        ("content-length", "7"),
        ("reach-sender", "boss"),
        ("reach-sender-verified", "true"),
        ("reach-capability", "work"),
        ("reach-request-id", reply["request_id"].as_str().unwrap()),
        ("reach-attempt", "1"),
        ("reach-chain", "boss,worker"),
    ] {
        assert_eq!(got.header(header), expected, "{header}");
    }
    assert!(got.header("idempotency-key").starts_with("reach:"));
    assert!(got.header("traceparent").starts_with(&format!("00-{}-", reply["trace_id"].as_str().unwrap())));
    assert!(!format!("{:?}", got.headers).contains(&token));
}

#[tokio::test]
async fn numbers_and_spacing_come_out_as_they_went_in() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;
    let payload = r#"{"a": 1223372036854775811,  "b":123456789012345678901234567890, "c": 1.0, "d": "\u00e9"}"#;

    for sidecar in [&near, &far] {
        let answer =
            sidecar.post("/v1/route", format!(r#"{{"target_agent_id": "worker", "payload": {payload}}}"#)).await;
        assert_eq!(agent.last().body, payload);
        assert_mentions(&answer.is(200).text(), payload);
    }
}

#[tokio::test]
async fn replies_that_are_not_json_become_json() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::start(async |request: Received| match request.json().as_str().unwrap() {
        "text" => "héllo".into_response(),
        "digits" => "42".into_response(),
        "mislabelled" => "{\"a\": 1}".into_response(),
        "bytes" => vec![0xff, 0x00].into_response(),
        _ => StatusCode::NO_CONTENT.into_response(),
    })
    .await;
    far.register("worker", &agent, json!({})).await;

    for (asked, reply) in
        [("text", json!("héllo")), ("digits", json!("42")), ("mislabelled", json!({"a": 1})), ("none", json!(null))]
    {
        let answer = near.call("worker", json!(asked)).await.ok();
        assert_eq!((answer.get("reply"), answer.get("reply_encoding")), (Some(&reply), None));
    }
    let answer = near.call("worker", json!("bytes")).await.ok();
    assert_eq!((&answer["reply"], &answer["reply_encoding"]), (&json!("/wA="), &json!("base64")));
}

#[tokio::test]
async fn a_raw_call_keeps_status_type_and_bytes() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;

    let image = near
        .with_header("content-type", "image/png")
        .post("/v1/call?capability=work&sender=me", vec![0x89, 0, 0xff])
        .await;
    assert_eq!(
        (image.status, image.header("content-type"), &image.body[..]),
        (200, Some("image/png"), &[0x89, 0, 0xff][..])
    );
    assert_eq!((image.header("reach-agent"), image.header("reach-error")), (Some("worker"), None));
    assert_eq!((agent.last().header("reach-sender"), agent.last().header("reach-sender-verified")), ("me", "false"));

    let own = near.post("/v1/call?target=worker", r#"{"status": 404}"#).await;
    assert_eq!(
        (own.status, own.header("reach-error"), own.text().as_str()),
        (404, Some("agent_error"), r#"{"status": 404}"#)
    );
    near.post("/v1/call?target=nobody", "").await.error(404, "agent_not_found");

    near.post("/v1/call?target=worker", "").await.is(200);
    assert_eq!(agent.last().header("content-length"), "0");
}

#[tokio::test]
async fn similar_ids_get_only_their_own_calls() {
    let (_mesh, near, far) = Mesh::pair().await;
    let ids = ["a.b", "a_b", "Ab", "ab", "a", "a..b", "a."];
    let agents = join_all(ids.map(|id| far.echo(id))).await;

    for (id, agent) in ids.iter().zip(&agents) {
        assert_eq!(near.call(id, json!(id)).await.ok()["agent"], *id);
        assert_eq!((agent.runs(), agent.last().json()), (1, json!(id)));
    }
    for id in ["*", ">", "a b", "a=b"] {
        far.try_register(id, &agents[0], json!({})).await.error_mentioning(400, "bad_manifest", "[A-Za-z0-9]");
        near.call(id, json!({})).await.error_mentioning(400, "bad_request", "[A-Za-z0-9]");
    }
}

#[tokio::test]
async fn the_capability_comes_from_the_call_the_task_or_the_only_one() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("single").await;
    far.register("several", &agent, json!({"capabilities": ["add", {"name": "sub", "endpoint": "/sub"}]})).await;

    near.call("single", json!({"task": "anything"})).await.ok();
    assert_eq!(agent.last().header("reach-capability"), "work");
    near.call("several", json!({"task": "sub"})).await.ok();
    assert_eq!((agent.last().header("reach-capability"), agent.last().path.as_str()), ("sub", "/sub"));
    near.call("several", json!({})).await.ok();
    assert!(!agent.last().headers.contains_key("reach-capability"));

    near.route(json!({"target": "several", "capability": "mul"})).await.error_mentioning(
        404,
        "no_provider",
        "add, sub",
    );
    near.route(json!({"capability": "wor"})).await.error_mentioning(404, "no_provider", "\"work\"");
}

#[tokio::test]
async fn calls_spread_over_instances_each_by_its_own_manifest() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (old, new) = (near.echo("worker").await, Agent::echo().await);
    far.register("worker", &new, json!({"capabilities": ["work", "extra"]})).await;
    near.until_live_instances("worker", 2).await;

    let slow = || near.route(json!({"target": "worker", "capability": "work", "payload": {"sleep": 0.05}}));
    join_all((0..40).map(|_| slow())).await.iter().for_each(|answer| drop(answer.ok()));
    assert!(old.runs() >= 5 && new.runs() >= 5, "{} and {}", old.runs(), new.runs());

    let before = old.runs();
    for _ in 0..10 {
        near.route(json!({"capability": "extra"})).await.ok();
    }
    assert_eq!(old.runs(), before);
}

#[tokio::test]
async fn meshes_on_one_server_never_see_each_other() {
    let mesh = Mesh::start().await;
    let (ours, theirs) = (mesh.sidecar().await, mesh.sidecar_with(&["--mesh", "other"]).await);
    let _agent = ours.echo("worker").await;

    theirs.call("worker", json!({})).await.error(404, "agent_not_found");
    theirs.with_token(&mesh.token("--operator").await).get("/v1/agents").await.error(401, "bad_token");
}

/// Counts its calls. With HTTP/1.1 it closes a connection that has been idle for 2 s.
const STANDARD_LIBRARY_AGENT: &str = r#"
import itertools, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
runs = itertools.count(1)
class Handler(BaseHTTPRequestHandler):
    protocol_version, timeout = sys.argv[2], 2
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = str(next(runs)).encode()
        self.send_response(200)
        if self.protocol_version == "HTTP/1.1":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"#;

#[tokio::test]
async fn servers_that_close_connections_lose_and_repeat_nothing() {
    let (_mesh, near, far) = Mesh::pair().await;
    join_all([("old", "HTTP/1.0"), ("new", "HTTP/1.1")].map(async |(id, protocol)| {
        let port = free_port().to_string();
        let _agent = Process::spawn(Command::new("python3").args(["-c", STANDARD_LIBRARY_AGENT, &port, protocol]));
        far.post("/v1/register", json!({"name": id, "endpoint": format!("http://127.0.0.1:{port}")}).to_string())
            .await
            .ok();
        for (run, pause) in (1..).zip([0.0, 0.0, 0.0, 0.8, 1.99, 2.0, 2.01]) {
            sleep(seconds(pause)).await;
            assert_eq!(near.call(id, json!({})).await.ok()["reply"], run, "{protocol}");
        }
    }))
    .await;
}
