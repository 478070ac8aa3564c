//! Agents, sidecars and the broker going away and coming back.

use std::cell::Cell;

use crate::{chains, support::*};

/// Runs `disturbance` while four callers call `target` without a pause. Every call must succeed.
async fn under_load(caller: &Caller, target: &str, disturbance: impl Future<Output = ()>) -> usize {
    let (is_over, calls) = (Cell::new(false), Cell::new(0));
    let load = join_all((0..4).map(async |_| {
        while !is_over.get() {
            caller.call(target, json!({"sleep": 0.005})).await.ok();
            calls.set(calls.get() + 1);
        }
    }));
    tokio::join!(load, async {
        until("the load runs", async || calls.get() > 8).await;
        disturbance.await;
        is_over.set(true);
    });
    calls.get()
}

#[tokio::test]
async fn agents_return_unaided_after_a_long_broker_outage() {
    let mut mesh = Mesh::start().await;
    let (near, far) = (mesh.sidecar().await, mesh.sidecar().await);
    let agent = Agent::echo().await;
    far.register("checked", &agent, json!({"health": "/", "ttl": 1})).await;
    far.register("beating", &agent, json!({"ttl": 2})).await;
    near.until_providers("work", 2).await;

    let beating = async {
        loop {
            far.post("/v1/agents/beating/heartbeat", "").await.ok();
            sleep(seconds(0.2)).await;
        }
    };
    let outage = async {
        mesh.nats.process.kill();
        sleep(seconds(6.0)).await;
        near.get("/readyz").await.error_mentioning(503, "broker_unavailable", "NATS");
        assert_eq!(near.call("checked", json!({})).await.error(503, "broker_unavailable")["delivered"], "no");
        near.try_register("new", &agent, json!({})).await.error(503, "broker_unavailable");
        far.call("checked", json!({})).await.ok();

        mesh.nats.restart().await;
        until("both are ready", async || near.is_ready().await && far.is_ready().await).await;
        near.call("checked", json!({})).await.ok();
        near.call("beating", json!({})).await.ok();
        assert_eq!(agent.runs(), 3, "a refused call was delivered after all");
        far.register("new", &agent, json!({})).await;
        near.until_providers("work", 3).await;
    };
    tokio::select! {
        () = outage => {}
        () = beating => {}
    }
}

#[tokio::test]
async fn agents_return_to_a_broker_that_lost_its_data() {
    let (mut mesh, near, far) = Mesh::pair().await;
    let _agent = far.echo("worker").await;

    mesh.nats.erase_store();
    mesh.nats.restart().await;

    mesh.sidecar().await.until_providers("work", 1).await;
    until("it is ready", async || near.is_ready().await).await;
    near.call("worker", json!({})).await.ok();
}

#[tokio::test]
async fn an_agent_restarts_on_another_port_without_a_failed_call() {
    let (_mesh, near, far) = Mesh::pair().await;
    let mut old = far.echo("worker").await;
    near.call("worker", json!({})).await.ok();
    old.crash().await;

    let (during, new) = tokio::join!(near.call("worker", json!({})), async {
        near.until_providers("work", 0).await;
        far.echo("worker").await
    });

    during.ok();
    near.until_live_instances("worker", 1).await;
    far.post("/v1/agents/worker/heartbeat", "").await.ok();
    assert_eq!(new.runs(), 1);
}

#[tokio::test]
async fn two_instances_are_replaced_in_turn_under_load() {
    let (mesh, near, first) = Mesh::pair().await;
    let mut sidecars = [first, mesh.sidecar().await];
    let mut agents = vec![sidecars[0].echo("worker").await, sidecars[1].echo("worker").await];

    let calls = under_load(&near, "worker", async {
        for sidecar in &mut sidecars {
            let successor = mesh.sidecar().await;
            agents.push(successor.echo("worker").await);
            assert!(sidecar.process.terminate().await.success());
            *sidecar = successor;
        }
    })
    .await;

    near.until_live_instances("worker", 2).await;
    assert_eq!(agents.iter().map(Agent::runs).sum::<usize>(), calls);
}

#[tokio::test]
async fn a_restarted_sidecar_takes_its_agents_back() {
    let (_mesh, near, mut far) = Mesh::pair().await;
    let agent = Agent::echo().await;
    let lease = far.register("worker", &agent, json!({})).await;

    let calls = under_load(&near, "worker", async {
        far.process.terminate().await;
        far.restart().await;
    })
    .await;
    assert_eq!(agent.runs(), calls);

    far.process.kill();
    let (during, ()) = tokio::join!(near.call("worker", json!({})), async {
        near.until_providers("work", 0).await;
        far.restart().await;
    });
    during.ok();
    far.post(&format!("/v1/agents/worker/heartbeat?lease_id={lease}"), "").await.ok();
}

#[tokio::test]
async fn sigterm_to_either_sidecar_lets_the_call_finish() {
    let (_mesh, mut near, mut far) = Mesh::pair().await;
    let agent = far.echo("worker").await;

    let (answer, ()) = tokio::join!(near.call("worker", json!({"sleep": 3})), async {
        agent.until_runs(1).await;
        sleep(seconds(1.0)).await;
        near.process.signal(Signal::TERM);
        far.process.signal(Signal::TERM);
        far.until_providers("work", 0).await;
        far.get("/readyz").await.error_mentioning(503, "agent_unreachable", "shutting down");
    });

    answer.ok();
    assert!(near.process.exit().await.success() && far.process.exit().await.success());
}

#[tokio::test]
async fn a_draining_sidecar_still_carries_nested_calls() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (outer, _inner) =
        (far.echo("outer").await, chains::relay(&far, "inner", chains::context_only, json!({})).await);

    let (answer, ()) = tokio::join!(near.call("outer", json!({"sleep": 3})), async {
        outer.until_runs(1).await;
        far.process.signal(Signal::TERM);
        far.until_providers("work", 0).await;
        let nested = far.with_header("reach-context", outer.last().header("reach-context"));
        nested.call("inner", json!({"then": []})).await.ok();
    });
    answer.ok();
}

#[tokio::test]
async fn shutdown_has_a_deadline() {
    let mesh = Mesh::start().await;
    let mut sidecar = mesh.sidecar_with(&["--shutdown-timeout", "300ms"]).await;
    let agent = sidecar.echo("stuck").await;
    let call = sidecar.request(reqwest::Method::POST, "/v1/call?target=stuck").body(r#"{"sleep": 600}"#).send();

    let (answer, _) = tokio::join!(call, async {
        agent.until_runs(1).await;
        sidecar.process.terminate().await
    });
    assert!(answer.is_err());
}
