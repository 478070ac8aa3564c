//! Unreachable, timed out and the agent's own error are never confused, and nothing runs twice.

use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn an_agents_own_error_is_final_and_unchanged() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (one, other) = (far.echo("one").await, far.echo("other").await);

    for status in [302, 400, 500, 503] {
        let error =
            near.route(json!({"capability": "work", "payload": {"status": status}})).await.error(502, "agent_error");
        assert_eq!((&error["agent_status"], &error["agent_reply"]), (&json!(status), &json!({"status": status})));
        assert_eq!(
            (&error["type"], &error["delivered"], &error["retryable"]),
            (&json!("error.internal"), &json!("yes"), &json!(false))
        );
    }
    assert_eq!(one.runs() + other.runs(), 4);
}

#[tokio::test]
async fn a_slow_agent_times_out_runs_once_and_is_hung_up_on() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    far.register("slow", &agent, json!({"timeout": "500ms"})).await;

    for (runs, sidecar) in [(1, &near), (2, &far)] {
        let error = sidecar.call("slow", json!({"sleep": 600})).await.error(504, "deadline_exceeded");
        assert_eq!((&error["type"], &error["retryable"]), (&json!("error.timeout"), &json!(false)));
        assert_ne!(error["delivered"], "no");
        agent.until_idle().await;
        assert_eq!(agent.runs(), runs);
    }
    near.route(json!({"target": "slow", "timeout": 30, "payload": {"sleep": 0.7}})).await.ok();
}

#[tokio::test]
async fn a_late_reply_is_never_given_to_another_call() {
    let (_mesh, near, far) = Mesh::pair().await;
    let _agent = far.echo("worker").await;

    let answers = join_all((0..100).map(async |number| {
        let payload = json!({"number": number, "sleep": 0.15 + f64::from(number) * 0.001});
        let first = near.route(json!({"target": "worker", "timeout": 0.2, "payload": payload})).await;
        assert!(first.status == 504 || first.ok()["reply"] == payload);
        assert_eq!(near.call("worker", json!(number)).await.ok()["reply"], number);
        first.status
    }))
    .await;
    assert!(answers.contains(&504));
}

#[tokio::test]
async fn a_caller_that_hangs_up_closes_the_agents_request() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("slow").await;

    let call = near.request(Method::POST, "/v1/call?target=slow&timeout=600").body(r#"{"sleep": 600}"#);
    tokio::select! {
        _ = call.send() => panic!("the call ended"),
        () = agent.until_runs(1) => {}
    }
    agent.until_idle().await;
}

#[tokio::test]
async fn a_port_that_opens_late_is_waited_for() {
    let (_mesh, near, far) = Mesh::pair().await;
    let mut agent = far.echo("late").await;
    agent.crash().await;

    let (answer, ()) = tokio::join!(near.call("late", json!(1)), async {
        sleep(seconds(2.0)).await;
        agent.listen().await;
    });

    answer.ok();
    assert_eq!((agent.runs(), agent.last().header("reach-attempt")), (1, "1"));
    let retries = near.metric("reach_retries_total", &["agent_unreachable"]).await;
    assert!((3.0..30.0).contains(&retries), "{retries} retries do not look like backoff");
    near.until_providers("work", 1).await;
}

#[tokio::test]
async fn a_port_that_stays_closed_is_unreachable_and_not_a_timeout() {
    let (_mesh, near, far) = Mesh::pair().await;
    let mut agent = Agent::echo().await;
    far.register("gone", &agent, json!({"restart_grace": 1})).await;
    agent.crash().await;

    for (timeout, waits_at_least) in [(60.0, 1.0), (0.6, 0.4)] {
        let answer = near.route(json!({"target": "gone", "timeout": timeout})).await;
        let error = answer.error(503, "agent_unreachable");
        assert_eq!(
            (&error["type"], &error["delivered"], &error["retryable"]),
            (&json!("error.reachable"), &json!("no"), &json!(true))
        );
        assert_mentions(error["message"].as_str().unwrap(), "refused");
        assert!((seconds(waits_at_least)..seconds(10.0)).contains(&answer.took), "{:?}", answer.took);
    }
}

#[tokio::test]
async fn calls_fail_over_from_a_dead_agent_and_from_a_dead_sidecar() {
    let (mesh, near, far) = Mesh::pair().await;
    let mut doomed = mesh.sidecar().await;
    let (mut crashed, _orphan, good) = (far.echo("crashed").await, doomed.echo("orphan").await, far.echo("good").await);
    near.until_providers("work", 3).await;
    crashed.crash().await;
    doomed.process.kill();

    until("both have been tried and have left discovery", async || {
        assert_eq!(near.route(json!({"capability": "work"})).await.ok()["agent"], "good");
        far.providers("work").await == ["good"]
    })
    .await;
    assert!(good.runs() >= 1);
}

#[tokio::test]
async fn a_crash_during_the_call_is_reported_and_not_retried() {
    let (_mesh, near, far) = Mesh::pair().await;
    let mut agent = far.echo("fragile").await;

    let (answer, ()) = tokio::join!(near.call("fragile", json!({"sleep": 600})), async {
        agent.until_runs(1).await;
        agent.crash().await;
        agent.listen().await;
    });

    assert_eq!(answer.error(502, "connection_lost")["delivered"], "unknown");
    assert_eq!(agent.runs(), 1);
}

#[tokio::test]
async fn a_killed_or_frozen_sidecar_is_told_from_a_slow_agent() {
    let (mesh, near, far) = Mesh::pair().await;
    let _patient = far.echo("patient").await;
    let broken = join_all([("killed", Signal::KILL), ("frozen", Signal::STOP)].map(async |(id, signal)| {
        let sidecar = mesh.sidecar().await;
        let agent = sidecar.echo(id).await;
        let (answer, ()) =
            tokio::join!(near.route(json!({"target": id, "timeout": 12, "payload": {"sleep": 600}})), async {
                agent.until_runs(1).await;
                sleep(seconds(2.0)).await;
                sidecar.process.signal(signal);
            });
        assert_eq!(answer.error(502, "connection_lost")["delivered"], "unknown");
    }));
    let (_, slow) = tokio::join!(broken, near.call("patient", json!({"sleep": 8})));
    slow.ok();
}

#[tokio::test]
async fn a_call_that_its_caller_gave_up_on_is_not_run_later() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("worker").await;
    near.until_providers("work", 1).await;
    far.process.signal(Signal::STOP);

    let (timed_out, unanswered) =
        tokio::join!(near.route(json!({"target": "worker", "timeout": 1})), near.call("worker", json!(1)));
    timed_out.error(504, "deadline_exceeded");
    assert_eq!(unanswered.error(503, "agent_unreachable")["delivered"], "unknown");
    near.until_providers("work", 0).await;

    far.process.signal(Signal::CONT);
    near.until_providers("work", 1).await;
    near.call("worker", json!(2)).await.ok();
    assert_eq!(agent.runs(), 1);
}
