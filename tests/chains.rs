//! Call chains and the loop rule.

use crate::support::*;

/// An agent that calls each of `payload.then` with the rest of the list, passing on the named headers.
pub async fn relay(sidecar: &Caller, id: &str, passes: fn(&str) -> bool, more: Value) -> Agent {
    let caller = sidecar.clone();
    let agent = Agent::start(move |request: Received| {
        let headers = request.headers.iter().filter(|(name, _)| passes(name.as_str()) && *name != "content-length");
        let caller = headers
            .fold(caller.clone(), |caller, (name, value)| caller.with_header(name.as_str(), value.to_str().unwrap()));
        async move {
            match request.json()["then"].as_array().unwrap().split_first() {
                None => json!({"done": true}).to_string(),
                Some((next, rest)) => {
                    let answer = caller.call(next.as_str().unwrap(), json!({"then": rest})).await.json();
                    answer.get("reply").unwrap_or(&answer).to_string()
                }
            }
        }
    })
    .await;
    sidecar.register(id, &agent, more).await;
    agent
}

pub fn context_only(header: &str) -> bool {
    header == "reach-context"
}

#[tokio::test]
async fn a_loop_is_refused_with_its_chain_whichever_header_is_passed_on() {
    let (_mesh, near, far) = Mesh::pair().await;
    for passes in [context_only, |header: &str| header == "traceparent"] {
        let (a, _b) = (relay(&near, "a", passes, json!({})).await, relay(&far, "b", passes, json!({})).await);

        let outer = far.call("a", json!({"then": ["b", "a"]})).await.ok();

        let refusal = &outer["reply"];
        assert_eq!((&refusal["type"], &refusal["code"]), (&json!("error.loop"), &json!("loop_detected")), "{outer}");
        assert_eq!((&refusal["chain"], &refusal["trace_id"]), (&json!(["a", "b", "a"]), &outer["trace_id"]));
        assert_eq!(a.runs(), 1);
        near.delete("/v1/agents/a?forget=true").await.is(204);
        far.delete("/v1/agents/b?forget=true").await.is(204);
    }
}

#[tokio::test]
async fn the_first_sender_is_on_the_chain_and_a_diamond_is_no_loop() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agents = join_all(["a", "b", "c", "d"].map(|id| relay(&far, id, context_only, json!({})))).await;

    let back = near.route(json!({"sender": "a", "target": "b", "payload": {"then": ["a"]}})).await.ok();
    assert_eq!(back["reply"]["chain"], json!(["a", "b", "a"]));

    near.call("a", json!({"then": []})).await.ok();
    let inside_a = near.with_header("reach-context", agents[0].last().header("reach-context"));
    for side in ["b", "c"] {
        assert_eq!(inside_a.call(side, json!({"then": ["d"]})).await.ok()["reply"], json!({"done": true}));
    }
    assert_eq!(agents[3].last().header("reach-chain"), "a,c,d");
}

#[tokio::test]
async fn a_reentrant_agent_is_stopped_at_the_ninth_hop() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = relay(&far, "again", context_only, json!({"reentrant": true})).await;

    assert_eq!(near.call("again", json!({"then": vec!["again"; 7]})).await.ok()["reply"]["done"], true);
    assert_eq!(near.call("again", json!({"then": vec!["again"; 20]})).await.ok()["reply"]["code"], "too_many_hops");
    assert_eq!(agent.runs(), 8 + 8);
    near.route(json!({"target": "again", "max_hops": 2, "payload": {"then": vec!["again"; 20]}})).await.ok();
    assert_eq!(agent.runs(), 8 + 8 + 2);
}

#[tokio::test]
async fn the_chain_can_be_given_as_fields() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (first, second) = (far.echo("first").await, far.echo("second").await);

    near.route(json!({"target": "first", "visited_agents": ["x", "first"]})).await.error(508, "loop_detected");
    near.post("/v1/call?target=first&visited_agents=x,first", "").await.error(508, "loop_detected");
    near.route(json!({"target": "first", "hops": 8})).await.error(508, "too_many_hops");
    for _ in 0..10 {
        let reply = near
            .route(json!({"capability": "work", "hops": 7, "visited_agents": ["first"], "trace_id": "t-1"}))
            .await
            .ok();
        assert_eq!(reply["trace_id"], "t-1");
    }
    assert_eq!((first.runs(), second.runs()), (0, 10));
}

#[tokio::test]
async fn copying_every_header_neither_borrows_a_name_nor_a_key() {
    let (mesh, near, far) = Mesh::pair().await;
    let _middle = relay(&far, "middle", |_| true, json!({})).await;
    let last = relay(&near, "last", context_only, json!({})).await;
    let boss = near.with_token(&mesh.token("boss").await);

    let reply = boss.route(json!({"target": "middle", "request_id": "k", "payload": {"then": ["last"]}})).await.ok();

    assert_eq!(reply["reply"], json!({"done": true}));
    assert_eq!((last.last().header("reach-sender"), last.last().header("reach-sender-verified")), ("middle", "false"));
    assert_ne!(last.last().header("reach-request-id"), "k");
}
