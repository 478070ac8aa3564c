//! `reach job`, and settings files.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

fn write_project(lab: &Lab, files: &[(&str, &str)]) {
    files.iter().for_each(|(path, text)| lab.mesh.write(path, text));
}

#[tokio::test]
async fn a_folder_is_sent_without_what_git_ignores_and_results_never_replace_the_users_files() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let train = "find . -type f | sort; echo new >notes; echo 0.9 >score; exit 4";
    write_project(
        &lab,
        &[
            ("p/train.sh", train),
            ("p/notes", "mine"),
            ("p/.gitignore", "data/\n"),
            ("p/data/big", ""),
            ("p/.git/HEAD", ""),
        ],
    );
    let listed = lab.mesh.reach(&["job", "submit", "--dir", "p", "--dry-run", "--json", "--", "true"]).await.json();
    assert_eq!(listed["files"], json!([".gitignore", "notes", "train.sh"]));
    let submit = ["job", "submit", "--dir", "p", "--request-id", "k", "--follow", "--", "sh", "train.sh"];
    let followed = lab.mesh.reach(&submit).await;
    assert_eq!((followed.code, followed.stdout.as_str()), (Some(4), "./.gitignore\n./notes\n./train.sh\n"));
    assert_eq!(lab.mesh.reach(&submit).await.code, Some(4));
    let jobs = lab.mesh.reach(&["job", "list", "--json"]).await.json()["jobs"].take();
    let (id, count) = (jobs[0]["job_id"].as_str().unwrap(), jobs.as_array().unwrap().len());
    assert_eq!((count, lab.mesh.reach(&["job", "wait", id]).await.code), (1, Some(4)));
    assert_mentions(&lab.mesh.reach(&["job", "show", id]).await.ok(), "failed with code 4");
    assert_mentions(&lab.mesh.reach(&["job", "get", id, "--to", "p"]).await.failure(), "notes is there already");
    assert_eq!((lab.read("p/notes"), lab.read("p/score")), ("mine".into(), "0.9".into()));

    let alone =
        lab.mesh.reach(&["job", "submit", "--follow", "--", "sh", "p/train.sh", "p/.git/HEAD", "p/data/big"]).await;
    assert_eq!(alone.stdout, "./p/train.sh\n");
    std::os::unix::fs::symlink("/etc", lab.mesh.path("p/etc")).unwrap();
    assert_mentions(
        &lab.mesh.reach(&["job", "submit", "--dir", "p", "--", "true"]).await.failure(),
        "\"etc\" leads out",
    );
}

#[tokio::test]
async fn many_small_results_that_share_stored_chunks_each_come_back_whole() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let (data, size) = (noise(12 << 20), 50_001);
    lab.mesh.write("all", &data);
    let id = lab.submit_job(script(&format!("split -b {size} \"$LAB/all\""))).await;
    lab.succeeded(&id).await;
    lab.mesh.reach(&["job", "get", &id, "--to", "back"]).await.ok();
    let paths = lab.artifact_paths(&id).await;
    let saved = paths.iter().map(|path| std::fs::read(lab.mesh.path("back").join(path)).unwrap());
    assert!(saved.eq(data.chunks(size)));
}

#[tokio::test]
async fn results_stay_on_the_worker_when_outputs_matches_none() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let id = lab.submit_job(json!({"command": "mkdir results; echo 1 >results/m", "outputs": ["result/*"]})).await;
    lab.succeeded(&id).await;
    let listed = lab.mesh.reach(&["job", "get", &id, "--json"]).await.json()["artifacts"][0].take();
    assert_mentions(listed["path"].as_str().unwrap(), "outputs did not match");
    lab.run_job(script("true")).await;
    let (_, folder) = listed["left_at"].as_str().unwrap().split_once(':').unwrap();
    assert_eq!(std::fs::read_to_string(format!("{folder}/results/m")).unwrap(), "1\n");
}

#[tokio::test]
async fn a_script_that_cannot_start_says_why() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    for (text, cause) in [("#!/bin/sh\r\ntrue\r\n", "CRLF"), ("#!/no/python\n", "\"/no/python\" is missing")] {
        lab.mesh.write("run", text);
        std::fs::set_permissions(lab.mesh.path("run"), std::fs::Permissions::from_mode(0o755)).unwrap();
        assert_mentions(&lab.mesh.reach(&["job", "submit", "--follow", "--", "./run"]).await.stdout, cause);
    }
}

#[tokio::test]
async fn a_slip_in_the_settings_is_refused_and_never_drops_the_sandbox() {
    let lab = Lab::start().await;
    let submit = async |text: &str| {
        lab.mesh.write("p/.agent-reach/config.yml", text);
        lab.mesh.reach(&["job", "submit", "--dir", "p", "--dry-run", "--json", "--", "true"]).await
    };
    for (text, cause) in [
        ("compute: {sandbox: docker}", "did you mean \"execution_mode\""),
        ("compute: {execution_mod: docker}", "did you mean \"execution_mode\""),
        ("sandbox: docker", "did you mean \"experiment_sandbox\""),
        ("compute:\n\u{a0} execution_mode: docker", "no-break spaces at line 2"),
        ("compute:\n  execution_mode:\u{a0}docker", "line 2 has a no-break space"),
        ("compute: {gpu_count: '2'}", "without quotes"),
        ("compute: {}\n---\ncompute: {}", "single YAML document"),
    ] {
        assert_mentions(&submit(text).await.failure(), cause);
    }
    let foreign = "---\r\ntimeout: 5\r\ncompute: {remote_server: far, max_fix_attempts: 3}\r\n---\r\n";
    assert_eq!(submit(foreign).await.json()["job"]["sandbox"], "ssh");
}

#[tokio::test]
async fn a_job_file_keeps_its_values_as_they_were_written() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let file = "\u{feff}command: [sh, -c, 'echo $0 $PYTHON $LR $FLAG', 0.10]\r\nenv: {PYTHON: 3.10, FLAG: no}\r\nsweep:\r\n  LR: [1e-3]\r\n";
    write_project(&lab, &[("job.yaml", file), ("typo.yaml", "command: x\ngpu: 1\n")]);
    let log = lab.mesh.reach(&["job", "submit", "-f", "job.yaml", "-e", "FLAG=yes", "--follow"]).await.ok();
    assert_eq!(log, "==> 0: LR=1e-3 <==\n0.10 3.10 1e-3 yes");
    assert_mentions(&lab.mesh.reach(&["job", "submit", "-f", "typo.yaml"]).await.failure(), "unknown field `gpu`");
}

#[tokio::test]
async fn a_flag_wins_over_the_projects_settings_and_those_over_the_users() {
    let lab = Lab::start().await;
    let users = "llm: {api_key: x}\nexperiment_sandbox: docker\nremote_servers:\n  - {name: gpu-1, host: gpu1.example, gpus: [0, 1]}\ncompute: {gpu_count: 8, experiment_timeout: 60, auto_fix: true}\n";
    let projects = "name: study\ncompute:\n  execution_mode: remote\n  remote_server: gpu-1\n  gpu_count: 2\n";
    write_project(
        &lab,
        &[(".openags/config.yaml", users), ("study/.openags/config.yaml", projects), ("study/code/a.py", "")],
    );
    let settled = async |flags: &[&str]| {
        let mut job =
            lab.mesh.reach(&[&["job", "submit", "--dry-run", "--json"], flags, &["--", "true"]].concat()).await.json()
                ["job"]
                .take();
        json!(["sandbox", "remote_server", "gpus", "timeout", "auto_fix"].map(|field| job[field].take()))
    };
    assert_eq!(settled(&[]).await, json!(["docker", null, 8, 60, true]));
    assert_eq!(settled(&["--dir", "study/code"]).await, json!(["ssh", "gpu-1", 2, 60, true]));
    let flags = ["--dir", "study", "--gpus", "0", "--sandbox", "local", "--auto-fix=false"];
    assert_eq!(settled(&flags).await, json!(["local", null, 0, 60, false]));
}

#[tokio::test]
async fn what_gits_settings_exclude_and_the_data_folder_are_never_sent() {
    let workspace = Workspace::new();
    let _sidecar = workspace.up(&[]).await;
    for name in ["repo/p/.env", "repo/p/conf/key", "repo/p/train.py"] {
        workspace.write(name, "");
    }
    workspace.write("repo/.gitignore", "{a\n");
    workspace.write("my ignores", ".env\np/conf/key\n");
    let setting = "git init -q repo && git -C repo config core.excludesFile '~/my ignores'";
    Workspace::output(workspace.command_of("sh", &["-c", setting])).await.ok();
    let submit =
        async |folder| workspace.reach(&["job", "submit", "--dir", folder, "--dry-run", "--json", "--", "true"]).await;

    assert_eq!(submit("repo/p").await.json()["files"], json!(["train.py"]));
    assert_mentions(&submit("data").await.failure(), "holds the mesh's credentials");
}
