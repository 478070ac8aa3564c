//! The alert rules, the metrics and the systemd unit, as Prometheus's and systemd's own tools see them.

use crate::{image::*, support::*};

#[test]
fn each_alert_fires_for_its_case_and_for_no_other() {
    shell(&format!(
        "cd {ROOT}; promtool check config deploy/prometheus/prometheus.yml >&2; promtool test rules tests/system/alerts.test.yml >&2"
    ));
}

#[tokio::test]
async fn the_metrics_pass_promtools_check_and_hold_all_that_the_alerts_ask_for() {
    let lab = Lab::start().await;
    lab.set_cards(&[H100]);
    let (_worker, mut agent) = (lab.worker(&[]).await, lab.sidecar.echo("echo").await);
    lab.run_job(script("true")).await;
    lab.settled(&lab.submit(json!({"target": "echo"})).await).await;
    agent.crash().await;
    lab.route(json!({"target": "echo", "timeout": 0.3})).await.is(503);
    lab.submit(json!({"target": "echo"})).await;
    until("the task is counted", async || lab.metric("reach_task_queue_depth", &[]).await > 0.0).await;
    let metrics = lab.get("/metrics").await.text();
    lab.mesh.write("metrics", &metrics);
    shell(&format!("promtool check metrics <{:?}", lab.mesh.path("metrics")));
    for name in shell(&format!("grep -o 'reach_[a-z_]*' {ROOT}/deploy/prometheus/alerts.yml")).lines() {
        assert_mentions(&metrics, &format!("# TYPE {name} "));
    }
}

#[tokio::test]
async fn the_units_stop_command_drains_the_worker_and_systemd_finds_no_fault_in_it() {
    let lab = Lab::start().await;
    let unit = std::fs::read_to_string(format!("{ROOT}/deploy/reach-worker.service")).unwrap();
    lab.mesh.write("reach-worker.service", unit.replace("/usr/local/bin/reach", env!("CARGO_BIN_EXE_reach")));
    assert_eq!(
        shell(&format!(
            "systemd-analyze verify {:?} 2>&1 | grep reach-worker || true",
            lab.mesh.path("reach-worker.service")
        )),
        ""
    );

    let mut worker = lab.worker(&[]).await;
    let id = lab.submit_job(script("echo started; sleep 1")).await;
    lab.until_logged(&id, "started").await;
    let stop = unit.lines().find_map(|line| line.strip_prefix("ExecStop=-")).unwrap().replace("$$", "$");
    let mut stopping =
        Process::spawn(std::process::Command::new("sh").args(["-c", &stop]).env("MAINPID", worker.id().to_string()));
    assert!(worker.exit().await.success() && stopping.exit().await.success());
    assert_eq!(outcomes(&lab.job(&id).await), ["succeeded"]);
}
