//! Bad input gets an error that names the cause, and harms nothing else.

use crate::support::*;

#[tokio::test]
async fn bad_requests_name_their_cause() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;

    for (body, cause) in [
        (r#"{"target": "worker""#, "malformed JSON"),
        ("", "malformed JSON"),
        ("7", "an object"),
        (r#"{"traget": "worker"}"#, "did you mean \"target\""),
        (r#"{"target": 7}"#, "\"target\""),
        (r#"{"payload": 1}"#, "`target`, `capability`"),
        (r#"{"target": "worker", "timeout": "soon"}"#, "not a duration"),
        (r#"{"target": "worker", "timeout": 0}"#, "more than 0"),
        (r#"{"target": "worker", "mode": "later"}"#, "sync"),
        (r#"{"target": "worker", "request_id": "a\nb"}"#, "request id"),
        (r#"{"target": "worker", "sender": "a\r\nX: y"}"#, "agent id"),
    ] {
        near.post("/v1/route", body).await.error_mentioning(400, "bad_request", cause);
    }
    near.post("/v1/call?targt=worker", "").await.error_mentioning(400, "bad_request", "did you mean \"target\"");
    near.get("/v1/discover?limit=many").await.error_mentioning(400, "bad_request", "limit");
    near.get("/v1/agents/a%20b").await.error_mentioning(400, "bad_request", "agent id");
    near.with_header("reach-context", "junk").call("worker", json!({})).await.error_mentioning(
        400,
        "bad_request",
        "Reach-Context",
    );
    near.get("/v1/nothing").await.error(404, "not_found");
    near.get("/v1/route").await.error_mentioning(405, "method_not_allowed", "POST");

    assert_eq!(agent.runs(), 0);
    near.post("/v1/route", "\u{feff}{\"target\": \"worker\"}\r\n").await.ok();
}

#[tokio::test]
async fn a_bad_manifest_leaves_the_good_one_in_place() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;

    for (fields, cause) in [
        (json!({"alow_scope": {"callers": []}}), "did you mean \"allow_scope\""),
        (json!({"ttl": 0}), "1 to 86400"),
        (json!({"endpoint": null}), "endpoint"),
        (json!({"endpoint": "localhost:8000"}), "http://"),
        (json!({"max_concurrency": 0}), "max_concurrency"),
    ] {
        far.try_register("worker", &agent, fields).await.error_mentioning(400, "bad_manifest", cause);
    }
    far.post("/v1/register", "[".repeat(100_000)).await.error_mentioning(400, "bad_manifest", "recursion");
    far.try_register("worker", &agent, json!({"description": "x".repeat(300_000)})).await.error(413, "too_large");
    near.call("worker", json!({})).await.ok();
}

#[tokio::test]
async fn a_body_over_the_limit_is_refused_at_either_end() {
    let mesh = Mesh::start().await;
    let (small, large) = (mesh.sidecar_with(&["--max-body", "1KiB"]).await, mesh.sidecar().await);
    let (guarded, _open) = (small.echo("guarded").await, large.echo("open").await);

    small.post("/v1/call?target=open", vec![0; 1024]).await.is(200);
    small.post("/v1/call?target=open", vec![0; 1025]).await.error_mentioning(413, "too_large", "1024");
    small.post("/v1/call?target=open", vec![0; 8 << 20]).await.error(413, "too_large");
    small.call("open", json!("x".repeat(1024))).await.error(413, "too_large");
    large.post("/v1/call?target=guarded", vec![0; 1025]).await.error_mentioning(413, "too_large", "--max-body");
    large.post("/v1/call?target=open", vec![0; (64 << 20) + 1]).await.error(413, "too_large");
    assert_eq!(guarded.runs(), 0);
}

#[tokio::test]
async fn start_up_failures_name_their_cause() {
    let workspace = Workspace::new();
    let (_listener, taken) = busy_port();
    let fails =
        async |flags: &[&str]| workspace.reach(&[&["up", "--listen", "127.0.0.1:0"], flags].concat()).await.failure();

    assert_mentions(
        &workspace.reach(&["up", "--listen", &taken]).await.failure(),
        &format!("cannot listen on {taken}"),
    );
    assert!(!workspace.path("data/nats").exists(), "it started a server before it had its port");
    let nowhere = format!("127.0.0.1:{}", free_port());
    assert_mentions(&fails(&["--nats", &nowhere]).await, &format!("cannot connect to NATS at {nowhere}"));
    assert_mentions(&fails(&["--nats", &Nats::configured("").await.url()]).await, "JetStream");
    assert_mentions(&fails(&["--nats-server", "./absent"]).await, "leave it out to have a server fetched");
    assert_mentions(&fails(&["--manifest", "absent.yaml"]).await, "absent.yaml");
    workspace.write("typo.yaml", "name: a\nalow_scope:\n  callers: []\n");
    assert_mentions(&fails(&["--manifest", "typo.yaml"]).await, "allow_scope");
    workspace.write("twice.yaml", "name: a\nttl: 1\nttl: 2\n");
    assert_mentions(&fails(&["--manifest", "twice.yaml"]).await, "line 3");
}

#[tokio::test]
async fn manifests_load_as_editors_save_them() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let yaml = |id| {
        format!("# note\r\nname: {id}\r\nendpoint: {}\r\nttl: \"300\"\r\ncapabilities:\r\n- work\r\n", agent.endpoint())
    };
    mesh.write("a.yaml", format!("\u{feff}{}", yaml("no")));
    mesh.write(
        "b.yml",
        format!("\u{feff}{}", yaml("wide")).encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    mesh.write(
        "c.JSON",
        format!("\u{feff}{:#}", json!({"name": "json", "endpoint": agent.endpoint(), "capabilities": ["work"]})),
    );

    let sidecar = mesh.sidecar_with(&["--manifest", "a.yaml", "--manifest", "b.yml", "--manifest", "c.JSON"]).await;

    sidecar.until_providers("work", 3).await;
    sidecar.call("no", json!({})).await.ok();
}
