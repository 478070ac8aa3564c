//! Jobs on a host reached through a real sshd on loopback.

use std::process::Command;

use crate::{image::shell, support::*};

/// A server with keys of its own, whose sessions start in the folder `remote`, and a way to it that can be cut.
struct Host {
    relay: Relay,
    _sshd: Process,
}

impl Host {
    async fn start(lab: &Lab) -> Self {
        let (port, folder) = (free_port(), lab.mesh.path("").display().to_string());
        let relay = Relay::to(port).await;
        shell(&format!(
            r#"cd {folder}; mkdir remote; for key in host user other; do ssh-keygen -q -t ed25519 -N '' -f $key.key; done
            echo "[127.0.0.1]:{} $(cat host.key.pub)" >known_hosts; [ "$EUID" != 0 ] || mkdir -p /run/sshd"#,
            relay.port
        ));
        let session = format!(
            "echo Welcome; cd {folder}remote && PATH={folder}bin:/usr/bin:/bin LAB={folder} exec sh -c \"$SSH_ORIGINAL_COMMAND\""
        );
        let server = format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {folder}host.key\nAuthorizedKeysFile {folder}user.key.pub\nStrictModes no\n\
             PidFile none\nUsePAM yes\nPasswordAuthentication no\nKexAlgorithms curve25519-sha256\nForceCommand {session}\n"
        );
        lab.mesh.write("sshd_config", server);
        let client =
            format!("Host gpu\n  HostName 127.0.0.1\n  Port {}\n  IdentityFile {folder}user.key\n", relay.port);
        lab.mesh.write(
            "ssh_config",
            format!(
                "{client}Host *\n  UserKnownHostsFile {folder}known_hosts\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            ),
        );
        let sshd =
            Process::spawn(Command::new("/usr/sbin/sshd").args(["-D", "-e", "-f"]).arg(lab.mesh.path("sshd_config")));
        until("sshd listens", async || sshd.log().contains("listening")).await;
        Self { relay, _sshd: sshd }
    }
}

const FLAGS: [&str; 4] = ["--ssh", "gpu", "--ssh-config", "ssh_config"];

#[tokio::test]
async fn a_job_runs_on_the_host_of_an_openags_config_with_its_files_cards_and_secrets_and_its_outputs_come_back() {
    let lab = Lab::start().await;
    let host = Host::start(&lab).await;
    lab.set_cards(&[H100; 3]);
    let server = format!(
        "{{name: gpu-server-1, host: 127.0.0.1, port: {}, key_file: ~/user.key, gpus: [1, 2]}}",
        host.relay.port
    );
    lab.mesh.write("config.yaml", format!("remote_servers:\n  - {server}\n"));
    let mut command = lab.worker_command(&[
        "--config",
        "config.yaml",
        "--ssh-config",
        "ssh_config",
        "--secret",
        "KEY",
        "--profile",
        "gone=/absent",
    ]);
    command.env("KEY", "it's secret");
    let _worker = Lab::spawn_worker(command).await;
    let run = "printf '%s|' \"$@\" \"$TEXT\" \"$KEY\" $CUDA_VISIBLE_DEVICES; pwd | grep -c /remote/; rm stale.csv; echo 1 >'a b'; echo 2 >$REACH_OUTPUT_DIR/best; exit 5";
    let awkward = "it's $(touch pwned) `id` \"quoted\"\nnext";
    let files = json!({"run.sh": run, "same": "", "stale.csv": ""});
    let id = lab.submit_job(json!({"command": ["sh", "run.sh", awkward], "files": files, "env": {"TEXT": awkward}, "gpus": 2, "outputs": ["a*", "*.csv"], "secrets": ["KEY"]})).await;
    let job = lab.ended(&id).await;
    assert_eq!(lab.log(&id).await, format!("{awkward}|{awkward}|***|1,2|1\n"));
    assert_eq!((&job["exit_code"], &job["attempts"][0]["host"]), (&json!(5), &json!("gpu-server-1")));
    assert_eq!(
        (lab.artifact_paths(&id).await, lab.artifact(&id, "best").await),
        (vec!["a b".into(), "best".into()], "2\n".into())
    );
    until("its folder there is removed", async || {
        shell(&format!("find {:?} -name {id}", lab.mesh.path("remote"))).is_empty()
    })
    .await;
    let slip = lab.submit_job(json!({"command": "echo 1 >result", "outputs": ["results"]})).await;
    lab.succeeded(&slip).await;
    let left = lab.get(&format!("/v1/jobs/{slip}/artifacts")).await.ok()["artifacts"][0]["left_at"].take();
    assert_mentions(left.as_str().unwrap(), "gpu-server-1:");
    assert_eq!(shell(&format!("find {:?} -name result | xargs cat", lab.mesh.path("remote"))).trim(), "1");
    let unready = lab.submit_job(json!({"command": "true", "profile": "gone"})).await;
    until("the job waits for the host to have its profile", async || {
        lab.job(&unready).await["reason"].to_string().contains("there is no /absent on this machine")
    })
    .await;
    assert!(lab.run_job(job_with_requirement(&lab).await).await.ends_with("hello from a wheel\n"));
}

#[tokio::test]
async fn a_job_runs_once_and_its_log_is_whole_though_ssh_is_away_for_ten_seconds() {
    let lab = Lab::start().await;
    let mut host = Host::start(&lab).await;
    let _worker = lab.worker(&FLAGS).await;
    let id = lab.submit_job(script("echo ran >>$LAB/runs; for n in $(seq 120); do echo $n; sleep 0.1; done")).await;
    lab.until_logged(&id, "5").await;
    host.relay.cut().await;
    sleep(seconds(10.0)).await;
    host.relay.mend().await;
    assert_eq!(lab.succeeded(&id).await, (1..=120).map(|n| format!("{n}\n")).collect::<String>());
    assert_eq!(lab.read("runs"), "ran");
}

#[tokio::test]
async fn a_cancel_the_commands_end_and_the_workers_death_each_end_the_whole_tree_there() {
    let lab = Lab::start().await;
    let _host = Host::start(&lab).await;
    let mut worker = lab.worker(&FLAGS).await;
    let start = async |name: &str, rest: &str| {
        let escape =
            format!("(setsid sh -c '(trap \"\" TERM; exec sleep 100) & echo $! >$LAB/{name}' &); sleep 0.2; {rest}");
        (lab.submit_job(script(&escape)).await, lab.until_written(name).await)
    };
    let (id, pid) = start("cancelled", "trap 'exit 0' TERM; sleep 100 & wait").await;
    assert_eq!((&lab.cancel_job(&id).await["status"], is_alive(&pid)), (&json!("cancelled"), false));
    let (id, pid) = start("finished", "true").await;
    lab.succeeded(&id).await;
    assert!(!is_alive(&pid));
    let (_, pid) = start("orphaned", "sleep 100").await;
    worker.kill();
    until("it is ended", async || !is_alive(&pid)).await;
}

#[tokio::test]
async fn two_workers_that_share_a_host_never_give_out_the_same_card() {
    let lab = Lab::start().await;
    let _host = Host::start(&lab).await;
    lab.set_cards(&[H100]);
    let _workers = join_all((0..2).map(|_| lab.worker(&FLAGS))).await;
    join_all(
        (0..4).map(|_| lab.run_job(json!({"command": "mkdir $LAB/card && sleep 0.5 && rmdir $LAB/card", "gpus": 1}))),
    )
    .await;
}

#[tokio::test]
async fn a_host_with_another_key_is_refused_at_the_start() {
    let lab = Lab::start().await;
    let host = Host::start(&lab).await;
    lab.mesh.write("known_hosts", format!("[127.0.0.1]:{} {}\n", host.relay.port, lab.read("other.key.pub")));
    assert_mentions(&Workspace::output(lab.worker_command(&FLAGS)).await.failure(), "Host key verification failed");
}

#[tokio::test]
async fn an_agents_job_is_confined_on_the_host() {
    let lab = Lab::start().await;
    let _host = Host::start(&lab).await;
    lab.set_cards(&[H100]);
    lab.mesh.write("remote/key", "private");
    let _worker = lab.worker(&[&FLAGS[..], &["--allow", "ann"]].concat()).await;
    let (ann, key) = (lab.with_token(&lab.mesh.token("ann").await), lab.mesh.path("remote/key"));
    let tries = format!("cat {key:?} ../remote.sh /proc/$$/fd/*/../remote/key 2>/dev/null; echo \"[$LAB] $TEXT\"");
    let job = json!({"command": format!("{tries}; touch made $REACH_OUTPUT_DIR/kept ~/own"), "gpus": 1});
    let id = ann.submit_job(with(job, json!({"env": {"TEXT": "it's"}}))).await;

    assert_eq!(ann.succeeded(&id).await, "[] it's\n");
    assert_eq!(ann.artifact_paths(&id).await, ["kept", "made"]);
    assert_mentions(&ann.run_job(job_with_requirement_of(&ann, &lab).await).await, "hello from a wheel");
    let slow = ann.submit_job(script("ls ~; sleep 60")).await;
    ann.until_logged(&slow, "own").await;
    assert_eq!(ann.cancel_job(&slow).await["status"], "cancelled");
    assert_eq!(lab.run_job(script(&format!("cat {key:?}"))).await, "private");
}
