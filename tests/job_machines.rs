//! A fault of a worker's machine costs no job.

use std::fs;

use crate::support::*;

async fn pauses(lab: &Lab, worker: &str) -> Value {
    let workers = lab.get("/v1/workers").await.ok()["workers"].take();
    workers.as_array().unwrap().iter().find(|each| each["name"] == worker).unwrap()["sites"][0]["paused"].clone()
}

#[tokio::test]
async fn a_worker_whose_mount_has_gone_hands_jobs_back_and_says_why() {
    let lab = Lab::start().await;
    ["here", "gone"].iter().for_each(|folder| fs::create_dir(lab.mesh.path(folder)).unwrap());
    let broken = lab.worker(&["--name", "broken", "--mount", "data=gone"]).await;
    fs::remove_dir(lab.mesh.path("gone")).unwrap();

    let sweep = json!({"command": "true", "mounts": ["data"], "sweep": {"N": Vec::from_iter(0..12)}});
    let sweep = lab.submit_job(sweep).await;
    until("the job says why it waits", async || {
        lab.job(&sweep).await["jobs"][11]["reason"].to_string().contains("there is no")
    })
    .await;
    assert_eq!(pauses(&lab, "broken").await[0]["name"], "data");
    assert_mentions(&broken.log(), "paused for jobs with the mount");
    assert_mentions(&lab.mesh.reach(&["workers"]).await.ok(), "broken is paused");
    assert_mentions(&lab.mesh.reach(&["doctor"]).await.stdout, "broken is paused");
    lab.run_job(script("true")).await;

    let _healthy = lab.worker(&["--name", "healthy", "--mount", "data=here"]).await;
    lab.succeeded(&sweep).await;
    fs::create_dir(lab.mesh.path("gone")).unwrap();
    lab.run_job(json!({"command": "true", "mounts": ["data"], "worker": "broken"})).await;
}

#[tokio::test]
async fn a_worker_that_cannot_make_a_jobs_folder_pauses_until_it_can() {
    let lab = Lab::start().await;
    let _worker = lab.worker(&["--name", "w"]).await;
    let jobs = lab.mesh.path("data/workers/w/jobs");
    fs::remove_dir(&jobs).and_then(|()| fs::write(&jobs, "")).unwrap();

    let (patient, brief) = (lab.submit_job(script("true")).await, json!({"command": "true", "expires_in": 1}));
    assert_mentions(lab.ended(&lab.submit_job(brief).await).await["reason"].as_str().unwrap(), "expired");
    assert_eq!(pauses(&lab, "w").await[0]["part"], "disk");
    fs::remove_file(&jobs).unwrap();
    assert_eq!(outcomes(&lab.ended(&patient).await), ["handed_back", "succeeded"]);
}

#[tokio::test]
async fn a_job_that_loses_its_mount_runs_again_and_one_that_only_says_so_does_not() {
    let lab = Lab::start().await;
    fs::create_dir(lab.mesh.path("set")).unwrap();
    let _worker = lab.worker(&["--name", "w", "--mount", "data=set"]).await;
    let with_mount = |command| json!({"command": command, "mounts": ["data"]});

    let liar = lab.submit_job(with_mount("echo '[reach] setup failed: there is no mount'; exit 125")).await;
    assert_eq!((outcomes(&lab.ended(&liar).await), pauses(&lab, "w").await), (vec!["setup_failed"], Value::Null));

    let unlucky = lab.submit_job(with_mount(r#"[ "$REACH_ATTEMPT" = 2 ] || ! rmdir "$LAB/set""#)).await;
    until("it is paused", async || pauses(&lab, "w").await.is_array()).await;
    fs::create_dir(lab.mesh.path("set")).unwrap();
    assert_eq!(outcomes(&lab.ended(&unlucky).await), ["worker_lost", "succeeded"]);
}

#[tokio::test]
async fn a_failing_nvidia_smi_is_reported_by_the_worker_and_the_doctor() {
    let lab = Lab::start().await;
    lab.mesh.write(
        "bin/nvidia-smi",
        "#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'\nexit 18\n",
    );
    let worker = lab.worker(&[]).await;
    assert_mentions(&worker.log(), "version mismatch");
    assert_mentions(&lab.mesh.reach(&["workers"]).await.ok(), "version mismatch");
    let mut doctor = lab.mesh.command(&["doctor", "--json"]);
    doctor.env("PATH", lab.search_path());
    let checks = Workspace::output(doctor).await.json()["checks"].take();
    let gpus = checks.as_array().unwrap().iter().find(|check| check["name"] == "GPUs").unwrap();
    assert_eq!(gpus["status"], "warning");
}

#[tokio::test]
async fn the_visible_devices_are_read_as_cuda_reads_them() {
    let lab = Lab::start().await;
    lab.set_cards(&[H100]);
    for (visible, count) in [("GPU-5ca1", 1), ("NoDevFiles", 0), ("0,5", 1)] {
        let mut command = lab.worker_command(&[]);
        command.env("CUDA_VISIBLE_DEVICES", visible);
        let mut worker = Lab::spawn_worker(command).await;
        assert_eq!(lab.get("/v1/gpus").await.ok()["gpus"].as_array().unwrap().len(), count, "{visible}");
        worker.terminate().await;
    }
}
