//! A recorded call runs again when its run was cut short, and only then.

use crate::support::*;

/// An agent whose first attempt at a call never ends.
async fn stuck_at_first() -> Agent {
    Agent::start(async |request: Received| {
        if request.header("reach-attempt") == "1" {
            sleep(seconds(600.0)).await;
        }
        request.header("reach-attempt").to_owned()
    })
    .await
}

#[tokio::test]
async fn a_crashing_agent_gets_it_again_until_the_attempts_are_spent() {
    let (_mesh, near, far) = Mesh::pair().await;
    let mut agent = far.echo("worker").await;
    let task = near.submit(json!({"target": "worker", "max_attempts": 3, "payload": {"sleep": 600}})).await;

    for run in 1..=3 {
        agent.until_runs(run).await;
        assert_eq!(agent.last().header("reach-attempt"), run.to_string());
        agent.crash().await;
        agent.listen().await;
    }

    let failed = near.settled(&task).await;
    assert_eq!((&failed["error"]["code"], &failed["attempts"]), (&json!("connection_lost"), &json!(3)));
    assert_eq!(failed["setbacks"].as_array().unwrap().len(), 3);
    assert!(agent.received().iter().all(|run| run.header("idempotency-key") == agent.last().header("idempotency-key")));
    assert!(far.metric("reach_task_redeliveries_total", &[]).await >= 2.0);
}

#[tokio::test]
async fn a_killed_or_frozen_sidecars_calls_run_again_elsewhere() {
    join_all([Signal::KILL, Signal::STOP].map(async |signal| {
        let (mesh, near, far) = Mesh::pair().await;
        let (agent, doomed) = (stuck_at_first().await, mesh.sidecar().await);
        doomed.register("worker", &agent, json!({})).await;
        let task = near.submit(json!({"target": "worker"})).await;

        let (keyed, ()) = tokio::join!(near.route(json!({"target": "worker", "request_id": "k"})), async {
            agent.until_runs(2).await;
            doomed.process.signal(signal);
            far.register("worker", &agent, json!({})).await;
        });

        assert_eq!((&keyed.ok()["reply"], &near.settled(&task).await["reply"]), (&json!("2"), &json!("2")));
        if signal == Signal::STOP {
            doomed.process.signal(Signal::CONT);
        }
        agent.until_idle().await;
        assert_eq!(agent.runs(), 4);
    }))
    .await;
}

#[tokio::test]
async fn a_long_sync_call_finishes_even_if_both_sidecars_die() {
    let (mesh, mut near, mut far) = Mesh::pair().await;
    let (agent, operator) = (stuck_at_first().await, mesh.token("--operator").await);
    far.register("worker", &agent, json!({})).await;

    tokio::select! {
        _ = near.route(json!({"target": "worker", "request_id": "k"})) => panic!("it ended"),
        () = until("it has a pointer", async || far.with_token(&operator).get("/v1/tasks?status=running").await.ok()["tasks"][0].is_object()) => {}
    }
    near.process.kill();
    far.restart().await;

    agent.until_runs(2).await;
    assert_eq!(far.settled(&json!(agent.last().header("reach-task-id"))).await["reply"], "2");
}

#[tokio::test]
async fn a_stopping_sidecar_hands_a_task_back_at_no_cost() {
    let (mesh, near, far) = Mesh::pair().await;
    let (agent, mut leaving) = (stuck_at_first().await, mesh.sidecar_with(&["--shutdown-timeout", "200ms"]).await);
    leaving.register("worker", &agent, json!({})).await;
    let task = near.submit(json!({"target": "worker", "max_attempts": 1})).await;
    agent.until_runs(1).await;

    leaving.process.terminate().await;
    assert_eq!(near.task(&task).await["status"], "queued");
    far.register("worker", &agent, json!({})).await;

    assert_eq!(near.settled(&task).await["reply"], "2");
}

/// A mesh with two instances of `worker`, each with one slot.
async fn with_an_idle_second_instance() -> (Mesh, Sidecar, Sidecar, Agent) {
    let ((mesh, near, far), agent) = (Mesh::pair().await, Agent::echo().await);
    for sidecar in [&near, &far] {
        sidecar.register("worker", &agent, json!({"max_concurrency": 1})).await;
    }
    (mesh, near, far, agent)
}

#[tokio::test]
async fn a_task_that_lasts_five_acknowledgement_waits_runs_once() {
    let (_mesh, near, _far, agent) = with_an_idle_second_instance().await;
    let task = near.submit(json!({"target": "worker", "payload": {"sleep": 25}})).await;
    assert_eq!((&near.settled(&task).await["attempts"], agent.runs()), (&json!(1), 1));
}

#[tokio::test]
async fn a_broker_that_is_down_or_frozen_for_a_minute_makes_nothing_run_twice() {
    // Runs that end during the outage, and runs that outlast it.
    let cases = [(Signal::KILL, 5), (Signal::KILL, 72), (Signal::STOP, 72)];
    join_all(cases.map(async |(signal, lasts)| {
        let (mut mesh, near, _far, agent) = with_an_idle_second_instance().await;
        let task = near.submit(json!({"target": "worker", "payload": {"sleep": lasts}})).await;
        agent.until_runs(1).await;

        mesh.nats.process.signal(signal);
        sleep(seconds(60.0)).await;
        if signal == Signal::STOP {
            mesh.nats.process.signal(Signal::CONT)
        } else {
            mesh.nats.restart().await
        }

        until("it is ready", async || near.is_ready().await).await;
        let done = near.settled(&task).await;
        assert_eq!(
            (&done["status"], &done["attempts"], agent.runs()),
            (&json!("succeeded"), &json!(1), 1),
            "{signal:?}"
        );
    }))
    .await;
}
