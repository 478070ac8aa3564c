//! Async calls, and what can be done with a task.

use crate::{chains, support::*};

#[tokio::test]
async fn a_task_is_stored_run_and_collected_with_its_digits() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;
    let payload = r#"{"sleep": 0.3, "a": 1223372036854775811, "b": 123456789012345678901234567890, "c": 1.0}"#;

    let accepted = near
        .post("/v1/route", format!(r#"{{"capability": "work", "mode": "async", "payload": {payload}}}"#))
        .await
        .is(202)
        .json();

    assert_eq!((&accepted["type"], &accepted["status"]), (&json!("task"), &json!("queued")));
    let path = format!("/v1/tasks/{}", accepted["task_id"].as_str().unwrap());
    agent.until_runs(1).await;
    assert_eq!(far.get(&path).await.ok()["status"], "running");
    let done = near.get(&format!("{path}?wait=30")).await;
    assert_mentions(&done.text(), payload);
    assert_eq!(
        (&done.ok()["status"], &done.ok()["attempts"], &done.ok()["agent"]),
        (&json!("succeeded"), &json!(1), &json!("worker"))
    );

    let raw = near.post("/v1/call?target=worker&mode=async", r#"{"status": 400}"#).await.is(202).json();
    let failed = near.settled(&raw["task_id"]).await;
    assert_eq!((&failed["status"], &failed["error"]["agent_reply"]), (&json!("failed"), &json!({"status": 400})));
    assert_eq!(agent.runs(), 2);
}

#[tokio::test]
async fn what_would_refuse_a_task_refuses_its_submission() {
    let (mesh, near, far) = Mesh::pair().await;
    let (agent, relay) = (Agent::echo().await, chains::relay(&far, "relay", chains::context_only, json!({})).await);
    let rules = json!({"capabilities": [{"name": "add", "input_schema": {"type": "array"}}], "allow_scope": {"callers": ["friend"]}});
    far.with_token(&mesh.token("vault").await).register("vault", &agent, rules).await;
    let friend = near.with_token(&mesh.token("friend").await);
    let later = |call| with(call, json!({"mode": "async"}));

    near.route(later(json!({"target": "vault", "payload": []}))).await.error(403, "caller_not_allowed");
    friend.route(later(json!({"target": "vault", "payload": {}}))).await.error(422, "payload_invalid");
    near.route(later(json!({"target": "nobody"}))).await.error(404, "agent_not_found");
    near.route(later(json!({"target": "relay", "expires_in": "8d"}))).await.error_mentioning(
        400,
        "bad_request",
        "7 days",
    );
    near.route(later(json!({"target": "relay", "callback": true}))).await.error_mentioning(
        400,
        "bad_request",
        "sender",
    );

    let looping = near.submit(json!({"sender": "relay2", "target": "relay", "payload": {"then": ["relay"]}})).await;
    assert_eq!(near.settled(&looping).await["reply"]["chain"], json!(["relay2", "relay", "relay"]));
    let inside = far.with_header("reach-context", relay.last().header("reach-context"));
    inside.route(later(json!({"target": "relay"}))).await.error(508, "loop_detected");
    assert_eq!(agent.runs(), 0);
}

#[tokio::test]
async fn rules_that_change_while_a_task_waits_still_hold() {
    let (mesh, near, far) = Mesh::pair().await;
    let (agent, owner) = (Agent::echo().await, far.with_token(&mesh.token("vault").await));
    owner.register("vault", &agent, json!({})).await;
    owner.delete("/v1/agents/vault").await.is(204);
    let call = json!({"target": "vault", "request_id": "k"});
    let task = near.submit(call.clone()).await;

    owner.register("vault", &agent, json!({"allow_scope": {"callers": []}})).await;
    assert_eq!((&near.settled(&task).await["error"]["code"], agent.runs()), (&json!("caller_not_allowed"), 0));

    // Nothing was delivered, so the key is still good.
    owner.register("vault", &agent, json!({})).await;
    near.route(call).await.ok();
}

#[tokio::test]
async fn a_task_waits_for_an_agent_whose_lease_has_expired_until_it_expires_itself() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (agent, sender) = (Agent::echo().await, near.echo("sender").await);
    far.register("away", &agent, json!({"ttl": 1, "capabilities": ["rare"]})).await;
    near.until_providers("rare", 0).await;

    let patient = [near.submit(json!({"target": "away"})).await, near.submit(json!({"capability": "rare"})).await];
    near.submit(json!({"target": "away", "sender": "sender", "expires_in": 0.5, "callback": true})).await;

    // Nobody asks for the third, so only the sweep can have expired it.
    sender.until_runs(1).await;
    assert_eq!(
        (&sender.last().json()["error"]["code"], &sender.last().json()["error"]["delivered"]),
        (&json!("deadline_exceeded"), &json!("no"))
    );
    until("the queue is counted", async || far.metric("reach_task_queue_depth", &["away"]).await == 2.0).await;
    until("it has an age", async || far.metric("reach_task_queue_oldest_age_seconds", &[]).await >= 1.0).await;

    far.register("away", &agent, json!({"capabilities": ["rare"]})).await;
    for task in &patient {
        assert_eq!(near.settled(task).await["status"], "succeeded");
    }
    until("the queue is empty", async || far.metric("reach_task_queue_depth", &[]).await == 0.0).await;
    assert_eq!(agent.runs(), 2);
}

#[tokio::test]
async fn a_call_by_capability_moves_on_and_forgetting_an_agent_fails_the_rest() {
    let (mesh, near, far) = Mesh::pair().await;
    let mut doomed = mesh.sidecar().await;
    let first = doomed.echo("first").await;
    near.until_providers("work", 1).await;
    doomed.process.kill();
    let (mobile, pinned) =
        (near.submit(json!({"capability": "work"})).await, near.submit(json!({"target": "first"})).await);

    let _second = far.echo("second").await;
    assert_eq!(near.settled(&mobile).await["agent"], "second");

    near.delete("/v1/agents/first?forget=true").await.is(204);
    assert_eq!((&near.task(&pinned).await["error"]["code"], first.runs()), (&json!("agent_not_found"), 0));
}

#[tokio::test]
async fn slow_tasks_are_shared_by_instances_with_one_slot_each() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agents = [Agent::echo().await, Agent::echo().await];
    for (sidecar, agent) in [&near, &far].iter().zip(&agents) {
        sidecar.register("worker", agent, json!({"max_concurrency": 1})).await;
    }

    let tasks = join_all((0..10).map(|_| near.submit(json!({"target": "worker", "payload": {"sleep": 0.4}})))).await;
    join_all(tasks.iter().map(|task| near.settled(task))).await;

    assert!(
        agents.iter().all(|agent| (4..=6).contains(&agent.runs()) && agent.most_at_once() == 1),
        "{}",
        agents[0].runs()
    );
}

#[tokio::test]
async fn tasks_wait_for_a_rate_limit() {
    let (mesh, near, far) = Mesh::pair().await;
    let (agent, started) = (Agent::echo().await, Instant::now());
    far.with_token(&mesh.token("worker").await)
        .register("worker", &agent, json!({"allow_scope": {"rate_limit": "2/s"}}))
        .await;

    for task in join_all((0..5).map(|_| near.submit(json!({"target": "worker"})))).await {
        assert_eq!(near.settled(&task).await["attempts"], 1);
    }
    assert!(started.elapsed() >= seconds(1.4));
}

#[tokio::test]
async fn a_callback_reaches_its_sender_past_allow_list_loop_rule_and_downtime() {
    let (mesh, near, far) = Mesh::pair().await;
    let (worker, mut boss) = (far.echo("worker").await, Agent::echo().await);
    let caller = near.with_token(&mesh.token("boss").await);
    caller.register("boss", &boss, json!({"allow_scope": {"callers": []}})).await;
    boss.crash().await;

    let task = caller.submit(json!({"target": "worker", "callback": true, "payload": [1]})).await;
    caller.settled(&task).await;
    boss.listen().await;

    boss.until_runs(1).await;
    let result = boss.last();
    assert_eq!((result.header("reach-kind"), result.header("reach-sender")), ("result", "worker"));
    assert_eq!((&result.json()["task_id"], &result.json()["reply"]), (&task, &json!([1])));

    caller.route(json!({"target": "worker", "callback": true, "request_id": "sync"})).await.ok();
    boss.until_runs(2).await;
    assert_eq!(worker.runs(), 2);
}

#[tokio::test]
async fn cancel_stops_a_task_and_retry_runs_it_again() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = Agent::start(async |request: Received| {
        sleep(seconds(if request.header("reach-attempt") == "1" { 600.0 } else { 0.0 })).await;
        "done"
    })
    .await;
    far.register("worker", &agent, json!({"max_concurrency": 1})).await;
    let running = near.submit(json!({"target": "worker"})).await;
    agent.until_runs(1).await;
    let queued = near.submit(json!({"target": "worker"})).await;
    let act = async |action: &str, task: &Value| mesh.reach(&["task", action, task.as_str().unwrap(), "--json"]).await;

    let (seen_by_watchers, ()) = tokio::join!(join_all([near.settled(&running), far.settled(&running)]), async {
        for task in [&queued, &running] {
            assert_eq!(act("cancel", task).await.json()["status"], "cancelled");
        }
    });
    assert!(seen_by_watchers.iter().all(|task| task["error"]["type"] == "error.cancelled"));
    agent.until_idle().await;
    assert!(!act("wait", &running).await.succeeded);

    act("retry", &running).await.ok();
    let done = act("wait", &running).await.json();
    assert_eq!((&done["reply"], &done["attempts"], agent.runs()), (&json!("done"), &json!(2), 2));
    assert_eq!(act("cancel", &running).await.json()["status"], "succeeded");
    assert_mentions(&act("retry", &running).await.failure(), "has succeeded");
}

#[tokio::test]
async fn a_run_that_times_out_is_not_retried() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("worker", &agent, json!({"run_timeout": 0.3})).await;

    let task = near.settled(&near.submit(json!({"target": "worker", "payload": {"sleep": 600}})).await).await;

    assert_eq!((&task["error"]["code"], &task["attempts"]), (&json!("deadline_exceeded"), &json!(1)));
    agent.until_idle().await;
    let longer = near.submit(json!({"target": "worker", "run_timeout": 30, "payload": {"sleep": 0.5}})).await;
    assert_eq!((&near.settled(&longer).await["status"], agent.runs()), (&json!("succeeded"), 2));
}

#[tokio::test]
async fn a_task_is_seen_by_its_owner_its_target_and_operators() {
    let (mesh, near, far) = Mesh::pair().await;
    let [owner, target, stranger, operator] =
        join_all(["owner", "worker", "stranger", "--operator"].map(|name| mesh.token(name))).await.try_into().unwrap();
    let agent = Agent::echo().await;
    far.with_token(&target).register("worker", &agent, json!({})).await;
    let task = near.with_token(&owner).submit(json!({"target": "worker", "request_id": "mine"})).await;
    let path = format!("/v1/tasks/{}", task.as_str().unwrap());

    for (token, may_read, may_cancel) in
        [(&stranger, 404, 404), (&target, 200, 404), (&owner, 200, 200), (&operator, 200, 200)]
    {
        far.with_token(token).get(&path).await.is(may_read);
        far.with_token(token).post(&format!("{path}/cancel"), "").await.is(may_cancel);
    }
    near.get(&path).await.error(404, "not_found");
    near.get("/v1/tasks").await.error(401, "token_required");
    for (token, query, count) in
        [(&stranger, "", 0), (&stranger, "request_id=mine&sender=owner", 0), (&owner, "request_id=mine", 1)]
    {
        assert_eq!(
            near.with_token(token).get(&format!("/v1/tasks?{query}")).await.ok()["tasks"].as_array().unwrap().len(),
            count
        );
    }
}

#[tokio::test]
async fn lists_come_in_pages_by_status() {
    let (mesh, near, far) = Mesh::pair().await;
    let (_worker, _away) = (far.echo("worker").await, far.echo("away").await);
    far.delete("/v1/agents/away").await.is(204);
    let (ann, bob) = (far.with_token(&mesh.token("ann").await), near.with_token(&mesh.token("bob").await));
    let mut expected = std::collections::HashMap::<_, Vec<_>>::new();
    for number in 0..30 {
        let (status, call) = match number % 10 {
            0 => ("failed", json!({"target": "worker", "payload": {"status": 500}})),
            1..=3 => ("queued", json!({"target": "away"})),
            _ => ("succeeded", json!({"target": "worker"})),
        };
        let (task, _) = tokio::join!(ann.submit(call.clone()), bob.submit(call));
        if status != "queued" {
            ann.settled(&task).await;
        }
        expected.entry(status).or_default().push(task);
    }
    let listed = async |filter: &str| {
        let (mut ids, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = ann.get(&format!("/v1/tasks?limit=4{filter}{cursor}")).await.ok();
            assert!(page["tasks"].as_array().unwrap().len() <= 4);
            ids.extend(page["tasks"].as_array().unwrap().iter().map(|task| task["task_id"].clone()));
            let Some(next) = page["next_cursor"].as_str() else { return ids };
            cursor = format!("&cursor={next}");
        }
    };

    until("all are listed", async || listed("").await.len() == 30).await;
    assert_eq!(listed("&status=queued").await, expected["queued"]);
    for status in ["failed", "succeeded"] {
        assert!(listed(&format!("&status={status}")).await.iter().rev().eq(&expected[status]), "{status}");
    }
    assert_eq!(mesh.reach(&["task", "list", "--status", "failed"]).await.ok().lines().count(), 1 + 6);
    let task = mesh.reach(&["call", "worker", "hello", "--async"]).await.ok();
    assert_eq!(mesh.reach(&["task", "wait", &task]).await.ok(), "hello");
    assert_mentions(&mesh.reach(&["task", "show", &task]).await.ok(), "succeeded");
}

#[tokio::test]
async fn a_sender_hears_of_an_expiry_behind_a_busy_agent_and_of_a_cancelled_tree() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (agent, sender) = (Agent::echo().await, near.echo("sender").await);
    far.register("worker", &agent, json!({"max_concurrency": 1})).await;
    let call = json!({"target": "worker", "sender": "sender", "callback": true, "payload": {"sleep": 600}});
    near.submit(with(call.clone(), json!({"trace_id": "t"}))).await;
    agent.until_runs(1).await;

    near.submit(with(call, json!({"expires_in": 0.5}))).await;
    sender.until_runs(1).await;
    assert_eq!(sender.last().json()["error"]["code"], "deadline_exceeded");

    near.post("/v1/traces/t/cancel", "").await.ok();
    sender.until_runs(2).await;
    assert_eq!(sender.last().json()["status"], "cancelled");
}
