//! Large bodies of recorded calls, retention, and full storage.

use futures_util::StreamExt;

use crate::support::*;

/// A mesh whose server shows its JetStream state over HTTP.
async fn watched_mesh(more_config: &str) -> (Mesh, Caller) {
    let address = format!("127.0.0.1:{}", free_port());
    (Mesh::on(Nats::start(&format!("http: \"{address}\"\n{more_config}")).await), Caller::at(&address))
}

async fn stored_messages(monitor: &Caller, store: &str) -> u64 {
    let state = monitor.get("/jsz?accounts=true&streams=true").await.ok();
    let streams = state["account_details"][0]["stream_detail"].as_array().unwrap();
    let matching = streams.iter().filter(|stream| stream["name"].as_str().unwrap().contains(store));
    matching.map(|stream| stream["state"]["messages"].as_u64().unwrap()).sum()
}

#[tokio::test]
async fn large_bodies_pass_on_every_recorded_path() {
    let mesh = Mesh::on(Nats::start("max_payload: 65536").await);
    let (near, far) = (mesh.sidecar().await, mesh.sidecar().await);
    let (agent, sender) = (far.echo("worker").await, near.echo("sender").await);

    for (runs, size) in (1..).zip([24_576, 65_535, 65_536, 65_537, 3_000_000]) {
        let bytes = noise(size);
        for _ in 0..2 {
            assert!(
                near.post(&format!("/v1/call?target=worker&request_id={size}"), bytes.clone()).await.is(200).body
                    == bytes
            );
        }
        let text = json!("é".repeat(size / 2));
        let task =
            near.submit(json!({"target": "worker", "sender": "sender", "callback": true, "payload": text})).await;
        assert!(near.settled(&task).await["reply"] == text, "{size}");
        sender.until_runs(runs).await;
        assert!(serde_json::from_slice::<Value>(&sender.last().body).unwrap()["reply"] == text, "{size}");
        assert_eq!(agent.runs(), 2 * runs);
    }
}

#[tokio::test]
async fn retention_counts_from_settlement_and_takes_blobs_along() {
    let (mesh, monitor) = watched_mesh("").await;
    let sidecar = mesh.sidecar_with(&["--retention", "2s"]).await;
    let (_worker, away) = (sidecar.echo("worker").await, sidecar.echo("away").await);
    sidecar.delete("/v1/agents/away").await.is(204);
    let large = json!("x".repeat(1_000_000));
    let waiting = sidecar.submit(json!({"target": "away", "payload": large})).await;
    let done = sidecar.submit(json!({"target": "worker", "payload": large})).await;
    sidecar.settled(&done).await;

    until("the settled one is gone", async || {
        sidecar.get(&format!("/v1/tasks/{}", done.as_str().unwrap())).await.status == 404
    })
    .await;
    until("only the waiting payload is left", async || stored_messages(&monitor, "blobs").await == 2).await;

    sidecar.register("away", &away, json!({})).await;
    assert!(sidecar.settled(&waiting).await["reply"] == large);
    for store in ["tasks", "blobs", "queue", "settled"] {
        until(&format!("{store} is empty"), async || stored_messages(&monitor, store).await == 0).await;
    }
}

#[tokio::test]
async fn full_storage_refuses_new_work_and_loses_nothing() {
    // Once by our own limit, and once by the server's.
    for (server, flags) in [("", &["--max-storage", "2MiB"][..]), ("max_file_store: 16MB", &[])] {
        let mesh = Mesh::on(Nats::configured(&format!("jetstream {{ store_dir: store, {server} }}")).await);
        let (near, far) = (mesh.sidecar_with(flags).await, mesh.sidecar_with(flags).await);
        let (agent, _present) = (far.echo("away").await, far.echo("present").await);
        far.delete("/v1/agents/away").await.is(204);
        let call = |number: usize| json!({"target": "away", "mode": "async", "request_id": number.to_string(), "payload": "x".repeat(3000)});

        let mut accepted = Vec::new();
        let refusal = loop {
            let answer = near.route(call(accepted.len())).await;
            if answer.status != 202 {
                break answer;
            }
            accepted.push(answer.json()["task_id"].take());
            assert!(accepted.len() < 2000);
        };

        assert_eq!(refusal.error(507, "storage_full")["delivered"], "no");
        assert!(accepted.len() > 100 && near.metric("reach_storage_fill_ratio", &[]).await > 0.7);
        near.route(json!({"target": "present", "request_id": "new", "payload": "x".repeat(20_000)}))
            .await
            .error(507, "storage_full");
        near.route(call(0)).await.is(202);
        near.call("present", json!({})).await.ok();
        far.register("away", &agent, json!({})).await;
        for task in &accepted {
            assert_eq!(near.settled(task).await["status"], "succeeded");
        }
        assert_eq!(agent.runs(), accepted.len());
    }
}

#[tokio::test]
async fn a_result_that_does_not_fit_is_reported_and_not_computed_again() {
    let mesh = Mesh::start().await;
    let sidecar = mesh.sidecar_with(&["--max-storage", "2MiB"]).await;
    let agent = Agent::start(async |_| noise(2_000_000)).await;
    sidecar.register("wordy", &agent, json!({})).await;

    for _ in 0..2 {
        assert_eq!(
            sidecar.route(json!({"target": "wordy", "request_id": "k"})).await.error(502, "result_lost")["delivered"],
            "yes"
        );
    }
    assert_eq!(agent.runs(), 1);
}

#[tokio::test]
async fn a_backlog_of_large_tasks_drains_and_repeats_take_no_room() {
    let (mesh, monitor) = watched_mesh("").await;
    let (sidecar, agent) = (mesh.sidecar().await, Agent::start(async |_| "done").await);
    sidecar.register("away", &agent, json!({})).await;
    sidecar.delete("/v1/agents/away").await.is(204);
    let (body, mut tasks) = (bytes::Bytes::from(noise(8_000_000)), Vec::new());

    for key in (0..24).chain([0, 0]) {
        tasks.push(
            sidecar
                .post(&format!("/v1/call?target=away&mode=async&request_id={key}"), body.clone())
                .await
                .is(202)
                .json()["task_id"]
                .take(),
        );
    }
    assert_eq!(stored_messages(&monitor, "blobs").await, 24 * 16);
    sidecar.register("away", &agent, json!({})).await;

    join_all(tasks.iter().map(|task| sidecar.settled(task))).await;
    assert_eq!((agent.runs(), sidecar.metric("reach_broker_reconnects_total", &[]).await), (24, 0.0));
}

#[tokio::test]
async fn on_a_cluster_everything_has_three_copies_unless_told_otherwise() {
    let (nodes, workspace) = (Nats::cluster(3).await, Workspace::new());
    for (mesh, flags, copies) in [("usual", &[][..], 3), ("single", &["--replicas", "1"], 1)] {
        let sidecar = workspace.up(&[&["--nats", &nodes[0].url(), "--mesh", mesh], flags].concat()).await;
        let _agent = sidecar.echo("worker").await;
        sidecar.settled(&sidecar.submit(json!({"target": "worker"})).await).await;

        for store in ["leases", "tasks", "queue"] {
            let holds_it = async |node: &Nats| {
                let state = node.monitor.as_ref().unwrap().get("/jsz?accounts=true&streams=true").await;
                state.text().contains(&format!("reach-{mesh}-{store}"))
            };
            let count = async || join_all(nodes.iter().map(holds_it)).await.into_iter().filter(|holds| *holds).count();
            until(&format!("{store} has {copies} copies"), async || count().await == copies).await;
        }
    }
}

#[tokio::test]
async fn with_no_room_for_a_stream_a_call_is_refused_before_its_agent_runs() {
    let mesh = Mesh::start().await;
    let sidecar = mesh.sidecar_with(&["--max-storage", "8MiB"]).await;
    let agent = Agent::start(async |_| {
        let chunks = futures_util::stream::iter(0..3).then(async |_| {
            sleep(seconds(0.015)).await;
            Ok::<_, String>(noise(50_000))
        });
        axum::body::Body::from_stream(chunks)
    })
    .await;
    sidecar.register("a", &agent, json!({})).await;

    let mut answered = 0;
    let refusal = loop {
        match sidecar.post(&format!("/v1/call?target=a&request_id={answered}"), "{}").await {
            answer if answer.status == 200 => answered += 1,
            refusal => break refusal,
        }
    };
    assert_eq!((&refusal.error(507, "storage_full")["delivered"], agent.runs()), (&json!("no"), answered));
}

#[tokio::test]
async fn a_restart_with_a_shorter_retention_makes_room_at_once() {
    let mesh = Mesh::start().await;
    let mut first = mesh.sidecar().await;
    let _agent = first.echo("a").await;
    let task = first.submit(json!({"target": "a"})).await;
    first.settled(&task).await;
    until("it has the duty to clean", async || {
        mesh.nats.keys("duties").await.iter().any(|key| key.starts_with("retention-"))
    })
    .await;
    first.process.kill();

    let second = mesh.sidecar_with(&["--retention", "1s"]).await;
    until("the task is gone", async || {
        second.get(&format!("/v1/tasks/{}", task.as_str().unwrap())).await.status == 404
    })
    .await;
}

#[tokio::test]
async fn retention_spares_the_records_that_an_unreadable_pointer_may_stand_for() {
    let mesh = Mesh::start().await;
    let sidecar = mesh.sidecar_with(&["--retention", "1s"]).await;
    let _agent = sidecar.echo("a").await;
    sidecar.settled(&sidecar.submit(json!({"target": "a"})).await).await;
    // A task and its pointer, as a later release might write them.
    let queues = join_all((0..16).map(async |shard| mesh.nats.stream(&format!("queue{shard}")).await)).await;
    let shard = queues.iter().position(|queue| queue["error"].is_null()).unwrap();
    mesh.nats.request(&format!("reach.default.queue{shard}.other"), "\u{7f}pointer").await;
    let key = format!("$KV.reach-default-tasks.{:032x}", 1);
    mesh.nats.request(&key, "\u{7f}record").await;
    sidecar.settled(&sidecar.submit(json!({"target": "a"})).await).await;

    until("a later task's entry is cleaned away", async || mesh.nats.stream("settled").await["state"]["messages"] == 0)
        .await;
    let kept = mesh.nats.request("$JS.API.STREAM.MSG.GET.KV_reach-default-tasks", json!({"last_by_subj": key})).await;
    assert!(kept["error"].is_null(), "{kept}");
}

#[tokio::test]
async fn a_sidecar_without_the_flag_keeps_work_for_as_long_as_another_was_told_to() {
    let mesh = Mesh::start().await;
    let cleaners = async || mesh.nats.keys("duties").await.into_iter().filter(|key| key.starts_with("retention-"));
    let _told = mesh.sidecar_with(&["--retention", "7d", "--job-retention", "90d"]).await;
    until("it cleans", async || cleaners().await.count() == 1).await;

    let _untold = mesh.sidecar().await;
    sleep(seconds(0.5)).await;

    assert_eq!(Vec::from_iter(cleaners().await), ["retention-604800000-7776000000"]);
}
