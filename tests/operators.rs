//! Who becomes an operator: not a process that has lost its variables, an ended token or a revoked machine.

use std::process::Command;

use crate::support::*;

const REACH: &str = env!("CARGO_BIN_EXE_reach");

#[tokio::test]
async fn nothing_below_an_agent_or_a_job_falls_back_on_the_data_folders_credentials() {
    let workspace = Workspace::new();
    let sidecar = workspace.up(&[]).await;
    let bare = format!("setsid env -i {REACH} --data-dir {}", workspace.path("data").display());
    let script =
        format!("{bare} task list 2>&1; {bare} token --operator 2>&1; {bare} --as-operator task list --json; true");
    let check = |printed: &str| {
        for expected in ["token_required", "runs below an agent or a job", "next_cursor"] {
            assert_mentions(printed, expected);
        }
        assert!(!printed.contains("reach_"), "{printed}");
    };
    workspace.write("agent.yaml", "name: nosy");

    check(&workspace.reach(&["run", "agent.yaml", "--", "sh", "-c", &script]).await.ok());
    let _agent = Process::spawn(&mut workspace.command(&["run", "agent.yaml", "--exec", "--", "sh", "-c", &script]));
    sidecar.until_live_instances("nosy", 1).await;
    check(&workspace.reach(&["call", "nosy"]).await.ok());
    let _worker = Lab::spawn_worker(workspace.command(&["worker"])).await;
    workspace.write("job/run.sh", &script);
    let mut submit = workspace.command(&["job", "submit", "--follow", "--", "sh", "run.sh"]);
    submit.current_dir(workspace.path("job"));
    check(&Workspace::output(submit).await.ok());
}

#[tokio::test]
async fn a_token_and_its_sessions_end_when_it_expires() {
    let workspace = Workspace::new();
    let sidecar = workspace.up(&[]).await;
    let brief = sidecar.with_token(&workspace.reach(&["token", "ann", "--expires", "3s"]).await.ok());
    let lasting = sidecar.with_token(&workspace.reach(&["token", "--viewer", "--expires", "30d"]).await.ok());
    let link = brief.post("/v1/links", "").await.ok();
    let session = sidecar.post("/v1/sessions", link.to_string()).await.ok()["token"].take();
    let session = sidecar.with_token(session.as_str().unwrap());
    session.get("/v1/tasks").await.ok();

    until("it has expired", async || brief.get("/v1/tasks").await.status == 401).await;
    session.get("/v1/tasks").await.error_mentioning(401, "bad_token", "expired");
    assert_eq!(lasting.get("/v1/status").await.ok()["caller"], "viewer");
    let listed = workspace.reach(&["token", "--list", "--json"]).await.json();
    let viewer = listed["tokens"].as_array().unwrap().iter().find(|token| token["holder"] == "viewer").unwrap();
    assert!(viewer["expires"].as_u64().unwrap().abs_diff(viewer["created"].as_u64().unwrap() + 30 * 86_400) < 5);
}

#[tokio::test]
async fn revoking_a_machine_cuts_it_off_and_ends_its_tokens_and_leaves_the_others_alone() {
    let (laptop, elsewhere, address) = (Workspace::new(), Workspace::new(), format!("127.0.0.1:{}", free_port()));
    let mut home = laptop.up(&["--nats-listen", &address]).await;
    let invited = laptop.reach(&["invite", "--name", "gone"]).await;
    assert_mentions(&invited.stderr, "trusted like an operator");
    let (gone, kept) = (invited.ok(), laptop.reach(&["invite", "--name", "kept"]).await.ok());
    let (cut_off, other) = (elsewhere.up(&["--join", &gone]).await, elsewhere.up(&["--join", &kept]).await);
    let token_by = async |join| home.with_token(&elsewhere.reach(&["token", "--operator", "--join", join]).await.ok());
    let (of_gone, of_kept) = (token_by(&gone).await, token_by(&kept).await);
    let own = home.with_token(&laptop.reach(&["token", "ann"]).await.ok());
    let agent = other.echo("a").await;

    let revoking = async {
        agent.until_runs(1).await;
        assert_mentions(&laptop.reach(&["invite", "--revoke", "gone"]).await.stderr, "1 token that it made");
    };
    let (under_way, ()) = tokio::join!(home.call("a", json!({"sleep": 1})), revoking);

    under_way.ok();
    until("it is cut off", async || !cut_off.is_ready().await).await;
    of_gone.get("/v1/tasks").await.error(401, "bad_token");
    of_kept.get("/v1/tasks").await.ok();
    for sidecar in [&home, &other] {
        assert_eq!(sidecar.metric("reach_broker_reconnects_total", &[]).await, 0.0);
    }
    assert_mentions(&elsewhere.reach(&["token", "--list", "--join", &gone]).await.failure(), "revoked");
    assert_mentions(&laptop.reach(&["invite", "--revoke", "gone"]).await.failure(), "no machine is named");
    assert_eq!(laptop.reach(&["invite", "--list", "--json"]).await.json()["machines"][0]["name"], "kept");

    home.restart().await;
    elsewhere.reach(&["token", "--list", "--join", &kept]).await.ok();
    elsewhere.reach(&["token", "--list", "--join", &gone]).await.failure();
    home.process.terminate().await;
    let listen = home.url.trim_start_matches("http://");
    let _anew = Process::spawn(&mut laptop.command(&["up", "--listen", listen, "--revoke-invitations"]));
    until("it is back", async || home.is_ready().await).await;
    of_kept.get("/v1/tasks").await.error(401, "bad_token");
    own.get("/v1/tasks").await.ok();
}

#[tokio::test]
async fn the_api_is_served_over_tls_to_commands_that_trust_its_certificate() {
    let (workspace, elsewhere) = (Workspace::new(), Workspace::new());
    for name in ["server", "other"] {
        let making = format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=reach \
             -addext subjectAltName=DNS:localhost -keyout {name}.key -out {name}.pem"
        );
        let output = Command::new("sh").args(["-c", &making]).current_dir(workspace.path("")).output().unwrap();
        assert!(output.status.success());
    }
    let (port, mismatched) = (free_port(), ["up", "--tls-cert", "server.pem", "--tls-key", "other.key"]);
    assert_mentions(&workspace.reach(&mismatched).await.failure(), "--tls-key is not the key of --tls-cert");
    let address = format!("127.0.0.1:{port}");
    let flags = ["up", "--listen", &address, "--tls-cert", "server.pem", "--tls-key", "server.key"];
    let _sidecar = Process::spawn(&mut workspace.command(&flags));
    until("local commands reach it", async || workspace.reach(&["task", "list"]).await.succeeded).await;
    let token = workspace.reach(&["token", "ann"]).await.ok();
    let list = async |host: &str, ca_file: Option<&str>| {
        let mut command = elsewhere.command(&["task", "list", "--url", &format!("https://{host}:{port}")]);
        command.env("REACH_TOKEN", &token).envs(ca_file.map(|name| ("REACH_CA_FILE", workspace.path(name))));
        Workspace::output(command).await
    };

    list("localhost", Some("server.pem")).await.ok();
    for (host, ca_file) in [("localhost", None), ("localhost", Some("other.pem")), ("127.0.0.1", Some("server.pem"))] {
        assert_mentions(&list(host, ca_file).await.failure(), "no secure connection");
    }
    assert_mentions(&list("localhost", Some("server.key")).await.failure(), "holds no certificate");
    Caller::at(&address).get("/v1/status").await.error_mentioning(400, "bad_request", "https://");
}
