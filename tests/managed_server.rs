//! The nats-server that `reach up` runs by default.

use std::{fs, net::TcpStream, os::unix::fs::PermissionsExt, process::Command};

use rustix::process::{Pid, kill_process};

use crate::support::*;

fn server_address(workspace: &Workspace) -> String {
    let login: Value = serde_json::from_slice(&fs::read(workspace.path("data/nats/login.json")).unwrap()).unwrap();
    format!("127.0.0.1:{}", login["port"])
}

fn server_of(owner: &Sidecar) -> Pid {
    let children = Command::new("pgrep").args(["-P", &owner.process.id().to_string(), "nats-server"]).output().unwrap();
    Pid::from_raw(String::from_utf8(children.stdout).unwrap().trim().parse().unwrap()).unwrap()
}

#[tokio::test]
async fn it_is_private_and_shared_through_the_data_folder() {
    let workspace = Workspace::new();
    let (first, second) = tokio::join!(workspace.up(&[]), workspace.up(&[]));
    let _agent = first.echo("worker").await;
    second.with_token(&workspace.reach(&["token", "a"]).await.ok()).call("worker", json!({})).await.ok();

    for secret in ["data/nats/login.json", "data/nats/server.conf"] {
        assert_eq!(fs::metadata(workspace.path(secret)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert_mentions(
        &workspace.reach(&["token", "a", "--nats", &server_address(&workspace)]).await.failure(),
        "credentials",
    );
    assert_mentions(&fs::read_to_string(workspace.path("data/nats/server.conf")).unwrap(), "always");
}

#[tokio::test]
async fn it_is_restarted_when_it_dies_and_calls_ride_that_out() {
    let workspace = Workspace::new();
    let (owner, other) = (workspace.up(&[]).await, workspace.up(&[]).await);
    let _agent = other.echo("worker").await;

    kill_process(server_of(&owner), Signal::KILL).unwrap();

    until("it has reconnected", async || owner.metric("reach_broker_reconnects_total", &[]).await == 1.0).await;
    owner.call("worker", json!({})).await.ok();
}

#[tokio::test]
async fn it_dies_with_its_owner_and_its_data_outlives_both() {
    let workspace = Workspace::new();
    let mut owner = workspace.up(&[]).await;
    let _agent = owner.echo("worker").await;
    let token = workspace.reach(&["token", "a"]).await.ok();

    owner.restart().await;
    owner.with_token(&token).call("worker", json!({})).await.ok();

    owner.process.kill();
    until("the server is gone", async || TcpStream::connect(server_address(&workspace)).is_err()).await;
    assert_mentions(&workspace.reach(&["token", "a"]).await.failure(), "no `reach up` is running");

    owner.restart().await;
    assert!(owner.process.terminate().await.success());
    assert!(TcpStream::connect(server_address(&workspace)).is_err());
}

#[tokio::test]
async fn another_sidecar_takes_it_over_when_its_owner_stops() {
    let workspace = Workspace::new();
    let (mut owner, near, far) = (workspace.up(&[]).await, workspace.up(&[]).await, workspace.up(&[]).await);
    let _agent = far.echo("worker").await;

    owner.process.terminate().await;

    until("it has reconnected", async || near.metric("reach_broker_reconnects_total", &[]).await == 1.0).await;
    near.call("worker", json!({})).await.ok();
}

#[tokio::test]
async fn a_copy_of_the_stopped_servers_folder_restores_tokens_tasks_and_jobs_elsewhere() {
    let (old, new, mut agent) = (Workspace::new(), Workspace::new(), Agent::echo().await);
    let mut sidecar = old.up(&[]).await;
    let (token, mut worker) =
        (old.reach(&["token", "ann"]).await.ok(), Lab::spawn_worker(old.command(&["worker", "--allow", "ann"])).await);
    let ann = sidecar.with_token(&token);
    sidecar.register("echo", &agent, json!({})).await;
    let (done, job) = (
        ann.submit(json!({"target": "echo", "payload": 1})).await,
        ann.submit_job(script("echo 2 | tee result")).await,
    );
    tokio::join!(ann.settled(&done), ann.succeeded(&job));
    agent.crash().await;
    let waiting = ann.submit(json!({"target": "echo", "payload": 3})).await;
    worker.terminate().await;
    sidecar.process.terminate().await;

    let copying = format!(
        "mkdir -m 700 {1:?} && tar -C {0:?} -czf - nats | tar -C {1:?} -xzf -",
        old.path("data"),
        new.path("data")
    );
    assert!(std::process::Command::new("sh").args(["-c", &copying]).status().unwrap().success());
    let restored = new.up(&[]).await;
    let (ann, _agent) = (restored.with_token(&token), restored.echo("echo").await);
    assert_eq!((&ann.task(&done).await["reply"], &ann.settled(&waiting).await["reply"]), (&json!(1), &json!(3)));
    assert_eq!((ann.log(&job).await, ann.artifact(&job, "result").await), ("2\n".into(), "2\n".into()));
}
