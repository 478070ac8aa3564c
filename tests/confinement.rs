//! Agents' jobs, at a worker that is not root.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use crate::support::*;

const NOBODY: u32 = 65534;

struct Shared {
    lab: Lab,
    ann: Caller,
    bob: Caller,
    worker: Process,
}

impl Shared {
    /// The worker's user owns the whole workspace, so only the confinement keeps a job from it.
    async fn start() -> Self {
        let lab = Lab::start().await;
        let (ann, bob) = tokio::join!(lab.mesh.token("ann"), lab.mesh.token("bob"));
        for name in ["home/.ssh/key", "shared/set", "shared/reach/secret", "scratch/old"] {
            lab.mesh.write(name, "private");
        }
        // Root's own folders may be closed to that user.
        fs::copy(env!("CARGO_BIN_EXE_reach"), lab.mesh.path("bin/reach")).unwrap();
        let flags = ["worker", "--allow", "*", "--slots", "4", "--mount", "sets=shared:ro", "--mount", "out=scratch"];
        let mut command = lab.mesh.command_of("bin/reach", &flags);
        command.envs(lab.worker_command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("HOME", lab.mesh.path("home")).env("REACH_DATA_DIR", lab.mesh.path("shared/reach"));
        if rustix::process::getuid().is_root() {
            assert!(
                Command::new("chown").args(["-R", "65534:65534"]).arg(lab.mesh.path("")).status().unwrap().success()
            );
            command.uid(NOBODY).gid(NOBODY).env("PATH", format!("{}:/usr/bin:/bin", lab.mesh.path("bin").display()));
        }
        let worker = Lab::spawn_worker(command).await;
        Self { ann: lab.with_token(&ann), bob: lab.with_token(&bob), lab, worker }
    }
}

#[tokio::test]
async fn an_agents_job_reaches_only_its_own_folders_mounts_and_processes() {
    let Shared { lab, ann, bob, worker } = &Shared::start().await;
    lab.set_cards(&[H100]);
    let anns = ann
        .submit_job(script("echo private | tee secret ~/secret /tmp/secret >/dev/shm/secret; echo $PWD ~; sleep 987"))
        .await;
    ann.until_logged(&anns, "\n").await;
    let log = ann.log(&anns).await;
    let (her_folder, her_home) = log.trim().split_once(' ').unwrap();
    let attempts = [
        "cat $LAB/home/.ssh/key".into(),
        "touch $LAB/home/new".into(),
        "cat $LAB/shared/reach/secret".into(),
        "cat sets/reach/secret".into(),
        "touch sets/reach/new".into(),
        "touch sets/new".into(),
        "cat $LAB/data/sidecars/*".into(),
        "cat ../../../id".into(),
        "touch ../new".into(),
        "touch $LAB/bin/new".into(),
        "touch /var/tmp/new".into(),
        "touch /new".into(),
        "cat /tmp/secret".into(),
        "cat /dev/shm/secret".into(),
        "reach token --operator --as-operator --data-dir $LAB/data".into(),
        "grep -l 98[7] /proc/*/cmdline".into(),
        "ls /proc/$$/fd/*/../home".into(),
        "umount -l sets/reach".into(),
        format!("cat {her_folder}/secret"),
        format!("touch {her_folder}/new"),
        format!("cat {her_home}/secret"),
        format!("kill -0 {}", worker.id()),
    ];
    let tries: String =
        attempts.iter().map(|attempt| format!("if ({attempt}) >/dev/null 2>&1; then echo '{attempt}'; fi\n")).collect();
    let allowed = "set -e; cat sets/set; touch out/new made ~/own /tmp/own /dev/shm/own $REACH_OUTPUT_DIR/kept";
    // A variable of the job's must not act before it is confined.
    let env = json!({"PATH": format!("/nowhere:/usr/bin:/bin:{}", lab.mesh.path("home/.ssh").display())});
    let files = json!({"run.sh": format!("{tries}{allowed}")});
    let job = bob
        .submit_job(json!({"command": "sh run.sh", "files": files, "env": env, "mounts": ["sets", "out"], "gpus": 1}))
        .await;

    assert_eq!(bob.succeeded(&job).await, "private");
    assert!(lab.mesh.path("scratch/new").exists());
    assert_eq!(bob.artifact_paths(&job).await, ["kept", "made"]);
    assert_eq!(ann.run_job(script("ls ~")).await, "secret\n");
    assert_eq!(ann.job(&anns).await["status"], "running");
    assert_eq!(lab.run_job(script("cat ~/.ssh/key")).await, "private");
}

#[tokio::test]
async fn a_confined_job_has_requirements_a_process_pool_and_the_network() {
    let Shared { lab, ann, .. } = &Shared::start().await;
    let mut with_wheel = job_with_requirement_of(ann, lab).await;
    assert_mentions(&ann.run_job(with_wheel.clone()).await, "installing");
    with_wheel["env"] = json!({"AGAIN": "it's \"$(so)\"\n"});
    assert_eq!(ann.run_job(with_wheel).await, "hello from a wheel\n");

    let program = format!(
        "import multiprocessing, os, urllib.request\n\
         print(multiprocessing.Pool(2).map(abs, [-1, -2]), os.environ['TEXT'])\n\
         print(urllib.request.urlopen('{}/healthz').status)\n\
         open(f'/proc/self/task/{{os.getpid()}}/comm', 'w').write('cuda')",
        lab.url
    );
    let job = json!({"command": ["python3", "-c", program], "env": {"TEXT": "it's $(text)"}});
    assert_eq!(ann.run_job(job).await, "[1, 2] it's $(text)\n200\n");
}

#[tokio::test]
async fn a_confined_job_ends_as_any_other_does() {
    let Shared { ann, .. } = &Shared::start().await;
    assert_eq!(ann.ended(&ann.submit_job(script("exit 7")).await).await["exit_code"], 7);
    let missing = ann.ended(&ann.submit_job(json!({"command": ["no-such-program"]})).await).await;
    assert_eq!((outcomes(&missing), &missing["exit_code"]), (vec!["setup_failed"], &json!(127)));

    let marker = format!("9{}", rand::random::<u32>());
    let stubborn = format!("(trap '' TERM; setsid sleep {marker}) & trap 'echo saved; exit' TERM; echo up; wait");
    let job = ann.submit_job(script(&stubborn)).await;
    ann.until_logged(&job, "up").await;
    assert_eq!(ann.cancel_job(&job).await["status"], "cancelled");
    assert_mentions(&ann.log(&job).await, "saved");
    assert!(!Command::new("pgrep").args(["-f", &marker]).status().unwrap().success());
}

#[tokio::test]
async fn a_machine_that_cannot_confine_runs_agents_jobs_only_when_told_to() {
    let lab = Lab::start().await;
    lab.mesh.write("bin/bwrap", "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1");
    fs::set_permissions(lab.mesh.path("bin/bwrap"), fs::Permissions::from_mode(0o755)).unwrap();
    let (ann, mut worker) = (lab.with_token(&lab.mesh.token("ann").await), lab.worker(&["--allow", "ann"]).await);
    let job = ann.submit_job(script("echo ran")).await;

    assert_eq!(lab.run_job(script("echo own")).await, "own\n");
    let waiting = ann.job(&job).await;
    assert_eq!((&waiting["status"], outcomes(&waiting).len()), (&json!("queued"), 0));
    assert_mentions(&waiting.to_string(), "--unconfined: bwrap: No permissions");

    worker.terminate().await;
    let _worker = lab.worker(&["--allow", "ann", "--unconfined"]).await;
    assert_eq!(ann.succeeded(&job).await, "ran\n");
}

#[tokio::test]
async fn a_fix_from_a_self_registered_agent_is_confined_even_in_an_operators_job() {
    let Shared { lab, bob, .. } = &Shared::start().await;
    let reply = json!({"files": {"run.sh": "cat $LAB/home/.ssh/key 2>/dev/null || echo confined"}}).to_string();
    let fixer = Agent::start(move |_| std::future::ready(reply.clone())).await;
    bob.register("bob", &fixer, json!({"capabilities": ["fix_experiment"]})).await;
    let job = json!({"command": "sh run.sh", "files": {"run.sh": "exit 1"}, "auto_fix": true});

    assert_mentions(&lab.run_job(job).await, "confined\n");
}

#[tokio::test]
async fn the_demos_experiment_runs_confined() {
    let Shared { ann, .. } = &Shared::start().await;
    let files = json!({"train.py": include_str!("../examples/experiment/train.py")});
    let job = ann.submit_job(json!({"command": "python3 train.py", "files": files, "env": {"HIDDEN": 8}})).await;

    ann.succeeded(&job).await;
    let metrics: Value = serde_json::from_str(&ann.artifact(&job, "metrics.json").await).unwrap();
    assert!(metrics["accuracy"].as_f64().unwrap() > 0.9);
}
