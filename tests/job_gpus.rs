//! Giving out GPUs, with a stand-in for `nvidia-smi`.

use crate::support::*;

/// Fails if another job has one of its cards.
const EXCLUSIVE: &str =
    "cards=$(echo $CUDA_VISIBLE_DEVICES | tr , ' '); cd $LAB; mkdir $cards && sleep 0.1 && rmdir $cards";

fn on_gpus(gpus: u32, command: &str) -> Value {
    json!({"command": command, "gpus": gpus})
}

#[tokio::test]
async fn cards_are_chosen_by_count_memory_and_model_and_a_filled_one_is_passed_over() {
    let lab = Lab::start().await;
    let mut cards = [
        "NVIDIA GeForce RTX 4080 SUPER,16376,15348",
        "NVIDIA H100 80GB HBM3,81559,900",
        H100,
        "NVIDIA GB10,[N/A],[N/A]",
    ];
    lab.set_cards(&cards);
    let _worker = lab.worker(&[]).await;
    let wanting = |fields| with(on_gpus(1, "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"), fields);
    let absurd = lab.submit_job(on_gpus(100, "true")).await;
    let cases = [
        (json!({}), "2"),
        (json!({"gpu_memory": "80GB"}), "2"),
        (json!({"gpu_model": "rtx 4080"}), "0"),
        (json!({"gpus": 3}), "0,2,3"),
    ];
    for (fields, expected) in cases {
        assert_eq!(lab.run_job(wanting(fields)).await, format!("{expected} PCI_BUS_ID\n"));
    }
    assert_mentions(lab.job(&absurd).await["reason"].as_str().unwrap(), "has 100 GPUs; the most on one machine is 4");

    let pair = lab.submit_job(wanting(json!({"gpus": 2, "gpu_model": "H100"}))).await;
    assert_eq!(lab.job(&pair).await["reason"], "waiting for 2 GPUs of model H100 to be free");
    assert_eq!(lab.get("/v1/gpus").await.ok()["gpus"][1]["state"], "occupied");
    assert_mentions(&lab.mesh.reach(&["gpus"]).await.ok(), "? of ? MiB");
    cards[1] = H100;
    lab.set_cards(&cards);
    assert_eq!(lab.ended(&pair).await["gpus"], json!([1, 2]));
}

#[tokio::test]
async fn two_workers_on_one_host_never_give_out_the_same_card() {
    let lab = Lab::start().await;
    lab.set_cards(&[H100; 3]);
    let _workers = join_all((0..2).map(|_| lab.worker(&["--slots", "2"]))).await;
    join_all((0..24).map(|number| lab.run_job(on_gpus(1 + number % 3, EXCLUSIVE)))).await;
}

#[tokio::test]
async fn a_large_job_starts_under_an_endless_stream_of_small_ones_and_a_cpu_job_waits_for_neither() {
    let lab = Lab::start().await;
    lab.set_cards(&[H100; 4]);
    let _worker = lab.worker(&[]).await;
    let long = lab.submit_job(on_gpus(1, "until [ -e $LAB/done ]; do sleep 0.02; done")).await;
    let large = lab.submit_job(on_gpus(4, EXCLUSIVE)).await;
    lab.run_job(on_gpus(1, EXCLUSIVE)).await;
    lab.run_job(script("true")).await;
    let stream = lab.submit_job(with(on_gpus(1, EXCLUSIVE), json!({"sweep": {"N": Vec::from_iter(0..1000)}}))).await;
    lab.until_status(&stream, "running").await;
    assert_eq!(
        (&lab.job(&long).await["status"], &lab.job(&large).await["status"]),
        (&json!("running"), &json!("queued"))
    );
    lab.mesh.write("done", "");
    lab.succeeded(&large).await;
    assert_eq!(lab.job(&stream).await["status"], "running");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_child_that_escapes_its_session_and_ignores_term_is_dead_before_its_card_is_reused() {
    let lab = Lab::start().await;
    lab.set_cards(&[H100]);
    let mut workers = vec![lab.worker(&["--lease", "2s"]).await];
    let escape = "rm -f $LAB/pid; (setsid env -i sh -c '(trap \"\" TERM; exec sleep 100) & echo $! >$0/pid' $LAB &); until [ -s $LAB/pid ]; do sleep 0.01; done; echo escaped";
    let successor = on_gpus(1, "! kill -0 $(cat $LAB/pid)");
    for ending in ["exit", "cancel", "the worker's death"] {
        let command = format!("{escape}; {}", if ending == "exit" { "true" } else { "sleep 100" });
        let id = lab.submit_job(with(on_gpus(1, &command), json!({"max_attempts": 1}))).await;
        lab.until_logged(&id, "escaped").await;
        let next = lab.submit_job(successor.clone()).await;
        match ending {
            "exit" => drop(lab.succeeded(&id).await),
            "cancel" => drop(lab.cancel_job(&id).await),
            _ => {
                workers.push(lab.worker(&[]).await);
                workers[0].kill();
            }
        }
        lab.succeeded(&next).await;
    }
}

#[tokio::test]
async fn an_allocation_holds_cards_until_it_is_cancelled_or_its_time_is_up() {
    let lab = Lab::start().await;
    lab.set_cards(&[H100; 3]);
    let _worker = lab.worker(&["--gpus", "1,2", "--name", "rack"]).await;
    let held = lab.post("/v1/gpus/allocate", r#"{"count": 2, "ttl": 600}"#).await.ok();
    assert_eq!((&held["worker"], &held["device_ids"]), (&json!("rack"), &json!([1, 2])));
    assert_eq!(held["cuda_env"]["CUDA_VISIBLE_DEVICES"], "1,2");
    lab.post("/v1/gpus/allocate", r#"{"wait": 1}"#).await.error_mentioning(429, "overloaded", "1 GPU to be free");
    assert_eq!(lab.metric("reach_gpus", &["in_use"]).await, 2.0);
    lab.cancel_job(held["job_id"].as_str().unwrap()).await;
    assert_mentions(
        &lab.mesh.reach(&["gpus", "allocate", "--count", "2", "--ttl", "1s"]).await.ok(),
        "export CUDA_VISIBLE_DEVICES=1,2",
    );
    lab.run_job(on_gpus(2, "true")).await;
    assert_mentions(&Workspace::output(lab.worker_command(&["--gpus", "7"])).await.failure(), "--gpus names 7");
}
