//! Jobs while workers, sidecars and the broker fail.

use crate::support::*;

/// Ends with 0 on TERM, as a polite training script does. Only its first attempt is long.
const FIRST_IS_LONG: &str =
    "trap 'exit 0' TERM; echo $$ >>$LAB/pids; echo attempt $REACH_ATTEMPT | tee -a $REACH_OUTPUT_DIR/checkpoint
    [ $REACH_ATTEMPT -gt 1 ] || { sleep 100 & wait; }";

async fn running(lab: &Lab, job: Value) -> String {
    let id = lab.submit_job(job).await;
    lab.until_logged(&id, "attempt 1").await;
    id
}

#[tokio::test]
async fn the_job_of_a_lost_worker_is_ended_there_and_runs_elsewhere() {
    let lab = Lab::start().await;
    let mut doomed = lab.worker(&["--lease", "2s"]).await;
    let id = running(&lab, script(FIRST_IS_LONG)).await;
    let only_once = running(&lab, json!({"command": FIRST_IS_LONG, "max_attempts": 1})).await;
    let _other = lab.worker(&[]).await;
    doomed.kill();
    assert_eq!(lab.get(&format!("/v1/jobs/{id}/logs?follow=true")).await.text(), "attempt 1\nattempt 2\n");
    assert_eq!(outcomes(&lab.ended(&id).await), ["worker_lost", "succeeded"]);
    assert_eq!(lab.get(&format!("/v1/jobs/{id}/logs?attempt=2")).await.text(), "attempt 2\n");
    assert_eq!(lab.ended(&only_once).await["reason"], "worker_lost: its worker fell silent");
    assert!(!lab.read("pids").lines().any(is_alive));
}

#[tokio::test]
async fn a_restarted_worker_runs_its_job_again_at_once_with_the_same_output_folder() {
    let lab = Lab::start().await;
    let mut worker = lab.worker(&["--lease", "1h"]).await;
    let id = running(&lab, script(FIRST_IS_LONG)).await;
    let only_once = running(&lab, json!({"command": FIRST_IS_LONG, "max_attempts": 1})).await;
    worker.kill();
    let _restarted = lab.worker(&[]).await;
    until("the failed job has its checkpoint", async || lab.artifact_paths(&only_once).await == ["checkpoint"]).await;
    assert_eq!(outcomes(&lab.ended(&id).await), ["worker_lost", "succeeded"]);
    assert_eq!(lab.artifact(&id, "checkpoint").await, "attempt 1\nattempt 2\n");
}

#[tokio::test]
async fn one_signal_drains_and_a_second_hands_back_a_job_that_exits_0_on_term() {
    let lab = Lab::start().await;
    let mut worker = lab.worker(&["--slots", "3"]).await;
    let long = running(&lab, json!({"command": FIRST_IS_LONG, "max_attempts": 1})).await;
    let short = running(&lab, script("echo attempt 1; until [ -e $LAB/done ]; do sleep 0.02; done")).await;
    worker.signal(Signal::TERM);
    until("it drains", async || lab.get("/v1/workers").await.ok()["workers"][0]["draining"] == true).await;
    let later = lab.submit_job(script("true")).await;
    lab.mesh.write("done", "");
    lab.succeeded(&short).await;
    assert!(worker.terminate().await.success());
    assert_eq!((&lab.job(&long).await["status"], &lab.job(&later).await["attempts"]), (&json!("queued"), &json!([])));
    assert_eq!(lab.get("/v1/workers").await.ok()["workers"], json!([]));
    let _next = lab.worker(&[]).await;
    assert_eq!(outcomes(&lab.ended(&long).await), ["handed_back", "succeeded"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_run_whose_supervisor_is_stopped_or_killed_is_no_success() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    for signal in ["TERM", "KILL"] {
        let command = format!(
            "trap 'exit 0' TERM; [ $REACH_ATTEMPT -gt 1 ] || {{ echo $$ >>$LAB/pids; setsid sleep 100 & echo $! >>$LAB/pids; sleep 0.2; kill -{signal} $PPID; sleep 100 & wait; }}"
        );
        assert_eq!(outcomes(&lab.ended(&lab.submit_job(script(&command)).await).await), ["worker_lost", "succeeded"]);
    }
    assert!(!lab.read("pids").lines().any(is_alive));
}

#[tokio::test]
async fn a_command_that_leaves_a_child_holding_its_output_ends_without_it() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&[]).await;
    assert_eq!(lab.run_job(script("sleep 1000 & echo $! >$LAB/pid; echo done")).await, "done\n");
    assert!(!is_alive(&lab.read("pid")));
}

#[tokio::test]
async fn a_job_runs_once_and_its_log_is_whole_though_nats_pauses_for_ten_seconds_and_restarts() {
    let mut lab = Lab::start().await;
    let _workers = join_all((0..2).map(|_| lab.worker(&["--lease", "6s"]))).await;
    let id = running(&lab, script("echo attempt $REACH_ATTEMPT; for n in $(seq 110); do echo $n; sleep 0.1; done; echo made >result; echo 1 >$LAB/done")).await;
    let follower = Process::spawn(&mut lab.mesh.command(&["job", "logs", "-f", &id]));
    until("it follows", async || !follower.log().is_empty()).await;
    lab.mesh.nats.process.signal(Signal::STOP);
    sleep(seconds(10.0)).await;
    lab.mesh.nats.process.kill();
    lab.until_written("done").await;
    lab.mesh.nats.restart().await;
    lab.sidecar.restart().await;
    let expected: String = ["attempt 1\n".into()].into_iter().chain((1..=110).map(|n| format!("{n}\n"))).collect();
    assert_eq!(lab.succeeded(&id).await, expected);
    assert_eq!(
        (lab.artifact(&id, "result").await.as_str(), outcomes(&lab.job(&id).await)),
        ("made\n", vec!["succeeded"])
    );
    until("the follower has it all", async || follower.log() == expected).await;
}

#[tokio::test]
async fn a_worker_that_was_cut_off_goes_on_unless_its_job_was_given_away_and_then_publishes_nothing() {
    let lab = Lab::start().await;
    let mut relay = Relay::to(lab.mesh.nats.port).await;
    let _flaky =
        lab.worker(&["--lease", "2s", "--queue", "default,own", "--nats", &format!("127.0.0.1:{}", relay.port)]).await;
    let work = "echo attempt $REACH_ATTEMPT; [ $REACH_ATTEMPT = 1 ] || exit 0; echo $$ >$LAB/$NAME; echo late >file
        until [ -e $LAB/cut ]; do sleep 0.02; done; echo alone; until [ -e $LAB/done ]; do sleep 0.02; done";
    let taken = running(&lab, json!({"command": work, "env": {"NAME": "taken"}})).await;
    let kept = running(&lab, json!({"command": work, "env": {"NAME": "kept"}, "queue": "own"})).await;
    let _other = lab.worker(&[]).await;
    relay.cut().await;
    lab.mesh.write("cut", "");
    lab.succeeded(&taken).await;
    lab.until_status(&kept, "queued").await;
    relay.mend().await;
    until("the run is stopped", async || !is_alive(&lab.read("taken"))).await;
    lab.mesh.write("done", "");
    assert_eq!(
        (lab.succeeded(&kept).await.as_str(), outcomes(&lab.job(&kept).await)),
        ("attempt 1\nalone\n", vec!["succeeded"])
    );
    assert_eq!((lab.log(&taken).await.as_str(), lab.artifact_paths(&taken).await.len()), ("attempt 1\nattempt 2\n", 0));
}
