//! Schemas, concurrency and rate limits.

use crate::support::*;

fn adder() -> Value {
    let schema = json!({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "number"}}});
    json!({"capabilities": [{"name": "add", "input_schema": schema}, "chat"]})
}

#[tokio::test]
async fn a_payload_is_checked_before_the_agent_is_called() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("adder", &agent, adder()).await;

    near.route(json!({"capability": "add", "payload": {"a": "one"}})).await.error_mentioning(
        422,
        "payload_invalid",
        "/a",
    );
    far.route(json!({"capability": "add", "payload": {}})).await.error_mentioning(422, "payload_invalid", "required");
    near.post("/v1/call?capability=add", "a=1").await.error_mentioning(422, "payload_invalid", "not JSON");
    near.post("/v1/call?capability=add", r#"{"a": "x", "a": 1}"#).await.error_mentioning(
        422,
        "payload_invalid",
        "twice",
    );
    assert_eq!(agent.runs(), 0);
    near.route(json!({"capability": "add", "payload": {"a": 1}})).await.ok();
}

#[tokio::test]
async fn another_capability_is_no_way_around_a_rule() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("adder", &agent, adder()).await;

    near.call("adder", json!({})).await.error_mentioning(400, "capability_required", "add, chat");
    near.call("adder", json!({"task": "add"})).await.error(422, "payload_invalid");
    for body in [r#"{"task": "add"}"#, r#"{"task": "chat", "task": "add"}"#, r#"{"t\u0061sk": "add"}"#] {
        near.post("/v1/call?capability=chat", body).await.error(403, "caller_not_allowed");
    }
    near.post("/v1/call?capability=chat", r#"{"x": NaN, "task": "add"}"#).await.error(422, "payload_invalid");
    assert_eq!(agent.runs(), 0);
}

#[tokio::test]
async fn a_schema_reaches_no_network_and_no_file() {
    let (mesh, _near, far) = Mesh::pair().await;
    let agent = Agent::start(async |_| "{}").await;
    mesh.write("any.json", "{}");

    for target in [agent.endpoint(), format!("file://{}", mesh.path("any.json").display())] {
        let manifest = json!({"capabilities": [{"name": "x", "input_schema": {"$ref": target}}]});
        far.try_register("a", &agent, manifest).await.error_mentioning(400, "bad_manifest", "$ref");
    }
    assert_eq!(agent.most_at_once(), 0);
    let nonsense = json!({"capabilities": [{"name": "x", "input_schema": {"type": "numbr"}}]});
    far.try_register("a", &agent, nonsense).await.error_mentioning(400, "bad_manifest", "input_schema");
}

#[tokio::test]
async fn calls_beyond_max_concurrency_wait_their_turn() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("narrow", &agent, json!({"max_concurrency": 2})).await;

    let calls =
        join_all([&near, &far].repeat(6).into_iter().map(|sidecar| sidecar.call("narrow", json!({"sleep": 0.1}))));
    let (answers, _) = tokio::join!(calls, async {
        agent.until_runs(2).await;
        far.register("narrow", &agent, json!({"max_concurrency": 2})).await
    });

    answers.iter().for_each(|answer| drop(answer.ok()));
    assert_eq!(agent.most_at_once(), 2);
}

#[tokio::test]
async fn the_line_is_bounded_and_those_who_time_out_in_it_were_not_delivered() {
    allow_open_files(4096);
    let (_mesh, _near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("narrow", &agent, json!({"max_concurrency": 1})).await;
    let hold = || {
        let caller = Caller::clone(&far);
        tokio::spawn(async move { caller.call("narrow", json!({"sleep": 600})).await })
    };

    let mut held = vec![hold()];
    agent.until_runs(1).await;
    let error = far.route(json!({"target": "narrow", "timeout": 0.2})).await.error(504, "deadline_exceeded");
    assert_eq!((&error["delivered"], &error["retryable"]), (&json!("no"), &json!(true)));

    held.extend((0..1024).map(|_| hold()));
    until("the line is full", async || far.metric("reach_deliveries_in_flight", &[]).await == 1025.0).await;
    let refused = far.call("narrow", json!({})).await;
    refused.error(429, "overloaded");
    assert_eq!((refused.header("retry-after"), agent.runs()), (Some("1"), 1));
    held.iter().for_each(tokio::task::JoinHandle::abort);
}

#[tokio::test]
async fn a_rate_limit_counts_each_caller_and_a_busy_provider_is_passed_over() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.with_token(&mesh.token("limited").await)
        .register("limited", &agent, json!({"allow_scope": {"rate_limit": "2/hour"}}))
        .await;
    let (one, other) = (near.with_token(&mesh.token("one").await), near.with_token(&mesh.token("other").await));

    for caller in [&one, &one, &other, &near, &near] {
        caller.call("limited", json!({})).await.ok();
    }
    let refused = one.call("limited", json!({})).await;
    refused.error_mentioning(429, "rate_limited", "2/hour");
    assert!(refused.header("retry-after").unwrap().parse::<u32>().unwrap() > 1000);
    near.route(json!({"target": "limited", "sender": "a-new-name"})).await.error(429, "rate_limited");

    let spare = Agent::echo().await;
    near.with_token(&mesh.token("spare").await).register("spare", &spare, json!({})).await;
    for _ in 0..10 {
        assert_eq!(one.route(json!({"capability": "work"})).await.ok()["agent"], "spare");
    }
}
