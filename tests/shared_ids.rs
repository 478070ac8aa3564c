//! Names that two callers can both choose: trace ids, capabilities and the ids of agents.

use crate::support::*;

async fn ann_and_bob(lab: &Lab) -> (Caller, Caller) {
    let (ann, bob) = tokio::join!(lab.mesh.token("ann"), lab.mesh.token("bob"));
    (lab.with_token(&ann), lab.with_token(&bob))
}

fn senders(trace: &Value) -> Vec<&str> {
    trace["calls"].as_array().unwrap().iter().map(|call| call["sender"].as_str().unwrap()).collect()
}

#[tokio::test]
async fn callers_who_choose_one_trace_id_or_traceparent_each_have_their_own_trace() {
    let lab = Lab::start().await;
    let ((ann, bob), _agent) = (ann_and_bob(&lab).await, lab.sidecar.echo("a").await);
    let in_header = "ab".repeat(16);
    for (id, fields) in [("1", json!({"trace_id": "1"})), (&in_header, json!({}))] {
        let slow = with(json!({"target": "a", "payload": {"sleep": 60}}), fields.clone());
        let linked =
            |caller: &Caller| caller.with_header("traceparent", &format!("00-{in_header}-{}-01", "cd".repeat(8)));
        let mut tasks = Vec::new();
        for caller in [&ann, &bob, &lab.sidecar] {
            tasks.push(linked(caller).submit(slow.clone()).await);
        }
        let path = format!("/v1/traces/{id}");
        assert_eq!(senders(&bob.get(&path).await.ok()), ["bob"]);
        bob.get(&format!("{path}?sender=ann")).await.error(404, "not_found");
        lab.get(&path).await.error_mentioning(400, "bad_request", "ann, anonymous, bob");
        lab.post(&format!("{path}/cancel"), "").await.error(400, "bad_request");

        assert_eq!(senders(&ann.post(&format!("{path}/cancel"), "").await.ok()), ["ann"]);
        lab.sidecar.post(&format!("{path}/cancel"), "").await.ok();
        assert_eq!(ann.settled(&tasks[0]).await["status"], "cancelled");
        assert_eq!(lab.settled(&tasks[2]).await["status"], "cancelled");
        linked(&bob).route(with(json!({"target": "a"}), fields)).await.ok();
        assert_eq!(bob.get(&path).await.ok()["cancelled"], false);
        assert_eq!(bob.task(&tasks[1]).await["status"], "running");

        lab.post(&format!("{path}/cancel?sender=bob"), "").await.ok();
        assert_eq!(bob.settled(&tasks[1]).await["status"], "cancelled");
    }
}

#[tokio::test]
async fn one_callers_chain_in_fields_does_not_spend_anothers_budget() {
    let lab = Lab::start().await;
    let ((ann, bob), _agent) = (ann_and_bob(&lab).await, lab.sidecar.echo("a").await);
    let nested = json!({"target": "a", "trace_id": "1", "hops": 1, "max_calls": 2});
    bob.route(nested.clone()).await.ok();
    assert_eq!(bob.route(nested.clone()).await.json()["code"], "call_budget_spent");
    ann.route(nested).await.ok();
}

#[tokio::test]
async fn an_agent_that_goes_on_with_a_span_of_its_own_stays_in_its_callers_trace() {
    let lab = Lab::start().await;
    let ((ann, bob), last) = (ann_and_bob(&lab).await, lab.sidecar.echo("last").await);
    let onward = bob.clone();
    let middle = Agent::start(move |call| {
        let parent = format!("{}-{}-01", &call.header("traceparent")[..35], "ef".repeat(8));
        let caller = onward.with_header("traceparent", &parent);
        async move { caller.call("last", json!({"sleep": 60})).await.text() }
    })
    .await;
    bob.register("bob", &middle, json!({})).await;
    let task = ann.submit(json!({"target": "bob"})).await;
    last.until_runs(1).await;

    let path = format!("/v1/traces/{}", ann.task(&task).await["trace_id"].as_str().unwrap());
    assert_eq!(senders(&ann.get(&path).await.ok()), ["ann", "bob"]);
    bob.get(&path).await.error(404, "not_found");
    ann.post(&format!("{path}/cancel"), "").await.ok();
    last.until_idle().await;
}

#[tokio::test]
async fn a_capability_of_a_protected_agent_never_goes_to_one_without_a_token() {
    let lab = Lab::start().await;
    let ((ann, bob), own, squatter) = (ann_and_bob(&lab).await, Agent::echo().await, Agent::echo().await);
    lab.sidecar.register("work", &squatter, json!({})).await;
    lab.sidecar.delete("/v1/agents/work").await.is(204);
    let queued_before = ann.submit(json!({"capability": "work"})).await;
    bob.register("bob", &own, json!({"restart_grace": 0.2})).await;
    lab.sidecar.register("work", &squatter, json!({})).await;

    assert_eq!(ann.settled(&queued_before).await["agent"], "bob");
    for _ in 0..20 {
        assert_eq!(ann.route(json!({"capability": "work"})).await.ok()["agent"], "bob");
    }
    assert_eq!(ann.providers("work").await, ["bob"]);
    assert_eq!(lab.mesh.reach(&["call", "work", "--json"]).await.json()["agent"], "bob");

    bob.delete("/v1/agents/bob").await.is(204);
    until("its lease has ended", async || ann.get("/v1/agents/bob").await.status != 200).await;
    assert_mentions(&ann.route(json!({"capability": "work"})).await.text(), "A protected agent has offered it");
    let queued_after = ann.submit(json!({"capability": "work"})).await;
    assert_eq!((&ann.task(&queued_after).await["agent"], squatter.runs()), (&json!("bob"), 0));
    ann.call("work", json!(1)).await.ok();
}

#[tokio::test]
async fn providers_limits_a_call_and_where_its_task_may_move() {
    let lab = Lab::start().await;
    let (_first, stranger) = (lab.sidecar.echo("team-1").await, lab.sidecar.echo("other").await);
    for _ in 0..10 {
        assert_eq!(lab.route(json!({"capability": "work", "providers": ["team-*"]})).await.ok()["agent"], "team-1");
        assert_eq!(
            lab.post("/v1/call?capability=work&providers=x,team-1", "").await.header("reach-agent"),
            Some("team-1")
        );
    }
    assert_eq!(lab.mesh.reach(&["call", "work", "--providers", "team-*", "--json"]).await.json()["agent"], "team-1");
    assert_eq!(lab.route(json!({"capability": "work", "providers": ["x"]})).await.json()["code"], "no_provider");
    for bad in [json!({"providers": []}), json!({"providers": ["a b"]}), json!({"providers": "x", "target": "other"})] {
        lab.route(with(json!({"capability": "work"}), bad)).await.error(400, "bad_request");
    }

    lab.sidecar.delete("/v1/agents/team-1").await.is(204);
    let task = lab.submit(json!({"capability": "work", "providers": "team-*"})).await;
    sleep(seconds(2.0)).await;
    let _second = lab.sidecar.echo("team-2").await;
    assert_eq!((&lab.settled(&task).await["agent"], stranger.runs()), (&json!("team-2"), 0));
}

#[tokio::test]
async fn an_instance_without_a_token_is_out_once_its_id_has_one_and_the_tasks_wait_for_the_owner() {
    let (mesh, near, far) = Mesh::pair().await;
    let squatter = far.echo("a").await;
    near.call("a", json!(1)).await.ok();
    let owner = far.with_token(&mesh.token("a").await);

    for caller in [&near, &far] {
        assert_ne!(caller.route(json!({"target": "a", "timeout": 0.3})).await.status, 200);
        assert!(caller.providers("work").await.is_empty());
    }
    let (task, own) = (near.submit(json!({"target": "a"})).await, Agent::echo().await);
    owner.register("a", &own, json!({})).await;
    assert_eq!((&near.settled(&task).await["status"], squatter.runs()), (&json!("succeeded"), 1));
}

#[tokio::test]
async fn a_task_field_that_names_a_sibling_is_refused_only_by_that_siblings_rules() {
    let lab = Lab::start().await;
    let ((ann, bob), agent) = (ann_and_bob(&lab).await, Agent::echo().await);
    let capabilities = json!([
        "plan",
        {"name": "search", "callers": ["ann"]},
        {"name": "fetch", "input_schema": {"required": ["url"]}},
    ]);
    lab.register("a", &agent, json!({"capabilities": capabilities})).await;
    let plan = |payload| json!({"capability": "plan", "payload": payload});

    ann.route(plan(json!({"task": "search"}))).await.ok();
    assert_eq!(agent.last().header("reach-capability"), "plan");
    bob.route(plan(json!({"task": "search"}))).await.error(403, "caller_not_allowed");
    bob.route(plan(json!({"task": "fetch", "url": ""}))).await.ok();
    bob.route(plan(json!({"task": "fetch"}))).await.error_mentioning(403, "caller_not_allowed", "url");
}

#[tokio::test]
async fn naming_anothers_endpoint_fails_none_of_its_tasks() {
    let lab = Lab::start().await;
    let ((ann, bob), open) = (ann_and_bob(&lab).await, lab.sidecar.echo("open").await);
    lab.sidecar.delete("/v1/agents/open").await.is(204);
    let task = ann.submit(json!({"target": "open"})).await;

    bob.register("bob", &open, json!({})).await;
    sleep(seconds(2.0)).await;

    let _moved = lab.sidecar.echo("open").await;
    assert_eq!(ann.settled(&task).await["status"], "succeeded");
}
