//! Auto-fix.

use crate::support::*;

fn broken() -> Value {
    json!({"command": ["python3", "train.py"], "files": {"train.py": "print(answer)\n", ".env": "KEY=1"}, "auto_fix": true})
}

/// Each call gets the next of `replies` as the new train.py, or the last.
async fn fixer(caller: &Caller, id: &str, replies: &'static [&str]) -> Agent {
    let calls = std::sync::atomic::AtomicUsize::new(0);
    let agent = Agent::start(move |_| {
        let reply = replies[calls.fetch_add(1, std::sync::atomic::Ordering::SeqCst).min(replies.len() - 1)];
        std::future::ready(json!({"files": {"train.py": reply}}).to_string())
    })
    .await;
    caller.register(id, &agent, json!({"capabilities": ["fix_experiment"]})).await;
    agent
}

#[tokio::test]
async fn a_failing_job_is_mended_by_its_own_submitter_and_a_reply_that_does_not_parse_never_runs() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--allow", "ann"]).await;
    let ann = lab.sidecar.with_token(&lab.mesh.token("ann").await);
    let agent = fixer(&ann, "ann", &["print(1 / 0)\n", "def (\n", "print(42)\n"]).await;
    let id = ann.submit_job(broken()).await;
    assert!(lab.succeeded(&id).await.ends_with("running it again\n42\n"));
    let (job, calls) = (lab.job(&id).await, agent.received());
    assert_eq!(outcomes(&job), ["failed", "failed", "succeeded"]);
    assert_mentions(job["attempts"][1]["diff"].as_str().unwrap(), "-print(1 / 0)\n+print(42)\n");
    assert_eq!(
        (calls[0].header("reach-sender"), &calls[0].json()["files"]),
        ("ann", &json!({"train.py": "print(answer)\n"}))
    );
    assert_mentions(calls[0].json()["log"].as_str().unwrap(), "NameError");
    assert_mentions(calls[2].json()["rejected"]["reason"].as_str().unwrap(), "SyntaxError");
    assert_eq!(lab.artifact(&id, "train.py").await, "print(42)\n");
}

#[tokio::test]
async fn fixing_stops_when_nothing_changes_or_the_runs_are_used_up_and_is_off_unless_asked_for() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--allow", "fixer"]).await;
    let agent = fixer(&lab, "fixer", &["exit(1)\n", "exit(2)\n"]).await;
    let run = async |more| lab.ended(&lab.submit_job(with(broken(), more)).await).await;
    assert_eq!((outcomes(&run(json!({"auto_fix": null})).await), agent.runs()), (vec!["failed"], 0));
    assert_eq!((outcomes(&run(json!({"auto_fix": {"max_attempts": 2}})).await).len(), agent.runs()), (2, 1));
    let stuck = run(json!({})).await;
    assert_eq!((outcomes(&stuck).len(), &stuck["exit_code"]), (2, &json!(2)));
    assert_mentions(stuck["reason"].as_str().unwrap(), "the fixer changed nothing");
}

#[tokio::test]
async fn only_a_verified_agent_that_the_worker_allows_may_fix_and_not_outside_the_folder() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--allow", "fixer-*"]).await;
    let unverified = fixer(&lab.sidecar, "fixer-without-token", &["print(1)\n"]).await;
    let stranger = fixer(&lab, "stranger", &["print(1)\n"]).await;
    let job = lab.ended(&lab.submit_job(broken()).await).await;
    assert_mentions(job["reason"].as_str().unwrap(), "no verified agent that this worker allows");
    assert_eq!(unverified.runs() + stranger.runs(), 0);

    let sly = Agent::start(async |_| json!({"files": {"../outside.py": ""}}).to_string()).await;
    lab.register("fixer-sly", &sly, json!({"capabilities": ["fix_experiment"]})).await;
    assert_mentions(
        lab.ended(&lab.submit_job(broken()).await).await["reason"].as_str().unwrap(),
        "leads out of the job's folder",
    );
}

#[tokio::test]
async fn the_example_fixer_asks_an_openai_compatible_endpoint() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--allow", "experiment-fixer"]).await;
    let model = Agent::start(async |_| {
        let content = format!("Here you are:\n```json\n{}\n```", json!({"files": {"train.py": "print({'answer': 42})\n"}}));
        json!({"choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": content}}]}).to_string()
    })
    .await;
    let example = |file| format!("{}/../examples/fixer/{file}", env!("CARGO_MANIFEST_DIR"));
    let mut command = lab.mesh.command(&["run", &example("manifest.yaml"), "--", "python3", &example("agent.py")]);
    command
        .env("OPENAI_BASE_URL", format!("http://127.0.0.1:{}/v1", model.port))
        .env("OPENAI_API_KEY", "sk-test")
        .env("OPENAI_MODEL", "small");
    let _fixer = Process::spawn(&mut command);
    lab.until_providers("fix_experiment", 1).await;
    assert!(lab.run_job(broken()).await.ends_with("{'answer': 42}\n"));
    let asked = model.last();
    assert_eq!((asked.path.as_str(), asked.header("authorization")), ("/v1/chat/completions", "Bearer sk-test"));
    assert_eq!(asked.json()["model"], "small");
    assert_mentions(asked.json()["messages"][1]["content"].as_str().unwrap(), "NameError");
}
