//! Sync calls with a `request_id`.

use http::StatusCode;

use crate::support::*;

fn keyed(key: &str, payload: Value) -> Value {
    json!({"target": "worker", "request_id": key, "payload": payload})
}

#[tokio::test]
async fn one_key_sent_twenty_times_and_after_a_restart_of_everything_runs_once() {
    let (mut mesh, mut near, mut far) = Mesh::pair().await;
    let agents = [near.echo("one").await, far.echo("other").await];
    let call = json!({"capability": "work", "request_id": "k", "payload": {"sleep": 0.3}});

    let answers = join_all([&near, &far].repeat(10).into_iter().map(|sidecar| sidecar.route(call.clone()))).await;

    let first = answers[0].ok();
    assert!(first["task_id"].is_string() && answers.iter().all(|answer| answer.ok() == first));
    assert_eq!(answers.iter().filter(|answer| answer.header("reach-replayed").is_none()).count(), 1);
    assert_eq!(
        near.metric("reach_deduplication_hits_total", &[]).await
            + far.metric("reach_deduplication_hits_total", &[]).await,
        19.0
    );

    near.process.kill();
    far.process.kill();
    mesh.nats.restart().await;
    tokio::join!(near.restart(), far.restart());
    let again = far.route(call).await;
    assert_eq!((again.ok(), again.header("reach-replayed")), (first, Some("true")));
    assert_eq!(agents.iter().map(Agent::runs).sum::<usize>(), 1);
}

#[tokio::test]
async fn a_key_belongs_to_its_sender() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;
    let claiming = |name| with(keyed("k", json!(1)), json!({"sender": name}));

    let claimed = near.route(claiming("ann")).await.ok();
    let ann = near.with_token(&mesh.token("ann").await);
    let ids = [claimed, ann.route(claiming("ann")).await.ok(), near.route(claiming("bob")).await.ok()]
        .map(|reply| reply["task_id"].clone());

    assert!(ids[0] != ids[1] && ids[1] != ids[2] && ids[0] != ids[2]);
    let keys = std::collections::HashSet::<_>::from_iter(
        agent.received().iter().map(|run| run.header("idempotency-key").to_owned()),
    );
    assert_eq!((agent.runs(), keys.len(), agent.last().header("reach-request-id")), (3, 3, "k"));
}

#[tokio::test]
async fn the_same_key_for_another_call_is_a_conflict() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (agent, _other) = (far.echo("worker").await, far.echo("other").await);
    near.route(keyed("k", json!(1))).await.ok();

    for changed in [
        json!({"payload": 2}),
        json!({"target": "other"}),
        json!({"target": "nobody"}),
        json!({"capability": "work"}),
        json!({"payload": 2, "mode": "async"}),
    ] {
        near.route(with(keyed("k", json!(1)), changed)).await.error(409, "request_id_conflict");
    }
    assert_eq!(agent.runs(), 1);
}

#[tokio::test]
async fn a_result_is_replayed_when_its_agent_is_gone_and_errors_are_results_too() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;
    let raw = near.with_header("idempotency-key", "raw").with_header("content-type", "image/png");
    raw.post("/v1/call?target=worker", vec![0xff]).await.is(200);
    let failure = near.route(keyed("bad", json!({"status": 500}))).await.error(502, "agent_error");

    far.delete("/v1/agents/worker?forget=true").await.is(204);

    let replay = raw.post("/v1/call?target=worker", vec![0xff]).await;
    assert_eq!(
        (&replay.body[..], replay.header("content-type"), replay.header("reach-replayed")),
        (&[0xff][..], Some("image/png"), Some("true"))
    );
    let replay = far.route(keyed("bad", json!({"status": 500}))).await;
    assert_eq!(
        (&replay.error(502, "agent_error")["task_id"], replay.header("reach-replayed")),
        (&failure["task_id"], Some("true"))
    );
    assert_eq!(agent.runs(), 2);
}

#[tokio::test]
async fn a_refusal_does_not_use_up_the_key() {
    let (_mesh, near, far) = Mesh::pair().await;
    let call = with(keyed("k", json!(1)), json!({"timeout": 0.5}));
    near.route(call.clone()).await.error(404, "agent_not_found");
    let mut agent = far.echo("worker").await;
    agent.crash().await;
    assert_eq!(near.route(call).await.error(503, "agent_unreachable")["delivered"], "no");

    agent.listen().await;
    assert_eq!(near.route(keyed("k", json!(2))).await.header("reach-replayed"), None);
    assert_eq!((agent.runs(), agent.last().json()), (1, json!(2)));
}

#[tokio::test]
async fn it_goes_on_after_a_timeout_or_a_disconnect() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;

    for (runs, sidecar) in [(1, &near), (2, &far)] {
        let call = with(keyed(&format!("k{runs}"), json!({"sleep": 1.5})), json!({"timeout": 0.3}));
        let error = sidecar.route(call).await.error(504, "deadline_exceeded");
        assert_eq!(error["retryable"], true);
        let task = sidecar.settled(&error["task_id"]).await;
        assert_eq!(
            (&task["status"], &task["reply"], agent.runs()),
            (&json!("succeeded"), &json!({"sleep": 1.5}), runs)
        );
    }
    tokio::select! {
        _ = near.route(keyed("left", json!({"sleep": 0.5}))) => panic!("it ended early"),
        () = agent.until_runs(3) => {}
    }
    near.route(keyed("left", json!({"sleep": 0.5}))).await.ok();
    assert_eq!(agent.runs(), 3);
}

#[tokio::test]
async fn it_waits_for_a_busy_agent_in_the_queue() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("worker", &agent, json!({"max_concurrency": 1})).await;

    let answers =
        join_all((0..6).map(|number| near.route(keyed(&number.to_string(), json!({"sleep": 0.1, "n": number}))))).await;

    for (number, answer) in answers.iter().enumerate() {
        assert_eq!((&answer.ok()["reply"]["n"], answer.header("reach-replayed")), (&json!(number), None));
    }
    assert_eq!((agent.runs(), agent.most_at_once()), (6, 1));
}

#[tokio::test]
async fn only_retry_after_makes_an_answer_not_final() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent =
        Agent::start(async |request: Received| match (request.header("reach-attempt"), request.json().as_str()) {
            (_, Some("bare")) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
            ("2", Some("once")) => "done".into_response(),
            _ => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        })
        .await;
    far.register("worker", &agent, json!({})).await;

    let second_try = near.route(keyed("a", json!("once"))).await;
    assert!(second_try.ok()["reply"] == "done" && second_try.took >= seconds(0.9));
    assert_eq!(near.route(keyed("b", json!("bare"))).await.error(502, "agent_error")["agent_status"], 503);
    let always = with(keyed("c", json!("always")), json!({"max_attempts": 2}));
    assert_eq!(near.route(always).await.error(502, "agent_error")["agent_status"], 429);
    assert_eq!(agent.runs(), 2 + 1 + 2);
}

#[tokio::test]
async fn the_command_line_adds_a_key_and_ctrl_c_cancels() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;
    assert!(mesh.reach(&["call", "worker", "--json"]).await.json()["task_id"].is_string());
    assert!(mesh.reach(&["call", "worker", "--json", "--no-request-id"]).await.json()["task_id"].is_null());

    let mut call = Process::spawn(&mut mesh.command(&["call", "worker", r#"{"sleep": 600}"#]));
    agent.until_runs(3).await;
    call.signal(Signal::INT);

    assert_eq!(call.exit().await.code(), Some(130));
    agent.until_idle().await;
    let operator = near.with_token(&mesh.token("--operator").await);
    assert_eq!(operator.settled(&json!(agent.last().header("reach-task-id"))).await["status"], "cancelled");
}
