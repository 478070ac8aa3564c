use std::{fs, ops::Deref, os::unix::fs::PermissionsExt, process::Command};

use super::{Caller, Mesh, Process, Sidecar, Value, json, until};

/// Prints what a real one does, from the file `cards`: a line of name, total MiB and free MiB for each.
const NVIDIA_SMI: &str = r#"#!/bin/sh
case $1 in
-L) awk -F , '{ printf "GPU %d: %s (UUID: GPU-5ca1ab1e-%04d)\n", NR - 1, $1, NR - 1 }' "${0%/*}/cards" ;;
*) awk -F , '{ printf "%d, GPU-5ca1ab1e-%04d, %s, %s, %s\n", NR - 1, NR - 1, $2, $3, $1 }' "${0%/*}/cards" ;;
esac
"#;

pub const H100: &str = "NVIDIA H100 80GB HBM3,81559,81022";

/// A mesh for jobs. It derefs to an operator at its sidecar.
pub struct Lab {
    pub sidecar: Sidecar,
    pub mesh: Mesh,
    operator: Caller,
}

impl Deref for Lab {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.operator
    }
}

/// A job's command, as a script for `sh`.
pub fn script(text: &str) -> Value {
    json!({"command": text})
}

impl Lab {
    pub async fn start() -> Self {
        Self::on(Mesh::start().await, &[]).await
    }

    pub async fn on(mesh: Mesh, sidecar_flags: &[&str]) -> Self {
        fs::create_dir(mesh.path("bin")).unwrap();
        mesh.write("bin/nvidia-smi", NVIDIA_SMI);
        fs::set_permissions(mesh.path("bin/nvidia-smi"), fs::Permissions::from_mode(0o755)).unwrap();
        let (sidecar, token) = tokio::join!(mesh.sidecar_with(sidecar_flags), mesh.token("--operator"));
        let lab = Self { operator: sidecar.with_token(&token), sidecar, mesh };
        lab.set_cards(&[]);
        lab
    }

    pub fn set_cards(&self, cards: &[&str]) {
        self.mesh.write("bin/cards.new", cards.iter().map(|card| format!("{card}\n")).collect::<String>());
        fs::rename(self.mesh.path("bin/cards.new"), self.mesh.path("bin/cards")).unwrap();
    }

    /// With the stand-in for `nvidia-smi` first.
    pub fn search_path(&self) -> String {
        format!("{}:{}", self.mesh.path("bin").display(), std::env::var("PATH").unwrap())
    }

    /// Its jobs get the workspace as `$LAB`.
    pub fn worker_command(&self, flags: &[&str]) -> Command {
        let mut command = self.mesh.command(&[&["worker"], flags].concat());
        command
            .env("REACH_NATS", self.mesh.nats.url())
            .env("PATH", self.search_path())
            .env_remove("CUDA_VISIBLE_DEVICES");
        command.env("REACH_GPU_LOCK_DIR", self.mesh.path("bin")).env("REACH_KILL_AFTER", "1");
        command.env("REACH_PASS_ENV", "LAB").env("LAB", self.mesh.path(""));
        command
    }

    pub async fn worker(&self, flags: &[&str]) -> Process {
        Self::spawn_worker(self.worker_command(flags)).await
    }

    pub async fn spawn_worker(mut command: Command) -> Process {
        let mut worker = Process::spawn(&mut command);
        until("the worker is ready", async || {
            assert!(worker.is_running(), "the worker exited: {}", worker.log());
            worker.log().contains("\"ready\"")
        })
        .await;
        worker
    }

    /// A file of the workspace, or nothing if there is none yet.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.mesh.path(name)).unwrap_or_default().trim().into()
    }

    pub async fn until_written(&self, name: &str) -> String {
        until(&format!("{name} is written"), async || !self.read(name).is_empty()).await;
        self.read(name)
    }
}

pub fn is_alive(pid: &str) -> bool {
    let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
    !state.is_empty() && !state.starts_with(b"Z")
}

/// The outcome of each attempt.
pub fn outcomes(job: &Value) -> Vec<&str> {
    job["attempts"].as_array().unwrap().iter().map(|attempt| attempt["outcome"].as_str().unwrap_or("running")).collect()
}

impl Caller {
    /// Returns the job's id.
    pub async fn submit_job(&self, job: Value) -> String {
        self.post("/v1/jobs", job.to_string()).await.is(202).json()["job_id"].as_str().unwrap().into()
    }

    pub async fn job(&self, id: &str) -> Value {
        self.get(&format!("/v1/jobs/{id}")).await.ok()
    }

    pub async fn ended(&self, id: &str) -> Value {
        let job = self.get(&format!("/v1/jobs/{id}?wait=60")).await.ok();
        assert!(job["settled_at"].is_string(), "it does not end: {job}");
        job
    }

    /// Waits for its end, and returns its log.
    pub async fn succeeded(&self, id: &str) -> String {
        let (job, log) = (self.ended(id).await, self.log(id).await);
        assert_eq!(job["status"], "succeeded", "{job}\n{log}");
        log
    }

    pub async fn run_job(&self, job: Value) -> String {
        self.succeeded(&self.submit_job(job).await).await
    }

    pub async fn log(&self, id: &str) -> String {
        self.get(&format!("/v1/jobs/{id}/logs")).await.is(200).text()
    }

    pub async fn until_logged(&self, id: &str, text: &str) {
        until(&format!("the log has {text:?}"), async || self.log(id).await.contains(text)).await;
    }

    pub async fn until_status(&self, id: &str, status: &str) -> Value {
        until(&format!("the job is {status}"), async || self.job(id).await["status"] == status).await;
        self.job(id).await
    }

    pub async fn cancel_job(&self, id: &str) -> Value {
        self.post(&format!("/v1/jobs/{id}/cancel"), "").await.ok()
    }

    pub async fn artifact_paths(&self, id: &str) -> Vec<String> {
        let listed = self.get(&format!("/v1/jobs/{id}/artifacts")).await.ok();
        listed["artifacts"].as_array().unwrap().iter().map(|file| file["path"].as_str().unwrap().into()).collect()
    }

    pub async fn artifact(&self, id: &str, path: &str) -> String {
        self.get(&format!("/v1/jobs/{id}/artifacts/{path}")).await.is(200).text()
    }
}

/// A job with a Python package among its files, which it requires and imports. No index is asked.
pub async fn job_with_requirement(lab: &Lab) -> Value {
    job_with_requirement_of(lab, lab).await
}

pub async fn job_with_requirement_of(sender: &Caller, lab: &Lab) -> Value {
    let wheel = "greeting-1.0-py3-none-any.whl";
    fs::create_dir_all(lab.mesh.path("greeting-1.0.dist-info")).unwrap();
    lab.mesh.write("greeting.py", "WORDS = 'hello from a wheel'\n");
    lab.mesh.write("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n");
    lab.mesh.write("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
    lab.mesh.write("greeting-1.0.dist-info/RECORD", "");
    let packing = format!("python3 -m zipfile -c {wheel} greeting.py greeting-1.0.dist-info && tar cf - {wheel}");
    let archive = Command::new("sh").args(["-c", &packing]).current_dir(lab.mesh.path("")).output().unwrap().stdout;
    let bundle = sender.post("/v1/bundles", archive).await.ok()["bundle_id"].take();
    json!({"command": ["python", "-c", "import greeting; print(greeting.WORDS)"], "bundle": bundle, "requirements": [wheel]})
}
