//! Who may do what.

use crate::support::*;

#[tokio::test]
async fn an_allow_list_admits_only_its_verified_callers() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    let rules =
        json!({"capabilities": ["work", "secret"], "allow_scope": {"callers": ["team-*"], "capabilities": ["work"]}});
    far.with_token(&mesh.token("vault").await).register("vault", &agent, rules).await;
    let (member, stranger, operator) =
        (mesh.token("team-a").await, mesh.token("stranger").await, mesh.token("--operator").await);

    for sidecar in [&near, &far] {
        sidecar.with_token(&stranger).call("vault", json!({})).await.error(403, "caller_not_allowed");
        sidecar.route(json!({"sender": "team-b", "capability": "work"})).await.error_mentioning(
            403,
            "caller_not_allowed",
            "token",
        );
        sidecar.with_token(&member).call("vault", json!({"task": "secret"})).await.error(403, "caller_not_allowed");
        sidecar.with_token(&member).route(json!({"capability": "secret"})).await.error(404, "no_provider");
    }
    assert_eq!(agent.runs(), 0);
    near.with_token(&member).call("vault", json!({})).await.ok();
    near.with_token(&operator).route(json!({"target": "vault", "capability": "secret"})).await.ok();

    assert_eq!(near.with_token(&member).providers("work").await, ["vault"]);
    assert_eq!(
        near.with_token(&stranger).get("/v1/discover?capability=work").await.ok(),
        json!({"agents": [], "hidden": 1})
    );
    assert!(!near.with_token(&member).get("/v1/agents").await.text().contains("secret"));
}

#[tokio::test]
async fn a_token_acts_only_as_its_own_id() {
    let (mesh, near, far) = Mesh::pair().await;
    let (_open, agent) = (far.echo("open").await, Agent::echo().await);
    let own = far.with_token(&mesh.token("own").await);

    own.register("own", &agent, json!({})).await;
    own.post("/v1/agents/own/heartbeat", "").await.ok();
    own.try_register("open", &agent, json!({})).await.error(403, "caller_not_allowed");
    own.post("/v1/agents/open/heartbeat", "").await.error(403, "caller_not_allowed");
    own.delete("/v1/agents/open").await.error(403, "caller_not_allowed");
    own.route(json!({"sender": "open", "target": "own"})).await.error(403, "caller_not_allowed");
    near.with_token("reach_made_up").get("/v1/agents").await.error(401, "bad_token");
    near.with_header("authorization", "Basic eDp5").get("/v1/agents").await.error(401, "bad_token");
}

#[tokio::test]
async fn a_protected_id_cannot_be_borrowed_changed_joined_or_mirrored() {
    let mesh = Mesh::start().await;
    let (from_file, with_token, other) = (Agent::echo().await, Agent::echo().await, Agent::echo().await);
    mesh.write(
        "m.json",
        json!({"name": "filed", "endpoint": from_file.endpoint(), "allow_scope": {"callers": []}}).to_string(),
    );
    let (near, far) = (mesh.sidecar().await, mesh.sidecar_with(&["--manifest", "m.json"]).await);
    far.with_token(&mesh.token("keyed").await)
        .register("keyed", &with_token, json!({"allow_scope": {"callers": []}}))
        .await;
    let (_open, outsider) = (near.echo("open").await, near.with_token(&mesh.token("outsider").await));

    for (id, agent) in [("filed", &from_file), ("keyed", &with_token)] {
        near.try_register(id, &other, json!({})).await.error(401, "token_required");
        near.route(json!({"sender": id, "target": "open"})).await.error(401, "token_required");
        far.post(&format!("/v1/agents/{id}/heartbeat"), "").await.error(401, "token_required");
        far.delete(&format!("/v1/agents/{id}?forget=true")).await.error(401, "token_required");
        let alias = |path| json!({"endpoint": format!("http://localhost:{}{path}", agent.port)});
        near.try_register("mirror", agent, alias("/elsewhere")).await.error(403, "endpoint_not_allowed");
        outsider.try_register("outsider", agent, alias("//M%73g/?x")).await.error(403, "endpoint_not_allowed");
    }
    near.with_token(&mesh.token("--operator").await).register("mirror", &from_file, json!({})).await;
}

#[tokio::test]
async fn access_rules_need_a_token_and_then_protect_the_id() {
    let (mesh, _near, far) = Mesh::pair().await;
    let (agent, closed) = (Agent::echo().await, json!({"allow_scope": {"callers": []}}));

    far.try_register("vault", &agent, closed.clone()).await.error(401, "token_required");
    far.try_register("vault", &agent, json!({"capabilities": [{"name": "x", "callers": ["a"]}]}))
        .await
        .error(401, "token_required");
    far.with_token(&mesh.token("--operator").await).register("vault", &agent, closed).await;
    far.try_register("vault", &agent, json!({})).await.error(401, "token_required");
    far.with_token(&mesh.token("anyone").await).call("vault", json!({})).await.error(403, "caller_not_allowed");
}

#[tokio::test]
async fn whoever_took_an_id_first_loses_it_to_its_token() {
    let (mesh, near, far) = Mesh::pair().await;
    let (squatter, owner) = (near.echo("wanted").await, Agent::echo().await);

    far.with_token(&mesh.token("wanted").await).register("wanted", &owner, json!({})).await;

    for _ in 0..10 {
        far.call("wanted", json!({})).await.ok();
    }
    assert_eq!((squatter.runs(), owner.runs()), (0, 10));
}

#[tokio::test]
async fn a_revoked_token_stops_working() {
    let (mesh, near, _far) = Mesh::pair().await;
    let (first, second) = (mesh.token("a").await, mesh.token("a").await);
    let listed = mesh.reach(&["token", "--list"]).await.ok();
    assert!(listed.lines().count() == 3 && !listed.contains(&first), "{listed}");

    mesh.reach(&["token", "--revoke", &first]).await.ok();
    until("it is refused", async || near.with_token(&first).get("/v1/agents").await.status == 401).await;
    near.with_token(&second).get("/v1/agents").await.ok();
    mesh.reach(&["token", "--revoke", "a"]).await.ok();
    until("it is refused", async || near.with_token(&second).get("/v1/agents").await.status == 401).await;
    assert_mentions(&mesh.reach(&["token", "--revoke", "a"]).await.failure(), "no token matches");
}

#[tokio::test]
async fn tokens_are_required_when_asked_for_or_off_loopback() {
    let mesh = Mesh::start().await;
    let asked = mesh.sidecar_with(&["--require-token"]).await;
    let port = free_port();
    let _exposed =
        Process::spawn(&mut mesh.command(&["up", "--nats", &mesh.nats.url(), "--listen", &format!("0.0.0.0:{port}")]));
    let exposed = Caller::at(&format!("127.0.0.1:{port}"));
    until("it is ready", async || exposed.is_ready().await).await;

    for sidecar in [&*asked, &exposed] {
        sidecar.get("/v1/discover").await.error(401, "token_required");
        sidecar.call("a", json!({})).await.error(401, "token_required");
        sidecar.with_token(&mesh.token("a").await).get("/v1/discover").await.ok();
        for open in ["/healthz", "/readyz", "/metrics", "/openapi.json"] {
            sidecar.get(open).await.is(200);
        }
    }
}

#[tokio::test]
async fn web_pages_need_a_token() {
    let (mesh, near, _far) = Mesh::pair().await;
    let token = mesh.token("a").await;

    for (name, value) in [
        ("origin", "https://page.example"),
        ("origin", "null"),
        ("origin", "http://127.0.0.1:1"),
        ("host", "page.example"),
        ("sec-fetch-site", "cross-site"),
    ] {
        let page = near.with_header(name, value);
        page.get("/v1/agents").await.error(403, "origin_not_allowed");
        page.get("/metrics").await.error(403, "origin_not_allowed");
        page.get("/healthz").await.ok();
        page.with_token(&token).get("/v1/agents").await.ok();
    }
    near.with_header("origin", &near.url).get("/v1/agents").await.ok();
    near.with_header("host", "localhost:9501").get("/v1/agents").await.ok();
}

/// The addresses are from the range for documentation, and are only registered, never called.
#[tokio::test]
async fn endpoints_must_be_loopback_unless_listed() {
    let mesh = Mesh::start().await;
    let (strict, lenient) = (mesh.sidecar().await, mesh.sidecar_with(&["--allow-endpoint", "192.0.2.0/24"]).await);
    let (agent, remote) = (Agent::echo().await, "http://192.0.2.7/msg");

    for fields in [
        json!({"endpoint": remote}),
        json!({"health": remote}),
        json!({"capabilities": [{"name": "x", "endpoint": remote}]}),
    ] {
        strict.try_register("a", &agent, fields).await.error_mentioning(
            403,
            "endpoint_not_allowed",
            "--allow-endpoint",
        );
    }
    strict.try_register("a", &agent, json!({"endpoint": "file:///etc/hosts"})).await.error(400, "bad_manifest");
    lenient.register("a", &agent, json!({"endpoint": remote})).await;
    lenient
        .try_register("b", &agent, json!({"endpoint": "http://198.51.100.1/"}))
        .await
        .error(403, "endpoint_not_allowed");
}

#[tokio::test]
async fn redirects_and_proxy_variables_are_ignored() {
    let mesh = Mesh::start().await;
    let elsewhere = Agent::echo().await;
    let mut command = mesh.command(&["up", "--nats", &mesh.nats.url()]);
    command.envs(["http_proxy", "HTTP_PROXY", "ALL_PROXY"].map(|name| (name, elsewhere.endpoint())));
    let sidecar = Sidecar::start(command).await;
    let location = elsewhere.endpoint();
    let agent = Agent::start(move |_| std::future::ready(axum::response::Redirect::temporary(&location))).await;
    sidecar.register("a", &agent, json!({})).await;

    assert_eq!(sidecar.call("a", json!({})).await.error(502, "agent_error")["agent_status"], 307);
    assert_eq!(elsewhere.most_at_once(), 0);
}

#[tokio::test]
async fn an_alias_that_came_first_is_evicted_and_protection_outlives_the_brokers_data() {
    let (mut mesh, near, _far) = Mesh::pair().await;
    let agent = near.echo("alias").await;
    mesh.write(
        "m.json",
        json!({"name": "vault", "endpoint": agent.endpoint(), "allow_scope": {"callers": []}}).to_string(),
    );
    let _owner = mesh.sidecar_with(&["--manifest", "m.json"]).await;
    near.until_providers("work", 0).await;
    near.call("alias", json!({})).await.error(404, "agent_not_found");

    mesh.nats.erase_store();
    mesh.nats.restart().await;
    let fresh = mesh.sidecar().await;
    fresh.until_live_instances("vault", 1).await;
    fresh.try_register("vault", &Agent::echo().await, json!({})).await.error(401, "token_required");
}
