//! What the last release stored opens whole. `make test-all` builds that release, and fetches its nats-server.

use std::{path::PathBuf, process::Command};

use crate::support::*;

fn old_server() -> PathBuf {
    format!("{TOOLS}/released/nats-server").into()
}

pub fn released(workspace: &Workspace, arguments: &[&str]) -> Command {
    workspace.command_of(&format!("{TOOLS}/released/reach"), arguments)
}

async fn a_data_folder_opens_whole(server: PathBuf) {
    let (workspace, agent) = (Workspace::new(), Agent::start(async |call| call.echo().await).await);
    let mut up = released(&workspace, &["up"]);
    up.env("REACH_NATS_SERVER", server);
    let mut old = Sidecar::start(up).await;
    let token = Workspace::output(released(&workspace, &["token", "ann"])).await.ok();
    let operator_token = Workspace::output(released(&workspace, &["token", "--operator"])).await.ok();
    let mut worker = Lab::spawn_worker(released(&workspace, &["worker", "--allow", "ann"])).await;
    let (ann, large) = (old.with_token(&token), json!("é".repeat(400_000)));
    for id in ["echo", "away"] {
        old.register(id, &agent, json!({})).await;
    }
    old.delete("/v1/agents/away").await.is(204);
    let keyed =
        json!({"target": "echo", "capability": "work", "request_id": "key", "trace_id": "trace", "payload": large});
    let settled = ann.route(keyed.clone()).await.ok()["task_id"].take();
    ann.post("/v1/ratings", json!({"task_id": settled, "rating": 4}).to_string()).await.ok();
    let failed = ann.submit(json!({"target": "echo", "payload": {"status": 500}})).await;
    let queued = [
        ann.submit(json!({"target": "away", "payload": 1})).await,
        ann.submit(json!({"target": "away", "payload": large})).await,
    ];
    let ended_job = ann.submit_job(script("echo logged; head -c 3000000 /dev/zero >weights")).await;
    tokio::join!(ann.settled(&failed), ann.succeeded(&ended_job));
    worker.terminate().await;
    let queued_job = ann.submit_job(json!({"command": "cat given", "files": {"given": "waited"}})).await;
    let (task_before, job_before) = (ann.task(&failed).await, ann.job(&ended_job).await);
    assert!(old.process.terminate().await.success());

    let new = workspace.up(&[]).await;
    let (ann, runs) = (new.with_token(&token), agent.runs());
    assert_eq!(new.with_token(&operator_token).get("/v1/status").await.ok()["caller"], "operator");
    new.route(json!({"target": "echo", "sender": "ann"})).await.error(401, "token_required");
    assert_eq!((ann.task(&failed).await, ann.job(&ended_job).await), (task_before, job_before));
    assert!(ann.route(keyed).await.ok()["reply"] == large && agent.runs() == runs);
    assert_eq!(ann.get("/v1/tasks").await.ok()["tasks"].as_array().unwrap().len(), 4);
    assert_eq!(ann.get("/v1/traces/trace").await.ok()["calls"][0]["task_id"], settled);
    assert_eq!(
        (ann.log(&ended_job).await, ann.artifact(&ended_job, "weights").await.len()),
        ("logged\n".into(), 3_000_000)
    );

    for id in ["echo", "away"] {
        new.register(id, &agent, json!({})).await;
    }
    assert_eq!(new.get("/v1/agents/echo").await.ok()["stats"]["rating"], 4.0);
    assert!(ann.settled(&queued[0]).await["reply"] == 1 && ann.settled(&queued[1]).await["reply"] == large);
    let _worker = Lab::spawn_worker(workspace.command(&["worker", "--allow", "ann"])).await;
    assert_eq!(ann.succeeded(&queued_job).await, "waited");
}

#[tokio::test]
async fn a_data_folder_from_nats_server_2_9_opens_whole() {
    a_data_folder_opens_whole(old_server()).await;
}

#[tokio::test]
async fn a_data_folder_from_the_current_server_opens_whole() {
    a_data_folder_opens_whole(nats_program()).await;
}

#[tokio::test]
async fn a_machine_that_joined_the_last_release_stays_joined_until_all_invitations_are_revoked() {
    let (laptop, server, address) = (Workspace::new(), Workspace::new(), format!("127.0.0.1:{}", free_port()));
    let mut old = Sidecar::start(released(&laptop, &["up", "--nats-listen", &address])).await;
    let join = Workspace::output(released(&laptop, &["invite"])).await.ok();
    let joined = Sidecar::start(released(&server, &["up", "--join", &join])).await;
    let _agent = joined.echo("a").await;
    old.process.terminate().await;

    let mut new = laptop.up(&["--nats-listen", &address]).await;
    laptop.reach(&["invite", "--name", "other"]).await.ok();
    laptop.reach(&["invite", "--revoke", "other"]).await.ok();
    let token = server.reach(&["token", "--operator", "--join", &join]).await.ok();
    let call = json!({"capability": "work", "request_id": "key", "payload": 7});
    assert_eq!(new.with_token(&token).route(call).await.ok()["reply"], 7);

    new.process.terminate().await;
    let revoked = laptop.up(&["--nats-listen", &address, "--revoke-invitations"]).await;
    revoked.with_token(&token).get("/v1/tasks").await.error(401, "bad_token");
}

#[tokio::test]
async fn an_external_2_9_server_is_refused_with_the_reason() {
    let (workspace, port) = (Workspace::new(), free_port().to_string());
    let flags = ["-a", "127.0.0.1", "-p", &port, "-js", "-sd", "store"];
    let server = Process::spawn(Command::new(old_server()).args(flags).current_dir(workspace.path("")));
    until("it is ready", async || server.log().contains("Server is ready")).await;
    let refusal =
        workspace.reach(&["up", "--listen", "127.0.0.1:0", "--nats", &format!("127.0.0.1:{port}")]).await.failure();
    assert_mentions(&refusal, "2.9.10 cannot sync every write");
    assert_mentions(&refusal, "Upgrade that server");
}
