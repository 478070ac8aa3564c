//! The limits of a task hold, whatever its agent or its caller does.

use tokio::net::TcpListener;

use crate::support::*;

#[tokio::test]
async fn an_endpoint_that_accepts_and_closes_uses_up_the_attempts() {
    let mesh = Mesh::start().await;
    let (sidecar, listener) = (mesh.sidecar().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let manifest = json!({"name": "a", "endpoint": format!("http://{}", listener.local_addr().unwrap())});
    sidecar.post("/v1/register", manifest.to_string()).await.ok();
    let _closing = tokio::spawn(async move { while listener.accept().await.is_ok() {} });

    let few = sidecar.submit(json!({"target": "a", "max_attempts": 3})).await;
    let brief = sidecar.submit(json!({"target": "a", "max_attempts": 1000, "expires_in": 1})).await;

    let (few, brief) = tokio::join!(sidecar.settled(&few), sidecar.settled(&brief));
    assert_eq!((&few["status"], &few["attempts"]), (&json!("failed"), &json!(3)));
    assert!(brief["error"]["code"] == "deadline_exceeded" && brief["attempts"].as_u64() < Some(6), "{brief}");
}

#[tokio::test]
async fn expires_in_ends_a_wait_that_the_agent_asked_for() {
    let mesh = Mesh::start().await;
    let agent = Agent::start(async |_| (http::StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3600")])).await;
    let sidecar = mesh.sidecar().await;
    sidecar.register("a", &agent, json!({})).await;
    let task = sidecar.settled(&sidecar.submit(json!({"target": "a", "expires_in": 1})).await).await;
    assert_eq!((&task["error"]["code"], agent.runs()), (&json!("deadline_exceeded"), 1));
}

#[tokio::test]
async fn repeats_of_a_queued_key_add_nothing_to_its_queue() {
    let (mesh, near, far) = Mesh::pair().await;
    let agent = far.echo("away").await;
    far.delete("/v1/agents/away").await.is(204);
    let call = |key: usize| json!({"target": "away", "request_id": key.to_string()});
    for key in 0..80 {
        [&near, &far][key % 2].submit(call(key)).await;
    }
    for key in [0, 40, 79, 80] {
        join_all((0..25).map(|repeat| [&near, &far][repeat % 2].submit(call(key)))).await;
    }
    let depths = join_all((0..16).map(async |shard| mesh.nats.stream(&format!("queue{shard}")).await)).await;
    assert_eq!(depths.iter().filter_map(|queue| queue["state"]["messages"].as_u64()).sum::<u64>(), 81);
    far.register("away", &agent, json!({})).await;
    agent.until_runs(81).await;
}

#[tokio::test]
async fn only_the_inbound_key_itself_in_a_header_is_ignored() {
    let mesh = Mesh::start().await;
    let sidecar = mesh.sidecar().await;
    let agent = sidecar.echo("a").await;
    let inbound = sidecar.call("a", json!({})).await.ok();
    let (key, derived) = (agent.last().header("idempotency-key").to_owned(), |key| format!("{key}-1"));
    let is_recorded = async |caller: &Caller, more| {
        caller.route(with(json!({"target": "a"}), more)).await.ok()["task_id"].is_string()
    };
    assert!(inbound["task_id"].is_null());
    assert!(!is_recorded(&sidecar.with_header("idempotency-key", &key), json!({})).await);
    assert!(is_recorded(&sidecar.with_header("idempotency-key", &derived(&key)), json!({})).await);
    assert!(is_recorded(&sidecar, json!({"request_id": derived(&key)})).await);
    assert!(is_recorded(&sidecar, json!({"request_id": key})).await);
}
