//! `reach job`, and settings files.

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
