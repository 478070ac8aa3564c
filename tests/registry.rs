//! Leases and discovery.

use crate::support::*;

#[tokio::test]
async fn the_full_form_registers_and_is_shown_without_its_endpoint() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    let capability = json!({
        "name": "summarize_dataset",
        "description": "汇总数据集",
        "input": {"type": "object", "fields": ["csv_path"]},
        "cost_hint": "latency_high",
    });
    let manifest = json!({
        "schema_version": 1,
        "agent": {"id": "analyst-01", "name": "analyst", "endpoint": agent.endpoint(), "health": "/ok"},
        "capabilities": [capability],
        "ttl": "90s",
    });

    let lease = far.post("/v1/register", manifest.to_string()).await.ok();

    assert_eq!((&lease["agent_id"], &lease["expires_in"]), (&json!("analyst-01"), &json!(90)));
    let shown = near.get("/v1/agents/analyst-01").await.ok();
    assert_eq!((&shown["state"], &shown["manifest"]["capabilities"][0]), (&json!("live"), &capability));
    assert!(!near.get("/v1/agents").await.is(200).text().contains("127.0.0.1"));
    assert_eq!(far.get("/v1/agents/analyst-01").await.ok()["instances"][0]["endpoint"], agent.endpoint());
}

#[tokio::test]
async fn an_agent_can_be_called_the_moment_it_has_registered() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    for number in 0..50 {
        let id = format!("agent-{number}");
        far.register(&id, &agent, json!({"capabilities": [id]})).await;
        near.route(json!({"capability": id})).await.ok();
    }
    assert_eq!(mesh.sidecar().await.get("/v1/agents").await.ok()["agents"].as_array().unwrap().len(), 50);
}

#[tokio::test]
async fn heartbeats_keep_a_lease_and_expired_is_told_from_unknown() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("lasting", &agent, json!({"capabilities": []})).await;
    far.register("brief", &agent, json!({"ttl": 2})).await;

    for _ in 0..6 {
        sleep(seconds(0.5)).await;
        assert_eq!(far.post("/v1/agents/brief/heartbeat", "").await.ok()["expires_in"], 2);
    }
    near.call("brief", json!({})).await.ok();
    near.until_providers("work", 0).await;

    for sidecar in [&near, &mesh.sidecar().await] {
        sidecar.call("brief", json!({})).await.error(410, "agent_expired");
        sidecar.get("/v1/agents/brief").await.error(410, "agent_expired");
        sidecar.route(json!({"capability": "work"})).await.error(404, "no_provider");
        sidecar.call("never", json!({})).await.error(404, "agent_not_found");
        sidecar.call("lasting", json!({})).await.ok();
    }
    far.post("/v1/agents/brief/heartbeat", "").await.error(410, "agent_expired");
    far.post("/v1/agents/never/heartbeat", "").await.error(404, "agent_not_found");
    far.register("brief", &agent, json!({})).await;
    near.call("brief", json!({})).await.ok();
}

#[tokio::test]
async fn registering_again_replaces_and_a_stale_lease_changes_nothing() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (agent, twin) = (Agent::echo().await, Agent::echo().await);
    let stale = far.register("a", &agent, json!({"capabilities": ["before"]})).await;
    let current = far.register("a", &agent, json!({"capabilities": ["after"]})).await;

    far.delete(&format!("/v1/agents/a?lease_id={stale}")).await.is(204);
    far.delete(&format!("/v1/agents/a?lease_id={stale}&forget=true")).await.is(204);
    assert!(far.providers("before").await.is_empty());
    assert_eq!(near.providers("after").await, ["a"]);

    far.register("a", &twin, json!({})).await;
    far.post("/v1/agents/a/heartbeat", "").await.error_mentioning(400, "bad_request", "lease_id");
    far.post(&format!("/v1/agents/a/heartbeat?lease_id={current}"), "").await.ok();
}

#[tokio::test]
async fn an_agent_that_leaves_finishes_its_calls_is_awaited_and_then_expires() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("a", &agent, json!({})).await;

    let (in_progress, ()) = tokio::join!(near.call("a", json!({"sleep": 0.5})), async {
        agent.until_runs(1).await;
        far.delete("/v1/agents/a").await.is(204);
        assert!(far.providers("work").await.is_empty());
    });
    in_progress.ok();
    assert_eq!(near.get("/v1/agents/a").await.ok()["state"], "restarting");

    let (awaited, _) = tokio::join!(near.call("a", json!({})), async {
        sleep(seconds(0.5)).await;
        far.register("a", &agent, json!({"restart_grace": 1})).await
    });
    awaited.ok();
    far.delete("/v1/agents/a").await.is(204);
    far.call("a", json!({})).await.error(410, "agent_expired");
}

#[tokio::test]
async fn forgetting_works_from_any_sidecar_and_sticks() {
    let (_mesh, near, far) = Mesh::pair().await;
    let _agent = far.echo("a").await;

    near.delete("/v1/agents/a?forget=true").await.is(204);

    near.call("a", json!({})).await.error(404, "agent_not_found");
    far.until_providers("work", 0).await;
    far.post("/v1/agents/a/heartbeat", "").await.error(404, "agent_not_found");
    far.delete("/v1/agents/a").await.error(404, "agent_not_found");
}

#[tokio::test]
async fn discovery_goes_from_exact_to_partial_to_near() {
    let (_mesh, _near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    for (id, capability) in [("long", "summarize_dataset"), ("short", "summarize"), ("other", "translate")] {
        far.register(id, &agent, json!({"capabilities": [{"name": capability, "description": id}]})).await;
    }
    let matches = async |query: &str| {
        let found = far.get(&format!("/v1/discover?{query}")).await.ok();
        Vec::from_iter(
            found["agents"].as_array().unwrap().iter().map(|entry| json!([entry["description"], entry["match"]])),
        )
    };

    assert_eq!(matches("capability=summarize").await, [json!(["short", "exact"]), json!(["long", "partial"])]);
    assert_eq!(matches("capability=summarize&limit=1").await, [json!(["short", "exact"])]);
    assert_eq!(matches("capability=tranlsate").await, [json!(["other", "near"])]);
    assert!(matches("capability=paint").await.is_empty());
    assert_eq!(matches("").await.len(), 3);
}

#[tokio::test]
async fn the_sidecar_renews_a_lease_only_while_the_agent_answers() {
    let mesh = Mesh::start().await;
    let (mut filed, mut checked) = (Agent::echo().await, Agent::echo().await);
    mesh.write("m.yaml", format!("name: filed\nendpoint: {}\ncapabilities: [work]\nttl: 1\n", filed.endpoint()));
    let (near, far) = (mesh.sidecar().await, mesh.sidecar_with(&["--manifest", "m.yaml"]).await);
    far.with_token(&mesh.token("checked").await)
        .register("checked", &checked, json!({"health": "/health", "ttl": 1}))
        .await;

    sleep(seconds(2.5)).await;
    near.until_providers("work", 2).await;

    tokio::join!(filed.crash(), checked.crash());
    near.until_providers("work", 0).await;
    until("the lease has expired", async || near.get("/v1/agents/checked").await.status == 410).await;

    tokio::join!(filed.listen(), checked.listen());
    near.until_providers("work", 2).await;
    near.call("filed", json!({})).await.ok();
}

#[tokio::test]
async fn a_failing_health_url_takes_the_agent_out_of_discovery() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::start(async |_| http::StatusCode::INTERNAL_SERVER_ERROR).await;
    far.register("sick", &agent, json!({"health": "/health", "ttl": 6})).await;

    until("it is unreachable", async || near.get("/v1/agents/sick").await.json()["state"] == "unreachable").await;
    assert!(near.providers("work").await.is_empty());
}
