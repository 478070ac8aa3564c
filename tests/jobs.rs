//! Submitting jobs, and what comes back.

use std::process::Command;

use crate::support::*;

#[tokio::test]
async fn a_job_gets_its_files_and_variables_and_leaves_its_log_and_what_it_wrote() {
    let lab = Lab::start().await;
    let mut command = lab.worker_command(&[]);
    command.env("CLOUD_KEY", "not for jobs");
    let _worker = Lab::spawn_worker(command).await;
    let run = "#!/bin/sh\necho \"$LR $REACH_ATTEMPT [$CLOUD_KEY$REACH_NATS$CUDA_VISIBLE_DEVICES]\"; echo oops >&2
        mkdir out; echo a >'out/a b'; echo b >$REACH_OUTPUT_DIR/notes; echo c >notes; : >empty; ln -s /etc/passwd leak; ln -s empty latest; exit 3";
    let job = json!({"command": ["./run"], "files": {"run": run, "notes": "old", "same": "x"}}).to_string();
    let submitted = lab.post("/v1/jobs", job.replacen('{', r#"{"env": {"LR": 0.10},"#, 1)).await.is(202).json();
    let id = submitted["job_id"].as_str().unwrap();
    let job = lab.ended(id).await;
    assert_eq!((&submitted["type"], &job["status"], &job["exit_code"]), (&json!("job"), &json!("failed"), &json!(3)));
    assert_eq!(lab.log(id).await, "0.10 1 []\noops\n");
    assert_eq!(lab.artifact_paths(id).await, ["empty", "latest", "notes", "out/a b", "work/notes"]);
    for (path, content) in [("empty", ""), ("notes", "b\n"), ("out/a%20b", "a\n"), ("work/notes", "c\n")] {
        assert_eq!(lab.artifact(id, path).await, content);
    }
    lab.get(&format!("/v1/jobs/{id}/artifacts/leak")).await.error(404, "not_found");
    assert_eq!(lab.get(&format!("/v1/jobs/{id}/logs?offset=10")).await.text(), "oops\n");
    assert_eq!(lab.get(&format!("/v1/jobs/{id}/logs?tail=3")).await.text(), "ps\n");
}

#[tokio::test]
async fn outputs_choose_the_artifacts_and_large_ones_come_back_whole_on_a_server_with_small_messages() {
    let lab = Lab::on(Mesh::on(Nats::start("max_payload: 65536").await), &[]).await;
    let _worker = lab.worker(&[]).await;
    let data = noise(9 << 20);
    lab.mesh.write("input", &data);
    let archive =
        Command::new("tar").args(["czf", "-", "input"]).current_dir(lab.mesh.path("")).output().unwrap().stdout;
    let bundle = lab.post("/v1/bundles", archive).await.ok()["bundle_id"].take();
    let work = "mkdir -p run/deep; cp input a.pt; echo 1 >run/deep/x; cp input z.pt; echo no >run.txt; dd of=huge.pt bs=1 seek=5000000000 count=0";
    let id = lab.submit_job(json!({"command": work, "bundle": bundle, "outputs": ["*.pt", "run/"]})).await;
    lab.succeeded(&id).await;
    assert_eq!(lab.artifact_paths(&id).await, ["a.pt", "huge.pt", "run/deep/x", "z.pt"]);
    for path in ["a.pt", "z.pt"] {
        assert!(lab.get(&format!("/v1/jobs/{id}/artifacts/{path}")).await.body == data);
    }
    assert_eq!(lab.artifact(&id, "run/deep/x").await, "1\n");
    let huge = lab.get(&format!("/v1/jobs/{id}/artifacts")).await.ok()["artifacts"][1].take();
    let (_, place) = huge["left_at"].as_str().unwrap().split_once(':').unwrap();
    assert_eq!(std::fs::metadata(place).unwrap().len(), 5_000_000_000);
}

#[tokio::test]
async fn a_job_that_is_malformed_or_leads_out_of_its_folder_is_refused_with_the_cause() {
    let lab = Lab::start().await;
    let cases = [
        (json!({"command": null}), "give a `command`"),
        (json!({"command": []}), "give a `command`"),
        (json!({"command": 5}), "a list of arguments"),
        (json!({"gpu": 1}), "did you mean \"gpus\""),
        (json!({"gpus": -1}), "gpus"),
        (json!({"gpus": 1, "gpu_memory": "80"}), "with a unit"),
        (json!({"gpu_model": "H100"}), "also set `gpus`"),
        (json!({"files": {"../up": ""}}), "leads out of the job's folder"),
        (json!({"files": {"/etc/cron.d/x": ""}}), "leads out of the job's folder"),
        (json!({"files": {"a": "", "a/b": ""}}), "where a file is"),
        (json!({"files": {"a/": "text"}}), "not a file's path"),
        (json!({"outputs": ["../*"]}), "leads out of the job's folder"),
        (json!({"outputs": ["[a"]}), "malformed"),
        (json!({"env": {"A B": "1"}}), "not a variable's name"),
        (json!({"env": {"CUDA_VISIBLE_DEVICES": "0"}}), "the worker's to set"),
        (json!({"sweep": {"A": []}}), "a value for each"),
        (json!({"requirements": ["--index-url=x"]}), "not an option"),
        (json!({"image": "--privileged"}), "must name an image"),
        (json!({"sandbox": "local", "memory": "1GB"}), "only in the docker sandbox"),
        (json!({"after": ["0".repeat(32)]}), "no job of this caller"),
        (json!({"auto_fix": {"max_attempt": 2}}), "auto_fix"),
    ];
    for (fields, cause) in cases {
        lab.post("/v1/jobs", with(script("true"), fields).to_string()).await.error_mentioning(
            400,
            "bad_request",
            cause,
        );
    }
    lab.post("/v1/jobs", script(&"x".repeat(30_000)).to_string()).await.error_mentioning(413, "too_large", "`files`");
    let archives = [
        ("ln -s /etc out; tar cf - out", "leads out"),
        ("mkdir a; ln -s .. a/up; ln -s a/up/.. sly; tar cf - a sly", "leads out"),
        ("mkdir b; cd b; tar cPf - ../bin/cards", "leads out"),
        ("mkfifo pipe; tar cf - pipe", "neither a file"),
        ("tar cf - bin | head -c 1300", "not a whole tar archive"),
        ("echo hello", "not a whole tar archive"),
    ];
    for (packing, cause) in archives {
        let archive = Command::new("sh").args(["-c", packing]).current_dir(lab.mesh.path("")).output().unwrap().stdout;
        lab.post("/v1/bundles", archive).await.error_mentioning(400, "bad_request", cause);
    }
    assert_eq!(lab.get("/v1/jobs").await.ok()["jobs"], json!([]));
}

#[tokio::test]
async fn a_worker_runs_the_code_of_operators_and_of_agents_it_allows_and_jobs_are_their_senders_own() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--allow", "lab-*"]).await;
    let (ann, bob) = (
        lab.sidecar.with_token(&lab.mesh.token("lab-ann").await),
        lab.sidecar.with_token(&lab.mesh.token("bob").await),
    );
    lab.sidecar.post("/v1/jobs", script("true").to_string()).await.error(401, "token_required");
    bob.post("/v1/jobs", script("true").to_string()).await.error_mentioning(403, "caller_not_allowed", "--allow bob");
    let id = ann.submit_job(script("echo hers | tee file")).await;
    assert_eq!(ann.succeeded(&id).await, "hers\n");
    for path in ["", "/logs", "/artifacts", "/artifacts/file"] {
        bob.get(&format!("/v1/jobs/{id}{path}")).await.error(404, "not_found");
    }
    bob.post(&format!("/v1/jobs/{id}/cancel"), "").await.error(404, "not_found");
    let bundle = ann.post("/v1/bundles", vec![0; 1024]).await.ok()["bundle_id"].take();
    bob.post("/v1/jobs", json!({"command": "true", "queue": "later", "bundle": bundle}).to_string())
        .await
        .error(404, "not_found");

    // With no worker to ask, it is accepted; one that comes later still does not run it.
    let waiting = bob.submit_job(json!({"command": "true", "queue": "later"})).await;
    let _strict = lab.worker(&["--queue", "later"]).await;
    lab.run_job(json!({"command": "true", "queue": "later"})).await;
    assert_mentions(bob.job(&waiting).await["reason"].as_str().unwrap(), "allows its sender");
    assert_eq!(bob.get("/v1/jobs").await.ok()["jobs"].as_array().unwrap().len(), 1);
    assert_eq!(bob.get("/v1/workers").await.ok()["workers"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn one_key_makes_one_job_and_its_callback_comes_once_it_has_ended() {
    let lab = Lab::start().await;
    let (_worker, agent) = (lab.worker(&["--allow", "ann", "--unconfined"]).await, Agent::echo().await);
    let ann = lab.sidecar.with_token(&lab.mesh.token("ann").await);
    ann.register("ann", &agent, json!({})).await;
    let job = json!({"command": "echo ran >>$LAB/runs", "files": {"a": "1"}, "request_id": "once", "callback": true});
    let ids = join_all((0..20).map(|_| ann.submit_job(job.clone()))).await;
    agent.until_runs(1).await;
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!((agent.last().header("reach-kind"), &agent.last().json()["status"]), ("result", &json!("succeeded")));
    assert_eq!(ann.post("/v1/jobs", job.to_string()).await.header("reach-replayed"), Some("true"));
    ann.post("/v1/jobs", with(job, json!({"files": {"a": "2"}})).to_string()).await.error(409, "request_id_conflict");
    assert_eq!((lab.read("runs"), agent.runs()), ("ran".into(), 1));
}

#[tokio::test]
async fn priorities_order_the_queue_and_dependencies_hold_a_job_back() {
    let lab = Lab::start().await;
    let note = |word: &str, more| with(script(&format!("echo {word} >>$LAB/order")), more);
    let low = lab.submit_job(note("low", json!({"priority": -1}))).await;
    let last = lab.submit_job(note("last", json!({"priority": 9, "after": [low]}))).await;
    for (word, priority) in [("first", 0), ("second", 0), ("high", 5)] {
        lab.submit_job(note(word, json!({"priority": priority}))).await;
    }
    let broken = lab.submit_job(script("exit 1")).await;
    let orphan = lab.submit_job(note("orphan", json!({"after": [low, broken]}))).await;
    assert_mentions(lab.job(&low).await["reason"].as_str().unwrap(), "reach worker");
    assert_mentions(lab.job(&last).await["reason"].as_str().unwrap(), &low);
    let _worker = lab.worker(&["--slots", "1"]).await;
    lab.succeeded(&last).await;
    assert_eq!(lab.ended(&orphan).await["reason"], format!("dependency_failed: job {broken} failed"));
    assert_eq!(lab.read("order"), "high\nfirst\nsecond\nlow\nlast");
}

#[tokio::test]
async fn a_sweeps_id_works_wherever_a_jobs_does() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let sweep =
        lab.submit_job(json!({"command": "echo $A$B | tee score", "sweep": {"A": [1, 2], "B": ["x", "y"]}})).await;
    let next = lab.submit_job(json!({"command": "true", "after": [sweep]})).await;
    let followed = lab.get(&format!("/v1/jobs/{sweep}/logs?follow=true")).await.text();
    assert!(
        followed.starts_with("==> 0: A=1 B=x <==\n1x\n\n==> 1: A=1 B=y <==\n1y\n") && followed.ends_with("2y\n"),
        "{followed}"
    );
    lab.succeeded(&next).await;
    assert_eq!(lab.job(&sweep).await["jobs"][2]["variables"], json!({"A": "2", "B": "x"}));
    assert_eq!(lab.artifact_paths(&sweep).await, ["0/score", "1/score", "2/score", "3/score"]);
    assert_eq!(lab.artifact(&sweep, "3/score").await, "2y\n");

    let mixed = lab.ended(&lab.submit_job(json!({"command": "exit $CODE", "sweep": {"CODE": [0, 7, 0]}})).await).await;
    assert_eq!((&mixed["exit_code"], &mixed["reason"]), (&json!(7), &json!("failed: 1 of its 3 jobs did not succeed")));

    let endless = lab.submit_job(json!({"command": "sleep 100", "sweep": {"N": Vec::from_iter(0..100)}})).await;
    lab.until_status(&endless, "running").await;
    let cancelled = lab.cancel_job(&endless).await;
    assert!(
        cancelled["jobs"].as_array().unwrap().iter().chain([&cancelled]).all(|job| job["status"] == "cancelled"),
        "{cancelled}"
    );
}

#[tokio::test]
async fn a_job_ends_by_cancel_timeout_expiry_or_a_missing_program_and_says_which() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--slots", "9"]).await;
    let polite = "trap 'echo saved >state; exit 0' TERM; echo started; sleep 100 & wait";
    let cancelled = lab.submit_job(script(polite)).await;
    let in_a_tree = lab.submit_job(script(polite)).await;
    let late = lab.submit_job(json!({"command": polite, "timeout": 1, "auto_fix": true})).await;
    let expired = lab.submit_job(json!({"command": "true", "queue": "nobody", "expires_in": 0.5})).await;
    let missing = lab.submit_job(json!({"command": ["no-such-program"]})).await;
    lab.until_logged(&cancelled, "started").await;
    assert_eq!(lab.cancel_job(&cancelled).await["status"], "cancelled");
    assert_eq!(lab.artifact(&cancelled, "state").await, "saved\n");
    let trace = lab.job(&in_a_tree).await["trace_id"].take();
    let tree = lab.post(&format!("/v1/traces/{}/cancel", trace.as_str().unwrap()), "").await.ok();
    assert_eq!(tree["calls"][0]["job_id"], in_a_tree);
    for (id, reason) in
        [(in_a_tree, "cancelled"), (late, "timeout"), (expired, "expired"), (missing, "setup_failed: cannot start")]
    {
        let job = lab.ended(&id).await;
        assert!(job["reason"].as_str().unwrap().starts_with(reason) && job["status"] != "succeeded", "{job}");
    }
}

#[tokio::test]
async fn a_log_is_the_same_bytes_and_shows_while_the_job_runs() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let program = "import os, sys, time
sys.stdout.buffer.write(b'x' * 2_000_000 + b'\\xff\\xfe\\0')
print('10%\\r20%\\r', end='')
while not os.path.exists(os.environ['LAB'] + '/seen'): time.sleep(0.01)";
    let id = lab.submit_job(json!({"command": ["python3", "-c", program]})).await;
    let expected = [&vec![b'x'; 2_000_000][..], b"\xff\xfe\x0010%\r20%\r"].concat();
    let mut following =
        lab.request(http::Method::GET, &format!("/v1/jobs/{id}/logs?follow=true")).send().await.unwrap();
    let mut seen = Vec::new();
    while seen.len() < expected.len() {
        seen.extend(following.chunk().await.unwrap().unwrap());
    }
    lab.mesh.write("seen", "");
    assert!(seen == expected && following.chunk().await.unwrap().is_none());
    assert!(lab.get(&format!("/v1/jobs/{id}/logs")).await.body == expected);
}

#[tokio::test]
async fn past_256_mib_a_log_keeps_its_start_and_its_end_and_says_so() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let id = lab.submit_job(script("echo start; head -c 300000000 /dev/zero; echo end")).await;
    lab.ended(&id).await;
    let rest = lab.get(&format!("/v1/jobs/{id}/logs?offset={}", 256 << 20)).await.text();
    let left_out = 300_000_010 - (260 << 20);
    assert!(
        rest.starts_with(&format!("\n[reach] The log is too long to keep whole: {left_out} bytes"))
            && rest.ends_with("\0end\n")
    );
    let mut log = lab.request(http::Method::GET, &format!("/v1/jobs/{id}/logs")).send().await.unwrap();
    assert!(log.chunk().await.unwrap().unwrap().starts_with(b"start\n"));
}

#[tokio::test]
async fn mounts_profiles_and_secrets_come_from_the_worker_that_declares_them() {
    let lab = Lab::start().await;
    let _plain = lab.worker(&[]).await;
    let work = "cat data/table; (echo gone >data/table) 2>/dev/null; which-python; printf 'key: hunter2-'; sleep 0.1; echo hunter2; echo ${#API_KEY}";
    let id =
        lab.submit_job(json!({"command": work, "mounts": ["data"], "profile": "torch", "secrets": ["API_KEY"]})).await;
    assert_mentions(lab.job(&id).await["reason"].as_str().unwrap(), "has the mount \"data\"");
    std::fs::create_dir_all(lab.mesh.path("env/bin")).unwrap();
    std::os::unix::fs::symlink("/bin/pwd", lab.mesh.path("env/bin/which-python")).unwrap();
    lab.mesh.write("table", "rows\n");
    let mut command = lab.worker_command(&["--mount", "data=.:ro", "--profile", "torch=env", "--secret", "API_KEY"]);
    command.env("API_KEY", "hunter2-hunter2");
    let _equipped = Lab::spawn_worker(command).await;
    let log = lab.succeeded(&id).await;
    assert!(log.starts_with("rows\n/") && log.ends_with("/work\nkey: ***\n15\n"), "{log}");
    assert_eq!((lab.artifact_paths(&id).await.len(), lab.read("table")), (0, "rows".into()));
    assert_eq!(lab.run_job(script("echo [$API_KEY]")).await, "[]\n");
}

#[tokio::test]
async fn requirements_are_installed_once_and_a_failure_to_is_not_the_codes() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    let job = job_with_requirement(&lab).await;
    let logs = join_all([lab.run_job(job.clone()), lab.run_job(job.clone())]).await;
    assert!(logs.iter().all(|log| log.ends_with("hello from a wheel\n")));
    assert_eq!(logs.concat().matches("installing").count(), 1);
    let failed = lab.ended(&lab.submit_job(with(job, json!({"requirements": ["./absent.whl"]}))).await).await;
    assert_eq!(outcomes(&failed), ["setup_failed"]);
}

#[tokio::test]
async fn a_thousand_jobs_on_three_workers_run_once_each_and_are_listed_and_counted() {
    let lab = Lab::start().await;
    let _workers = join_all((0..3).map(|_| lab.worker(&["--slots", "2"]))).await;
    let sweep =
        lab.submit_job(json!({"command": "echo $N >>$LAB/runs", "sweep": {"N": Vec::from_iter(0..1000)}})).await;
    assert_eq!(lab.get(&format!("/v1/jobs/{sweep}?wait=85")).await.ok()["status"], "succeeded");
    let mut runs: Vec<u32> = lab.read("runs").lines().map(|line| line.parse().unwrap()).collect();
    runs.sort();
    assert!(runs.into_iter().eq(0..1000));
    let (mut listed, mut path) = (std::collections::HashSet::new(), Some("/v1/jobs?limit=300".to_owned()));
    while let Some(next) = path {
        let page = lab.get(&next).await.ok();
        assert!(page["jobs"].as_array().unwrap().iter().all(|job| listed.insert(job["job_id"].to_string())));
        path = page["next_cursor"].as_str().map(|cursor| format!("/v1/jobs?limit=300&cursor={cursor}"));
    }
    assert_eq!(listed.len(), 1001);
    until("the workers have reported", async || lab.metric("reach_job_runs_total", &["succeeded"]).await == 1000.0)
        .await;
    assert!(lab.metric("reach_job_wait_seconds_total", &[]).await > 0.0);
}

#[tokio::test]
async fn ended_jobs_are_removed_with_their_files_in_time_and_waiting_ones_are_not() {
    let lab = Lab::on(Mesh::start().await, &["--job-retention", "2s"]).await;
    let _worker = lab.worker(&[]).await;
    let ended = lab.submit_job(script("head -c 3000000 /dev/zero | tee file")).await;
    lab.succeeded(&ended).await;
    let full = lab.metric("reach_job_storage_fill_ratio", &[]).await;
    let sweep = lab.submit_job(json!({"command": "sleep $S; echo $S", "sweep": {"S": [0, 5]}})).await;
    assert_eq!(lab.succeeded(&sweep).await, "==> 0: S=0 <==\n0\n\n==> 1: S=5 <==\n5\n");
    let waiting = lab.submit_job(json!({"command": "cat kept", "files": {"kept": "whole"}, "queue": "later"})).await;
    until("the job is gone", async || lab.get(&format!("/v1/jobs/{ended}")).await.status == 404).await;
    assert!(lab.metric("reach_job_storage_fill_ratio", &[]).await < full / 10.0);
    until("it is counted", async || lab.metric("reach_job_queue_depth", &["queue=\"\""]).await == 1.0).await;
    let _later = lab.worker(&["--queue", "later"]).await;
    assert_eq!(lab.succeeded(&waiting).await, "whole");
}

#[tokio::test]
async fn a_job_that_never_starts_is_counted_whoever_ends_it() {
    let mut lab = Lab::start().await;
    let _worker = lab.worker(&["--lease", "8s"]).await;
    let first = lab.submit_job(script("until [ -e $LAB/go ]; do sleep 0.1; done; exit 1")).await;
    let second = lab.submit_job(json!({"command": "true", "after": [first]})).await;
    lab.sidecar.process.kill();
    lab.mesh.write("go", "");
    // Longer than a steward's term, so that the worker has taken over.
    sleep(seconds(6.0)).await;
    lab.sidecar.restart().await;
    assert_eq!(lab.ended(&second).await["attempts"], json!([]));
    lab.cancel_job(&lab.submit_job(json!({"command": "true", "queue": "unserved"})).await).await;
    until("both are counted", async || lab.metric("reach_jobs_unstarted_total", &[]).await == 2.0).await;
}
