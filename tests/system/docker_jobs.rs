//! Jobs in containers of a real engine.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{image::*, support::*};

fn containers_of(job: &str) -> String {
    shell(&format!("docker ps --all --quiet --filter label=agent-reach.job={job}"))
}

#[tokio::test]
async fn a_job_writes_outputs_and_256_mb_of_shared_memory_as_the_workers_user_and_sees_little_else() {
    let (lab, image) = (Lab::start().await, Image::of(""));
    fs::create_dir(lab.mesh.path("a,b")).unwrap();
    lab.mesh.write("a,b/table", "rows\n");
    let mut command =
        lab.worker_command(&["--sandbox", "docker", "--image", &image.0, "--mount", "data=a,b:ro", "--secret", "KEY"]);
    command.env("KEY", "correct horse");
    let _worker = Lab::spawn_worker(command).await;
    let work = "dd if=/dev/zero of=/dev/shm/batch bs=1M count=256 2>/dev/null && echo model >$REACH_OUTPUT_DIR/best && echo 1 >loss
        stat -c %u loss; ls /sys/class/net; cat data/table; touch data/new 2>/dev/null || echo read-only; echo $KEY $DOCKER_HOST [$LAB]";
    let id = lab
        .submit_job(
            json!({"command": work, "mounts": ["data"], "secrets": ["KEY"], "env": {"DOCKER_HOST": "unix:///none"}}),
        )
        .await;
    assert_eq!(lab.succeeded(&id).await, format!("{}\nlo\nrows\nread-only\n*** unix:///none []\n", shell("id -u")));
    assert_eq!(
        (lab.artifact_paths(&id).await, containers_of(&id)),
        (vec!["best".into(), "loss".into()], String::new())
    );
    assert_mentions(&lab.run_job(json!({"command": "ls /sys/class/net", "network": true})).await, "eth0");
    let unusable = lab.ended(&lab.submit_job(json!({"command": "true", "image": "Not A Name"})).await).await;
    assert_eq!(outcomes(&unusable), ["setup_failed"]);
    assert_eq!(outcomes(&lab.ended(&lab.submit_job(script("exit 125")).await).await), ["failed"]);
}

#[tokio::test]
async fn no_container_outlives_a_cancel_a_timeout_its_worker_or_its_supervisor() {
    let (lab, image) = (Lab::start().await, Image::of(""));
    let flags = ["--sandbox", "docker", "--image", &image.0];
    let mut worker = lab.worker(&flags).await;
    let start = async |more| {
        let id =
            lab.submit_job(with(json!({"command": "trap '' TERM; echo up; sleep 100", "max_attempts": 1}), more)).await;
        lab.until_logged(&id, "up").await;
        id
    };
    let (cancelled, late) = (start(json!({})).await, start(json!({"timeout": 5})).await);
    assert_eq!(
        (&lab.cancel_job(&cancelled).await["status"], containers_of(&cancelled)),
        (&json!("cancelled"), String::new())
    );
    assert_eq!((outcomes(&lab.ended(&late).await), containers_of(&late)), (vec!["timeout"], String::new()));

    let unsupervised = start(json!({})).await;
    shell(&format!("pkill -KILL -P {} -f __supervise", worker.id()));
    assert_eq!(
        (outcomes(&lab.ended(&unsupervised).await), containers_of(&unsupervised)),
        (vec!["worker_lost"], String::new())
    );

    let orphan = start(json!({})).await;
    worker.kill();
    until("the supervisor has removed it", async || containers_of(&orphan).is_empty()).await;

    let mut worker = lab.worker(&flags).await;
    let abandoned = start(json!({})).await;
    worker.signal(Signal::STOP);
    shell(&format!(
        "supervisor=$(pgrep -P {} -f __supervise); client=$(pgrep -P $supervisor); kill -KILL $supervisor $client",
        worker.id()
    ));
    worker.kill();
    assert_ne!(containers_of(&abandoned), "");
    let _restarted = lab.worker(&flags).await;
    assert_eq!(containers_of(&abandoned), "");
}

#[tokio::test]
async fn requirements_are_installed_for_a_container_without_a_network() {
    let (lab, image) = (Lab::start().await, Image::of(PYTHON));
    let _worker = lab.worker(&["--sandbox", "docker", "--image", &image.0]).await;
    let job = job_with_requirement(&lab).await;
    assert_mentions(&lab.run_job(job.clone()).await, "installing");
    assert_eq!(lab.run_job(job).await, "hello from a wheel\n");
}

/// An engine without NVIDIA's toolkit cannot start such a container, but it records what was asked of it.
#[tokio::test]
async fn the_engine_is_asked_for_exactly_the_jobs_cards() {
    let (lab, image) = (Lab::start().await, Image::of(""));
    lab.set_cards(&[H100; 3]);
    let (docker, asked) = (shell("command -v docker"), lab.mesh.path("asked"));
    let spy = format!(
        "#!/bin/sh\n[ $1 != rm ] || {docker} inspect -f '{{{{json .HostConfig.DeviceRequests}}}}' $3 >{asked:?}\nexec {docker} \"$@\"\n"
    );
    lab.mesh.write("bin/docker", spy);
    fs::set_permissions(lab.mesh.path("bin/docker"), fs::Permissions::from_mode(0o755)).unwrap();
    let _worker = lab.worker(&["--sandbox", "docker", "--image", &image.0, "--gpus", "1,2"]).await;
    lab.ended(&lab.submit_job(json!({"command": "true", "gpus": 2})).await).await;
    assert_eq!(
        serde_json::from_str::<Value>(&lab.read("asked")).unwrap()[0]["DeviceIDs"],
        json!(["GPU-5ca1ab1e-0001", "GPU-5ca1ab1e-0002"])
    );
}
