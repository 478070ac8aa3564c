//! Measured ranking, ratings, and searching by text.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use http::StatusCode;

use crate::support::*;

async fn lasting(pause: f64) -> Agent {
    Agent::start(move |_| sleep(seconds(pause))).await
}

async fn work(caller: &Caller) -> Value {
    caller.route(json!({"capability": "work"})).await.json()
}

#[tokio::test]
async fn a_slow_provider_beats_one_that_fails_at_once_until_that_one_heals() {
    let (_mesh, near, far) = Mesh::pair().await;
    let is_healed = Arc::new(AtomicBool::new(false));
    let health = is_healed.clone();
    let flaky = Agent::start(move |_| {
        std::future::ready(if health.load(SeqCst) { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR })
    })
    .await;
    let slow = lasting(0.05).await;
    far.register("flaky", &flaky, json!({})).await;
    far.register("slow", &slow, json!({})).await;
    near.until_providers("work", 2).await;

    for _ in 0..40 {
        work(&near).await;
    }
    assert!((1..=3).contains(&flaky.runs()), "{}", flaky.runs());
    let found = near.get("/v1/discover?capability=work").await.ok();
    let (first, second) = (&found["agents"][0], &found["agents"][1]);
    assert_eq!(
        (&first["agent_id"], &first["stats"]["success_rate"], &second["stats"]["success_rate"]),
        (&json!("slow"), &json!(1.0), &json!(0.0))
    );
    assert!(first["stats"]["latency_ms"].as_f64() >= Some(50.0) && first["score"].as_f64() > second["score"].as_f64());

    is_healed.store(true, SeqCst);
    until("it gets most calls", async || {
        join_all((0..10).map(|_| work(&near))).await.iter().filter(|reply| reply["agent"] == "flaky").count() > 7
    })
    .await;
}

#[tokio::test]
async fn figures_are_shared_and_survive_restarts() {
    let (mesh, near, mut far) = Mesh::pair().await;
    let (quick, slow) = (far.echo("z-quick").await, lasting(0.3).await);
    far.register("a-slow", &slow, json!({})).await;
    for id in ["z-quick", "a-slow"].repeat(3) {
        near.call(id, json!({})).await.ok();
    }
    // Its caller's own fault, which must not count against it.
    near.call("z-quick", json!({"status": 422})).await.is(502);
    far.process.terminate().await;
    far.restart().await;

    let newcomer = mesh.sidecar().await;
    newcomer.until_providers("work", 2).await;
    assert_eq!(newcomer.providers("work").await, ["z-quick", "a-slow"]);
    for _ in 0..10 {
        assert_eq!(work(&newcomer).await["agent"], "z-quick");
    }
    let stats = newcomer.get("/v1/agents/z-quick").await.ok()["stats"].take();
    assert_eq!((&stats["calls"], &stats["success_rate"]), (&json!(quick.runs()), &json!(1.0)));
}

#[tokio::test]
async fn a_full_provider_gets_no_queue_while_another_is_idle() {
    let (mesh, near, far) = Mesh::pair().await;
    let (agents, other) = ([Agent::echo().await, Agent::echo().await], mesh.sidecar().await);
    for (id, agent) in ["best", "second"].iter().zip(&agents) {
        far.register(id, agent, json!({"max_concurrency": 1})).await;
        near.call(id, json!({"sleep": if *id == "best" { 0.1 } else { 0.3 }})).await.ok();
    }
    near.until_providers("work", 2).await;

    // Filled through a third sidecar, so that ours cannot know.
    tokio::select! {
        _ = other.call("best", json!({"sleep": 600})) => panic!("it ended"),
        () = async {
            agents[0].until_runs(2).await;
            for _ in 0..5 {
                assert_eq!(near.route(json!({"capability": "work", "timeout": 5, "payload": {"sleep": 0.3}})).await.ok()["agent"], "second");
            }
        } => {}
    }
}

#[tokio::test]
async fn a_burst_of_tasks_is_spread_by_capacity() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agents = [lasting(0.1).await, lasting(0.2).await];
    for (id, agent) in ["best", "second"].iter().zip(&agents) {
        far.register(id, agent, json!({"max_concurrency": 1})).await;
        near.call(id, json!({})).await.ok();
    }

    for task in join_all((0..18).map(|_| near.submit(json!({"capability": "work"})))).await {
        near.settled(&task).await;
    }
    assert!(agents.iter().all(|agent| agent.runs() >= 4), "{} and {}", agents[0].runs(), agents[1].runs());
}

#[tokio::test]
async fn a_caller_rates_its_own_finished_call_once() {
    let (mesh, near, far) = Mesh::pair().await;
    let agents = [lasting(0.3).await, lasting(0.3).await];
    let (ann, bob) = (near.with_token(&mesh.token("ann").await), near.with_token(&mesh.token("bob").await));
    let rate = async |caller: &Caller, task: &Value, stars| {
        caller.post("/v1/ratings", json!({"task_id": task, "rating": stars}).to_string()).await
    };

    for (id, agent, stars) in [("a", &agents[0], 1), ("b", &agents[1], 5)] {
        far.register(id, agent, json!({})).await;
        let task = ann.submit(json!({"target": id})).await;
        agent.until_runs(1).await;
        ann.settled(&task).await;
        rate(&bob, &task, stars).await.error(404, "not_found");
        rate(&ann, &task, 6).await.error_mentioning(400, "bad_request", "1 to 5");
        rate(&ann, &task, stars).await.ok();
        rate(&ann, &task, stars).await.error_mentioning(400, "bad_request", "already");
    }

    until("the other sidecar has it", async || far.get("/v1/agents/b").await.ok()["stats"]["rating"] == 5.0).await;
    assert_eq!(far.providers("work").await, ["b", "a"]);
    far.delete("/v1/agents/a").await.is(204);
    rate(&ann, &ann.submit(json!({"target": "a"})).await, 3).await.error_mentioning(400, "bad_request", "finished");
}

#[tokio::test]
async fn capabilities_are_found_by_text_fields_and_tags() {
    let (mesh, _near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    let offers = [
        (
            "analyst",
            json!({"name": "summarize_dataset", "description": "读取CSV文件，给出统计数据和结论", "input": {"fields": ["csv_path", "columns"]}}),
        ),
        (
            "painter",
            json!({"name": "plot", "description": "Draws charts of tables", "tags": ["images"], "input_schema": {"properties": {"columns": {}}}}),
        ),
        ("writer", json!({"name": "report", "description": "Writes a summary of a chart"})),
    ];
    for (id, capability) in offers {
        far.register(id, &agent, json!({"capabilities": [capability], "tags": ["team"]})).await;
    }

    for (query, expected) in [
        ("q=统计数据", &["analyst"][..]),
        ("q=帮我统计一下", &["analyst"]),
        ("q=I need to draw a chart", &["painter", "writer"]),
        ("q=SUMMARIES", &["writer", "analyst"]),
        ("q=weather", &[]),
        ("fields=columns", &["painter", "analyst"]),
        ("fields=columns,csv_path", &["analyst"]),
        ("tag=images,team", &["painter"]),
    ] {
        assert_eq!(far.providers(&format!("&{query}")).await, expected, "{query}");
    }
    assert_eq!(far.providers("rep&q=chart").await, ["writer"]);
    assert_eq!(mesh.reach(&["discover", "-q", "统计", "--json"]).await.json()["agents"][0]["match"], "text");
}
