//! Finding a call afterwards.

use crate::{chains, support::*};

#[tokio::test]
async fn last_nights_failure_is_found_without_its_id_and_its_tree_is_printed() {
    let (mut mesh, mut near, mut far) = Mesh::pair().await;
    let (_first, _second) = (
        chains::relay(&near, "first", chains::context_only, json!({})).await,
        chains::relay(&far, "second", chains::context_only, json!({})).await,
    );
    let broken = Agent::start(async |_| (http::StatusCode::INTERNAL_SERVER_ERROR, "a private reply")).await;
    far.register("broken", &broken, json!({})).await;
    let reply = near
        .route(
            json!({"sender": "boss", "target": "first", "payload": {"then": ["second", "broken"], "note": "private"}}),
        )
        .await
        .ok();
    for _ in 0..30 {
        near.call("second", json!({"then": []})).await.ok();
    }
    near.call("nobody", json!({})).await.is(404);
    tokio::join!(near.process.terminate(), far.process.terminate());
    mesh.nats.restart().await;
    near.restart().await;

    let found = mesh.reach(&["calls", "--failed", "--agent", "broken", "--since", "8h", "--json"]).await.json();
    let [call] = found["calls"].as_array().unwrap().as_slice() else { panic!("{found}") };
    assert_eq!(
        (&call["sender"], &call["outcome"], &call["agent_status"], &call["trace_id"]),
        (&json!("second"), &json!("agent_error"), &json!(500), &reply["trace_id"])
    );
    assert_mentions(&mesh.reach(&["calls", "--failed"]).await.ok(), "agent_not_found");
    assert_eq!(mesh.reach(&["calls", "--since", "1ms"]).await.ok(), "");
    let everything = mesh.reach(&["calls", "--limit", "100", "--json"]).await;
    assert!(!everything.stdout.contains("private"));
    assert_eq!(everything.json()["calls"].as_array().unwrap().len(), 3 + 30 + 1);

    let tree = mesh.reach(&["trace", reply["trace_id"].as_str().unwrap()]).await.ok();
    let lines: Vec<_> = tree.lines().skip(1).collect();
    assert!(
        lines[0].starts_with("boss → first")
            && lines[1].starts_with("  first → second")
            && lines[2].starts_with("    second → broken"),
        "{tree}"
    );
    assert!(lines[0].ends_with("ms  ok") && lines[2].ends_with("agent_error 500"), "{tree}");
}

#[tokio::test]
async fn each_attempts_cause_is_kept_for_calls_and_tasks() {
    let (mesh, near, far) = Mesh::pair().await;
    let (mut agent, ann) = (far.echo("worker").await, near.with_token(&mesh.token("ann").await));
    let task = ann.submit(json!({"target": "worker", "payload": {"sleep": 1}})).await;
    agent.until_runs(1).await;
    agent.crash().await;

    let (answer, ()) = tokio::join!(ann.call("worker", json!({})), async {
        until("it has been retried", async || near.metric("reach_retries_total", &[]).await > 0.0).await;
        agent.listen().await;
    });
    answer.ok();
    ann.settled(&task).await;

    let mut calls = Value::Null;
    until("both are in the log", async || {
        calls = ann.get("/v1/calls").await.ok()["calls"].take();
        calls[1].is_object()
    })
    .await;
    assert_eq!((&calls[0]["outcome"], &calls[0]["setbacks"][0]["code"]), (&json!("ok"), &json!("agent_unreachable")));
    assert_eq!((&calls[1]["task_id"], &calls[1]["setbacks"][0]["code"]), (&task, &json!("connection_lost")));
}

#[tokio::test]
async fn callers_see_their_own_calls_and_operators_the_audit_trail() {
    let (mesh, near, far) = Mesh::pair().await;
    let (_agent, token) = (far.echo("worker").await, mesh.token("ann").await);
    let (ann, bob) = (near.with_token(&token), near.with_token(&mesh.token("bob").await));
    let trace = format!("/v1/traces/{}", ann.call("worker", json!({})).await.ok()["trace_id"].as_str().unwrap());
    for _ in 0..7 {
        bob.call("worker", json!({})).await.ok();
    }
    ann.delete("/v1/agents/worker").await.is(403);

    near.get("/v1/calls").await.error(401, "token_required");
    bob.get(&format!("/v1/calls?cursor={}-0", u64::MAX - 1)).await.ok();
    bob.get(&trace).await.error(404, "not_found");
    ann.get(&trace).await.ok();
    let (mut seen, mut cursor) = (std::collections::HashSet::new(), Some(String::new()));
    while let Some(at) = cursor {
        let page = bob.get(&format!("/v1/calls?limit=2&sender=ann{at}")).await.ok();
        assert!(
            page["calls"]
                .as_array()
                .unwrap()
                .iter()
                .all(|call| call["sender"] == "bob" && seen.insert(call["call_id"].to_string()))
        );
        cursor = page["next_cursor"].as_str().map(|next| format!("&cursor={next}"));
    }
    assert_eq!(seen.len(), 7);

    mesh.reach(&["token", "--revoke", "ann"]).await.ok();
    let trail = mesh.reach(&["calls", "--events"]).await.ok();
    for event in ["(register)", "(issue_token)", "(revoke_token)", "(refusal)", "caller_not_allowed"] {
        assert_mentions(&trail, event);
    }
    assert!(!trail.contains(&token));
}
