//! A broker that answers late, or whose clock jumps.

use std::time::SystemTime;

use crate::support::*;

/// Longer than a sidecar waits for an answer.
const STALL: Duration = Duration::from_secs(6);

#[tokio::test]
async fn a_call_whose_record_is_stored_late_runs_once_on_its_only_attempt() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = near.echo("a").await;
    near.route(json!({"target": "a", "request_id": "first"})).await.ok();
    mesh.nats.process.signal(Signal::STOP);
    let resuming = async {
        sleep(STALL).await;
        mesh.nats.process.signal(Signal::CONT);
    };
    let call = json!({"target": "a", "request_id": "once", "max_attempts": 1});
    tokio::join!(near.route(call.clone()), resuming).0.ok();
    far.route(call).await.ok();
    assert_eq!(agent.runs(), 2);
}

#[tokio::test]
async fn a_queued_task_whose_claim_is_answered_late_runs_once_on_its_only_attempt() {
    let mesh = Mesh::start().await;
    let (near, (far, link)) = tokio::join!(mesh.sidecar(), mesh.sidecar_behind_link());
    let agent = far.echo("a").await;
    // The answer to the first write of a record is lost.
    let (mut inbox, mut is_lost) = (None, false);
    link.filter(move |operation| {
        if operation.is_to_server && operation.subject().starts_with("$KV.reach-default-tasks.") && !is_lost {
            (inbox, is_lost) = (operation.line.split(' ').nth(2).map(String::from), true);
        }
        inbox.as_deref() != Some(operation.subject())
    });
    let task = near.settled(&near.submit(json!({"target": "a", "max_attempts": 1})).await).await;
    assert_eq!((&task["status"], &task["attempts"], agent.runs()), (&json!("succeeded"), &json!(1), 1));
}

#[tokio::test]
async fn a_task_that_was_stored_although_its_caller_was_not_told_so_still_runs() {
    let mesh = Mesh::start().await;
    let (far, (near, link)) = tokio::join!(mesh.sidecar(), mesh.sidecar_behind_link());
    let agent = far.echo("a").await;
    near.settled(&near.submit(json!({"target": "a"})).await).await;
    // From its record's write on, it hears nothing.
    let mut is_deaf = false;
    link.filter(move |operation| {
        is_deaf |= operation.subject().starts_with("$KV.reach-default-tasks.");
        operation.is_to_server || !is_deaf
    });
    let error = near.route(json!({"target": "a", "mode": "async"})).await.error(503, "broker_unavailable");
    link.mend();
    assert_eq!(error["delivered"], "unknown");
    assert_eq!(far.settled(&error["task_id"]).await["status"], "succeeded");
    assert_eq!(agent.runs(), 2);
}

#[tokio::test]
async fn every_kind_of_call_ends_at_its_timeout_while_the_broker_stalls() {
    let (mesh, near, far) = Mesh::pair().await;
    let (parent, _local, _remote) = (near.echo("parent").await, near.echo("local").await, far.echo("remote").await);
    near.call("remote", json!({})).await.ok();
    near.call("parent", json!({})).await.ok();
    let nested = near.with_header("reach-context", parent.last().header("reach-context"));
    mesh.nats.process.signal(Signal::STOP);

    let mut calls = vec![(&nested, json!({"target": "local"})); 4];
    for target in ["local", "remote", "unknown"] {
        calls.push((&near, json!({"target": target, "request_id": target})));
        calls.push((&near, json!({"target": target, "mode": "async"})));
    }
    calls.push((&near, json!({"target": "unknown"})));
    calls.push((&near, json!({"target": "local", "mode": "async", "callback": true, "sender": "stranger"})));
    join_all(calls.into_iter().map(async |(caller, call)| {
        let answer = caller.route(with(call.clone(), json!({"timeout": 1}))).await;
        // The broker's own limit is 5 s.
        assert!(answer.took < seconds(4.0) && answer.status > 500, "{call}: {:?} {}", answer.took, answer.text());
    }))
    .await;
}

#[tokio::test]
async fn the_mesh_clock_follows_a_jump_of_the_servers() {
    let mesh = Mesh::start().await;
    let (sidecar, link) = mesh.sidecar_behind_link().await;
    let _agent = sidecar.echo("a").await;
    let now = reach_schemas::Timestamp(SystemTime::now()).to_string();
    let stamp = format!("\"ts\":\"{}", &now[..4]);
    link.filter(move |operation| {
        for start in Vec::from_iter(memchr::memmem::find_iter(&operation.payload, &stamp)) {
            operation.payload[start + 6..start + 10].copy_from_slice(b"2096");
        }
        true
    });
    until("new tasks have the server's year", async || {
        let task = sidecar.task(&sidecar.submit(json!({"target": "a"})).await).await;
        task["created_at"].as_str().unwrap().starts_with("2096")
    })
    .await;
    let task = sidecar.submit(json!({"target": "a", "expires_in": 30})).await;
    assert_eq!(sidecar.settled(&task).await["status"], "succeeded");
}
