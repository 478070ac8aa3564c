//! Creating and sizing a mesh's streams, on servers and accounts of every shape.

use crate::support::*;

fn limited_to(size: &str) -> String {
    format!("jetstream {{ store_dir: store, max_file_store: {size} }}")
}

async fn size_of(nats: &Nats, store: &str) -> f64 {
    nats.stream(store).await["config"]["max_bytes"].as_f64().unwrap()
}

async fn account_with(limits: &str) -> Mesh {
    let accounts = format!("accounts {{ A {{ jetstream {{ {limits} }}, users: [{{user: a, password: a}}] }} }}");
    Mesh::on(Nats::start(&format!("{accounts}\nno_auth_user: a")).await)
}

/// Uses every kind of stream.
async fn assert_works(workspace: &Workspace, flags: &[&str]) {
    let sidecar = workspace.up(flags).await;
    let _agent = sidecar.echo("a").await;
    let token = workspace.reach(&["token", "--operator"]).await.ok();
    let (operator, large) = (sidecar.with_token(&token), json!("x".repeat(300_000)));
    assert!(operator.settled(&operator.submit(json!({"target": "a", "payload": large})).await).await["reply"] == large);
    let _worker = Lab::spawn_worker(workspace.command(&["worker"])).await;
    assert_eq!(operator.run_job(script("echo done")).await, "done\n");
}

#[tokio::test]
async fn a_short_budget_is_shared_in_proportion_and_logged_and_the_shares_grow_with_it() {
    let mut mesh = Mesh::on(Nats::configured(&limited_to("1GB")).await);
    let mut sidecar = mesh.sidecar().await;
    let (tasks, files) = (size_of(&mesh.nats, "tasks").await, size_of(&mesh.nats, "files").await);
    assert!(files > 4e8 && (files / tasks - 8.0).abs() < 0.01, "{tasks} {files}");
    assert_mentions(&sidecar.process.log(), "share what there is");

    mesh.nats.reconfigure(&limited_to("100GB")).await;
    sidecar.restart().await;
    assert_eq!(size_of(&mesh.nats, "files").await, (32_u64 << 30) as f64);
}

#[tokio::test]
async fn a_restart_with_far_less_room_loses_nothing() {
    let mut lab = Lab::on(Mesh::on(Nats::configured(&limited_to("100GB")).await), &[]).await;
    let mut worker = lab.worker(&[]).await;
    let job = lab.submit_job(script("head -c 30000000 /dev/zero >weights")).await;
    lab.succeeded(&job).await;
    worker.terminate().await;
    lab.sidecar.process.terminate().await;

    // A server before 2.12.5 now starts without the streams whose reservations do not fit.
    lab.mesh.nats.reconfigure(&limited_to("64MB")).await;
    lab.sidecar.restart().await;

    assert_eq!(lab.artifact(&job, "weights").await.len(), 30_000_000);
}

#[tokio::test]
async fn a_change_of_size_or_replicas_leaves_the_other_settings() {
    let mesh = Mesh::start().await;
    drop(mesh.sidecar().await);
    let mut config = mesh.nats.stream("tasks").await["config"].take();
    config["compression"] = "s2".into();
    config["metadata"]["owner"] = "the lab".into();
    config["allow_atomic"] = true.into();
    let before = mesh.nats.request("$JS.API.STREAM.UPDATE.KV_reach-default-tasks", config).await["config"].take();

    drop(mesh.sidecar_with(&["--max-storage", "64MiB", "--replicas", "1"]).await);
    drop(mesh.sidecar().await);

    let after = mesh.nats.stream("tasks").await["config"].take();
    assert_eq!((&after["max_bytes"], &after["compression"]), (&json!(32 << 20), &json!("s2")));
    assert_eq!((&after["metadata"]["owner"], &after["allow_atomic"]), (&json!("the lab"), &before["allow_atomic"]));
}

#[tokio::test]
async fn it_works_within_an_accounts_limits() {
    let limits = [
        "max_consumers: 50, max_streams: 30, max_ack_pending: 1000",
        "max_bytes_required: true, max_file: 2GB",
        "max_bytes_required: true, disk_max_stream_bytes: 100MB, max_mem: 0",
    ];
    for limits in limits {
        let mesh = account_with(limits).await;
        assert_works(&mesh, &["--nats", &mesh.nats.url()]).await;
    }
}

#[tokio::test]
async fn a_limit_that_a_mesh_cannot_live_with_is_named_at_the_start() {
    for (limits, flags, setting) in [
        ("max_streams: 10", &[][..], "max_streams"),
        ("max_bytes_required: true, max_file: 1MB", &[], "max_file"),
        ("max_file: 100MB", &["--max-storage", "1GiB"], "--max-storage"),
        ("max_file: 100MB", &["--replicas", "3"], "--replicas"),
    ] {
        let mesh = account_with(limits).await;
        let url = mesh.nats.url();
        let arguments = [&["up", "--listen", "127.0.0.1:0", "--nats", &url], flags].concat();
        assert_mentions(&mesh.reach(&arguments).await.failure(), setting);
    }
}

#[tokio::test]
async fn it_works_on_two_nodes() {
    let nodes = Nats::cluster(2).await;
    assert_works(&Workspace::new(), &["--nats", &nodes[0].url()]).await;
    assert_eq!(nodes[0].stream("tasks").await["config"]["num_replicas"], 2);
}

#[tokio::test]
async fn it_works_on_a_leaf_node_with_its_own_domain_or_the_hubs() {
    let port = free_port();
    let in_domain = |name| format!("server_name: {name}\njetstream {{ store_dir: store, domain: {name} }}");
    let hub = Nats::configured(&format!("{}\nleafnodes {{ listen: \"127.0.0.1:{port}\" }}", in_domain("hub"))).await;
    let remote = format!("leafnodes {{ remotes: [{{ url: \"nats://127.0.0.1:{port}\" }}] }}");
    let leaf = Nats::configured(&format!("{}\n{remote}", in_domain("leaf"))).await;
    until("the leaf has joined", async || leaf.process.log().contains("JetStream using domains")).await;

    let (workspace, url) = (Workspace::new(), leaf.url());
    assert_works(&Workspace::new(), &["--nats", &url, "--nats-domain", "hub"]).await;
    assert_eq!(hub.stream("tasks").await["state"]["messages"], 1);
    assert_mentions(
        &workspace.reach(&["up", "--listen", "127.0.0.1:0", "--nats", &url]).await.failure(),
        "--nats-domain",
    );
    let sidecar = workspace.up(&["--nats", &url, "--mesh", "own"]).await;
    let _agent = sidecar.echo("a").await;
    sidecar.route(json!({"target": "a", "request_id": "key"})).await.ok();
}

#[tokio::test]
async fn sidecars_that_start_at_once_reserve_the_stores_room_once() {
    let mesh = Mesh::start().await;
    let sidecars = join_all((0..8).map(|_| mesh.sidecar())).await;

    let mut sizes = 0;
    for store in ["tasks", "blobs", "jobs", "files", "calls", "failures", "budgets"] {
        sizes += mesh.nats.stream(store).await["config"]["max_bytes"].as_u64().unwrap();
    }
    let reserved = mesh.nats.request("$JS.API.INFO", "").await["reserved_storage"].as_u64().unwrap();
    // Version 2.10 counts each stream without a limit as -1.
    assert!(reserved.abs_diff(sizes) < 100, "{reserved} bytes are reserved for {sizes}");
    let _agent = sidecars[0].echo("a").await;
    sidecars[7].route(json!({"target": "a", "request_id": "key"})).await.ok();
}
