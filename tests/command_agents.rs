//! `reach run --exec`: any command as an agent.

use crate::support::*;

async fn serve(lab: &Lab, manifest: &str, script: &str) -> Process {
    lab.mesh.write("agent.yaml", manifest);
    let run = Process::spawn(&mut lab.mesh.command(&["run", "agent.yaml", "--exec", "--", "sh", "-c", script]));
    lab.until_live_instances("tool", 1).await;
    run
}

const TOOL: &str = "{name: tool, capabilities: [work]}";

#[tokio::test]
async fn the_payload_is_its_input_the_call_is_in_its_environment_and_only_verified_callers_get_in() {
    let lab = Lab::start().await;
    let _run = serve(&lab, TOOL, "cat; env >seen").await;
    let ann = lab.sidecar.with_token(&lab.mesh.token("ann").await);
    let text = "$(touch pwned); \"数据\"\n";
    assert_eq!(ann.call("tool", json!(text)).await.ok()["reply"], text);
    let seen = lab.read("seen");
    ["REACH_SENDER=ann", "REACH_CAPABILITY=work", "REACH_AGENT_ID=tool", "REACH_CONTEXT=1.", "TRACEPARENT=00-"]
        .iter()
        .for_each(|line| assert_mentions(&seen, line));
    assert!(!seen.contains("pwned") && !seen.contains("REACH_NATS"));
    assert_eq!(ann.call("tool", json!({"n": [1]})).await.ok()["reply"], json!({"n": [1]}));
    let large = noise(20 << 20);
    assert!(ann.post("/v1/call?target=tool", large.clone()).await.body == large);
    lab.sidecar.call("tool", json!("")).await.error(403, "caller_not_allowed");
    let manifest = lab.get("/v1/agents/tool").await.ok()["manifest"].take();
    assert_eq!((&manifest["agent"]["max_concurrency"], &manifest["agent"]["run_timeout"]), (&json!(1), &json!(86_400)));
    for absent in ["no-such-program", "./no-such-script"] {
        assert_mentions(&lab.mesh.reach(&["run", "agent.yaml", "--exec", "--", absent]).await.failure(), absent);
    }
}

#[tokio::test]
async fn output_streams_and_a_failure_is_an_agent_error_with_the_end_of_stderr_that_is_not_run_again() {
    let lab = Lab::start().await;
    let script = "echo ran >>runs; if [ \"$(cat)\" = late ]; then echo start; until [ -e go ]; do sleep 0.01; done; sleep 0.1; fi; seq 9000 >&2; echo broke >&2; exit 3";
    let _run = serve(&lab, TOOL, script).await;
    let mut streaming = Process::spawn(&mut lab.mesh.command(&["call", "tool", "late", "--stream"]));
    until("the start has come", async || streaming.log() == "start\n").await;
    lab.mesh.write("go", "");
    assert!(!streaming.exit().await.success());
    assert_mentions(&streaming.log(), "broke");
    for (payload, key) in [("late", None), ("late", Some("a")), ("early", None), ("early", Some("b"))] {
        let error =
            lab.route(json!({"target": "tool", "payload": payload, "request_id": key})).await.error(502, "agent_error");
        assert!(
            error["agent_reply"]
                .as_str()
                .is_some_and(|said| said.ends_with("9000\nbroke\n(exit code 3)") && said.len() < 5000),
            "{error}"
        );
    }
    assert_eq!(lab.read("runs").lines().count(), 5);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn runs_take_turns_and_a_cancel_ends_the_whole_tree_before_the_next_starts() {
    let lab = Lab::start().await;
    let script = "if [ \"$(cat)\" = hang ]; then (trap '' TERM; exec setsid sleep 100) & echo $! >pid; wait; fi
        ! kill -0 $(cat pid) && mkdir turn && sleep 0.05 && rmdir turn";
    let _run = serve(&lab, TOOL, script).await;
    let hanging = lab.submit(json!({"target": "tool", "payload": "hang"})).await;
    lab.until_written("pid").await;
    let cancelling = async { lab.post(&format!("/v1/tasks/{}/cancel", hanging.as_str().unwrap()), "").await.ok() };
    let (answers, _) = tokio::join!(join_all((0..5).map(|_| lab.call("tool", json!("")))), cancelling);
    answers.iter().for_each(|answer| _ = answer.ok());
}
