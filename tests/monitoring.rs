//! Metrics, probes, logs and the OpenAPI file.

use crate::support::*;

#[tokio::test]
async fn calls_are_counted_by_agent_capability_and_outcome() {
    let (_mesh, near, far) = Mesh::pair().await;
    let _agent = far.echo("worker").await;
    for payload in [json!({}), json!({}), json!({"status": 500})] {
        near.call("worker", payload).await;
    }
    near.route(json!({"target": "made-up", "capability": "invented"})).await.is(404);
    near.route(json!({"target": "worker", "capability": "invented"})).await.is(404);

    let worker = |outcome| [r#"agent="worker""#, r#"capability="work""#, outcome];
    assert_eq!(near.metric("reach_calls_total", &worker(r#"outcome="ok""#)).await, 2.0);
    assert_eq!(near.metric("reach_calls_total", &worker(r#"outcome="agent_error""#)).await, 1.0);
    assert_eq!(near.metric("reach_calls_total", &[r#"outcome="agent_not_found""#]).await, 1.0);
    assert_eq!(near.metric("reach_call_duration_seconds_bucket", &worker("+Inf")).await, 3.0);
    assert_eq!(far.metric("reach_deliveries_total", &worker("")).await, 3.0);
    assert_eq!(near.metric("reach_registry_agents", &["live"]).await, 1.0);
    assert_eq!(near.metric("reach_broker_connected", &[]).await, 1.0);
    let all = near.get("/metrics").await.text();
    assert!(!all.contains("made-up") && !all.contains("invented"), "{all}");
}

#[tokio::test]
async fn the_metrics_port_answers_any_host_and_nothing_else() {
    let (mesh, address) = (Mesh::start().await, format!("127.0.0.1:{}", free_port()));
    let _sidecar = mesh.sidecar_with(&["--metrics-listen", &address]).await;
    let prometheus = Caller::at(&address).with_header("host", "sidecar.internal");

    assert_mentions(&prometheus.get("/metrics").await.is(200).text(), "reach_broker_connected 1");
    prometheus.get("/readyz").await.ok();
    prometheus.get("/v1/agents").await.error(404, "not_found");
}

#[tokio::test]
async fn logs_are_json_and_hold_no_token_or_payload() {
    let mesh = Mesh::start().await;
    let (sidecar, agent, token) =
        (mesh.sidecar_with(&["--log-level", "debug"]).await, Agent::echo().await, mesh.token("a").await);
    let schema = json!({"capabilities": [{"name": "work", "input_schema": {"type": "object"}}], "reentrant": true});
    sidecar.with_token(&token).register("a", &agent, schema).await;

    sidecar.with_token(&token).call("a", json!("private")).await.is(422);
    sidecar.with_token(&token).call("a", json!({"status": 500, "note": "private"})).await.is(502);
    sidecar.post("/v1/route", r#""private""#).await.is(400);
    sidecar.with_token("reach_private").get("/v1/agents").await.is(401);

    let log = sidecar.process.log();
    assert!(
        log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok_and(|entry| entry["level"].is_string())),
        "{log}"
    );
    assert!(log.contains("payload_invalid") && !log.contains("private") && !log.contains(&token), "{log}");
}

#[tokio::test]
async fn every_route_in_the_openapi_file_exists() {
    let (mesh, near, _far) = Mesh::pair().await;
    let operator = near.with_token(&mesh.token("--operator").await);
    let document = near.get("/openapi.json").await.ok();

    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let request =
                operator.request(method.to_uppercase().parse().unwrap(), &path.replace("{id}", &"0".repeat(32)));
            let answer = Caller::try_send(request).await.unwrap();
            assert!(answer.status != 405 && !answer.text().contains("There is nothing at"), "{method} {path}");
        }
    }
}

#[tokio::test]
async fn an_idle_sidecar_sends_the_broker_nothing() {
    let port = free_port();
    let mesh = Mesh::on(Nats::start(&format!("http: \"127.0.0.1:{port}\"")).await);
    let sidecar = mesh.sidecar().await;
    let _agent = sidecar.echo("worker").await;
    let sent = async || {
        Caller::at(&format!("127.0.0.1:{port}")).get("/connz").await.ok()["connections"][0]["in_msgs"].as_u64().unwrap()
    };

    sleep(seconds(1.5)).await;
    let before = sent().await;
    sleep(seconds(6.0)).await;
    assert_eq!(sent().await, before);
}

#[tokio::test]
async fn however_many_names_callers_register_the_series_are_bounded_and_every_call_is_counted() {
    let (mesh, agent) = (Mesh::start().await, Agent::echo().await);
    let (sidecar, names) = (mesh.sidecar().await, Vec::from_iter((0..1200).map(|number| format!("c{number}"))));
    sidecar.register("many", &agent, json!({"capabilities": names})).await;
    for name in &names {
        sidecar.route(json!({"capability": name})).await.ok();
    }
    let series =
        sidecar.get("/metrics").await.text().lines().filter(|line| line.starts_with("reach_calls_total")).count();
    assert_eq!((series, sidecar.metric("reach_calls_total", &[]).await), (1001, 1200.0));
}
