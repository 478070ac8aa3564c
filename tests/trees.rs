//! One deadline, one budget and one cancel for a whole call tree.

use crate::support::*;

/// A reentrant agent that calls itself `fan` times for each call, in the payload's `mode`, after `sleep` seconds.
async fn multiplier(sidecar: &Caller) -> Agent {
    let caller = sidecar.clone();
    let agent = Agent::start(move |request: Received| {
        let (caller, order) = (caller.with_header("reach-context", request.header("reach-context")), request.json());
        async move {
            sleep(seconds(order["sleep"].as_f64().unwrap_or(0.0))).await;
            let call = json!({"target": "many", "mode": order["mode"], "payload": order});
            join_all((0..order["fan"].as_u64().unwrap()).map(|_| caller.route(call.clone()))).await;
        }
    })
    .await;
    sidecar.register("many", &agent, json!({"reentrant": true, "max_concurrency": 2000})).await;
    agent
}

#[tokio::test]
async fn a_tree_in_which_every_agent_calls_five_more_stops_at_its_budget() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agents = [multiplier(&near).await, multiplier(&far).await];
    let runs = || agents.iter().map(Agent::runs).sum::<usize>();

    let reply =
        near.route(json!({"target": "many", "max_calls": 40, "payload": {"fan": 5, "mode": "sync"}})).await.ok();

    assert_eq!(runs(), 40);
    let tree = far.get(&format!("/v1/traces/{}", reply["trace_id"].as_str().unwrap())).await.ok();
    let outcomes = |wanted| tree["calls"].as_array().unwrap().iter().filter(|call| call["outcome"] == wanted).count();
    assert_eq!((outcomes("ok"), outcomes("call_budget_spent")), (40, 1 + 40 * 5 - 40));

    near.submit(json!({"target": "many", "max_hops": 30, "payload": {"fan": 5, "mode": "async"}})).await;
    until("the default budget is spent", async || runs() >= 40 + 1000).await;
    join_all(agents.iter().map(Agent::until_idle)).await;
    assert_eq!(runs(), 40 + 1000);
}

#[tokio::test]
async fn a_budget_holds_when_the_chain_travels_in_fields() {
    let (_mesh, near, far) = Mesh::pair().await;
    let _agent = far.echo("worker").await;
    let nested = json!({"target": "worker", "trace_id": "by-hand", "hops": 1, "max_calls": 3});

    near.route(nested.clone()).await.ok();
    far.route(nested.clone()).await.ok();
    near.route(nested).await.error_mentioning(508, "call_budget_spent", "3 calls");
}

#[tokio::test]
async fn a_nested_call_waits_no_longer_than_its_parent_has_left() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (parent, child) = (far.echo("parent").await, near.echo("child").await);

    for (runs, limit) in [(1, json!({"timeout": 1.5})), (2, json!({"mode": "async", "run_timeout": 1.5}))] {
        let (_, ()) =
            tokio::join!(near.route(with(json!({"target": "parent", "payload": {"sleep": 600}}), limit)), async {
                parent.until_runs(runs).await;
                let inside = far.with_header("reach-context", parent.last().header("reach-context"));
                let nested = inside.route(json!({"target": "child", "timeout": 80, "payload": {"sleep": 600}})).await;
                nested.error(504, "deadline_exceeded");
                assert!(nested.took < seconds(20.0));
                sleep(seconds(0.05)).await;
                assert_eq!(inside.call("child", json!({})).await.error(504, "deadline_exceeded")["delivered"], "no");
            });
        assert_eq!(child.runs(), runs);
    }

    // A keyed child goes on, but the deadline still holds for what it calls.
    near.submit(json!({"target": "parent", "run_timeout": 1.5, "payload": {"sleep": 600}})).await;
    parent.until_runs(3).await;
    let inside = |agent: &Agent| far.with_header("reach-context", agent.last().header("reach-context"));
    inside(&parent)
        .route(json!({"target": "child", "request_id": "k", "payload": {"sleep": 600}}))
        .await
        .error(504, "deadline_exceeded");
    let _last = far.echo("last").await;
    inside(&child).call("last", json!({})).await.error(504, "deadline_exceeded");
}

#[tokio::test]
async fn a_cancel_reaches_everything_below_and_nothing_new_starts() {
    let (mesh, near, far) = Mesh::pair().await;
    let (root, worker, away) = (far.echo("root").await, near.echo("worker").await, far.echo("away").await);
    far.delete("/v1/agents/away").await.is(204);
    let (owner, stranger) =
        (near.with_token(&mesh.token("owner").await), near.with_token(&mesh.token("stranger").await));
    let (forever, bystander) =
        (json!({"sleep": 600}), near.submit(json!({"target": "worker", "payload": {"sleep": 600}})).await);

    let (outer, ()) =
        tokio::join!(owner.route(json!({"target": "root", "trace_id": "tree/1", "payload": forever})), async {
            root.until_runs(1).await;
            let inside = far.with_header("reach-context", root.last().header("reach-context"));
            let tasks = [
                inside.submit(json!({"target": "worker", "payload": forever})).await,
                inside.submit(json!({"target": "away"})).await,
            ];
            let (plain, keyed, ()) = tokio::join!(
                inside.call("worker", forever.clone()),
                inside.route(json!({"target": "worker", "request_id": "k", "payload": forever})),
                async {
                    worker.until_runs(4).await;
                    for outsider in [&stranger, &*near] {
                        outsider.post("/v1/traces/tree%2F1/cancel", "").await.error(404, "not_found");
                    }
                    assert_eq!(owner.post("/v1/traces/tree%2F1/cancel", "").await.ok()["cancelled"], true);
                }
            );
            for stopped in [
                plain,
                keyed,
                inside.call("worker", json!({})).await,
                inside.route(json!({"target": "worker", "mode": "async"})).await,
            ] {
                stopped.error(409, "cancelled");
            }
            for task in &tasks {
                assert_eq!(far.task(task).await["status"], "cancelled");
            }
        });

    outer.error(409, "cancelled");
    root.until_idle().await;
    assert_eq!((worker.runs(), away.runs(), &near.task(&bystander).await["status"]), (4, 0, &json!("running")));
}

#[tokio::test]
async fn a_growing_tree_of_tasks_stops_growing_when_it_is_cancelled() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = multiplier(&far).await;
    near.submit(json!({"target": "many", "trace_id": "t", "max_hops": 30, "max_calls": 1_000_000, "payload": {"fan": 2, "mode": "async", "sleep": 0.4}})).await;
    agent.until_runs(7).await;

    mesh.reach(&["trace", "t", "--cancel"]).await.ok();

    until("nothing is left to run", async || !mesh.reach(&["trace", "t", "--json"]).await.ok().contains("\"running\""))
        .await;
    agent.until_idle().await;
    let runs = agent.runs();
    sleep(seconds(1.0)).await;
    assert_eq!(agent.runs(), runs);
}

#[tokio::test]
async fn a_caller_without_a_token_cannot_claim_a_trace_id_from_one_with() {
    let (mesh, near, far) = Mesh::pair().await;
    let (_agent, ann, call) = (
        far.echo("worker").await,
        near.with_token(&mesh.token("ann").await),
        json!({"target": "worker", "trace_id": "nightly"}),
    );
    far.route(call.clone()).await.ok();
    far.post("/v1/traces/nightly/cancel", "").await.ok();

    far.route(call.clone()).await.error(409, "cancelled");
    ann.route(call).await.ok();
    ann.get("/v1/traces/nightly").await.ok();
    let own = near.get("/v1/traces/nightly").await.ok();
    assert!(own["calls"].as_array().unwrap().iter().all(|call| call["sender"] == "anonymous"), "{own}");
}
