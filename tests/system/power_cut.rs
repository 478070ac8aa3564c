//! The default set-up on a file system that loses whatever was not synced, or that has far less room after a restart.

use std::{fs, path::PathBuf, process::Command};

use parking_lot::Mutex;

use crate::{image::shell, support::*};

/// ext4's ioctl for a shutdown, with the flag that leaves its journal unflushed.
const SHUT_DOWN: &str =
    "import fcntl, os, sys; fcntl.ioctl(os.open(sys.argv[1], os.O_RDONLY), 0x8004587D, bytes([2, 0, 0, 0]))";

/// A file system of the test's own, mounted at the workspace's `disk`.
struct Disk {
    image: PathBuf,
    path: PathBuf,
}

impl Disk {
    fn new(workspace: &Workspace, size: &str) -> Self {
        let (image, path) = (workspace.path("image"), workspace.path("disk"));
        shell(&format!(
            "truncate -s {size} {image:?}; /sbin/mkfs.ext4 -q -m 0 {image:?}; mkdir {path:?}; mount -o loop {image:?} {path:?}"
        ));
        Self { image, path }
    }

    /// The processes are frozen first, since a real cut would not let them answer anything after it.
    async fn cut_power(&self, processes: &mut [&mut Process]) {
        let mut family: Vec<_> = processes.iter().map(|process| process.id().to_string()).collect();
        shell(&format!("kill -STOP {}", family.join(" ")));
        let mut generation = family.clone();
        while !generation.is_empty() {
            let children = shell(&format!("pgrep -P {} || true", generation.join(",")));
            generation = children.lines().map(String::from).collect();
            shell(&format!("for child in {}; do kill -STOP $child || true; done", generation.join(" ")));
            family.extend(generation.clone());
        }
        shell(&format!("python3 -c '{SHUT_DOWN}' {:?}; kill -KILL {} || true", self.path, family.join(" ")));
        processes.iter_mut().for_each(|process| process.kill());
        until("the disk is let go", async || self.unmount()).await;
        // A container that is starting holds a copy of every mount, and mounting now would join that dead file system.
        until("its device is gone", async || shell(&format!("/sbin/losetup -j {:?}", self.image)).is_empty()).await;
        shell(&format!("mount -o loop {:?} {:?}", self.image, self.path));
    }

    fn unmount(&self) -> bool {
        Command::new("umount").arg(&self.path).output().unwrap().status.success()
    }

    fn command(&self, workspace: &Workspace, arguments: &[&str]) -> Command {
        let mut command = workspace.command(arguments);
        command.env("REACH_DATA_DIR", self.path.join("data"));
        command
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.path).output();
    }
}

/// All that the mesh has promised so far.
#[derive(Default)]
struct Promises {
    accepted: Vec<Value>,
    /// Each call with its reply, which no other run would give.
    results: Vec<(Value, Value)>,
    accepted_jobs: Vec<String>,
    /// Each job with its artifact.
    artifacts: Vec<(String, String)>,
}

async fn try_post(caller: &Caller, path: &str, body: &Value) -> Option<Value> {
    let answer = Caller::try_send(caller.request(reqwest::Method::POST, path).body(body.to_string())).await.ok()?;
    (answer.status < 300).then(|| answer.json())
}

async fn make_calls(caller: &Caller, promises: &Mutex<Promises>) -> Option<()> {
    loop {
        let size = if rand::random_bool(0.1) { 600_000 } else { 100 };
        let call =
            json!({"target": "worker", "request_id": rand::random::<u64>().to_string(), "payload": "x".repeat(size)});
        if rand::random() {
            let task = try_post(caller, "/v1/route", &with(call, json!({"mode": "async"}))).await?;
            promises.lock().accepted.push(task["task_id"].clone());
        } else {
            let reply = try_post(caller, "/v1/route", &call).await?["reply"].take();
            promises.lock().results.push((call, reply));
        }
    }
}

async fn run_jobs(caller: &Caller, promises: &Mutex<Promises>) -> Option<()> {
    loop {
        let content = rand::random::<u64>().to_string();
        let job = json!({"command": "cp given made; cat made", "files": {"given": content}, "max_attempts": 20});
        let id = try_post(caller, "/v1/jobs", &job).await?["job_id"].as_str()?.to_owned();
        promises.lock().accepted_jobs.push(id.clone());
        let waiting = caller.request(reqwest::Method::GET, &format!("/v1/jobs/{id}?wait=30"));
        if Caller::try_send(waiting).await.ok()?.json()["status"] == "succeeded" {
            promises.lock().artifacts.push((id, content));
        }
    }
}

/// By their paths, the files of the data folder that must never change.
fn own_files(disk: &Disk) -> Vec<(PathBuf, Vec<u8>)> {
    let data = disk.path.join("data");
    let homes = fs::read_dir(data.join("homes")).unwrap().map(|entry| entry.unwrap().path());
    let others =
        ["nats/login.json", "nats/identity.pem", "workers/w/id", "tokens/worker.token"].map(|name| data.join(name));
    homes.chain(others).map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn twenty_power_cuts_under_load_lose_nothing_that_was_acknowledged() {
    let (workspace, agent) = (Workspace::new(), Agent::start(async |_| rand::random::<u64>().to_string()).await);
    let disk = Disk::new(&workspace, "8G");
    workspace.write("worker.yaml", format!("name: worker\nendpoint: {}\n", agent.endpoint()));
    let nats_address = format!("127.0.0.1:{}", free_port());
    let flags = ["up", "--manifest", "worker.yaml", "--token-dir", "disk/data/tokens", "--nats-listen", &nats_address];
    let mut sidecar = Sidecar::start(disk.command(&workspace, &flags)).await;
    let token = Workspace::output(disk.command(&workspace, &["token", "--operator"])).await.ok();
    let start_worker = || Lab::spawn_worker(disk.command(&workspace, &["worker", "--name", "w"]));
    let (operator, mut worker) = (sidecar.with_token(&token), start_worker().await);
    let (files, promises) = (own_files(&disk), Mutex::new(Promises::default()));

    for cut in 0..20 {
        let load = async {
            let calls = join_all((0..8).map(|_| make_calls(&operator, &promises)));
            tokio::join!(calls, run_jobs(&operator, &promises));
        };
        let cutting = async {
            sleep(seconds(rand::random_range(0.1..1.2))).await;
            disk.cut_power(&mut [&mut sidecar.process, &mut worker]).await;
        };
        tokio::join!(load, cutting);
        let kept = own_files(&disk);
        let changed: Vec<_> = files.iter().filter(|file| !kept.contains(file)).map(|(path, _)| path).collect();
        assert!(changed.is_empty(), "cut {cut} has changed {changed:?}");
        sidecar.restart().await;
        worker = start_worker().await;
    }

    let Promises { accepted, results, accepted_jobs, artifacts } = promises.into_inner();
    println!("{} tasks, {} results, {} jobs", accepted.len(), results.len(), accepted_jobs.len());
    assert!(accepted.len() > 100 && results.len() > 100 && artifacts.len() > 5);
    for task in &accepted {
        assert_eq!(operator.settled(task).await["status"], "succeeded");
    }
    for (call, reply) in results {
        assert_eq!(operator.route(call).await.ok()["reply"], reply);
    }
    for (job, content) in &artifacts {
        assert_eq!(&operator.artifact(job, "made").await, content);
        assert!(operator.log(job).await.ends_with(content));
    }
    join_all(accepted_jobs.iter().map(|job| operator.succeeded(job))).await;
}

#[tokio::test]
async fn a_restart_on_a_disk_that_has_filled_up_loses_nothing() {
    let (workspace, agent) = (Workspace::new(), Agent::echo().await);
    let disk = Disk::new(&workspace, "4G");
    let mut sidecar = Sidecar::start(disk.command(&workspace, &["up"])).await;
    let operator =
        sidecar.with_token(&Workspace::output(disk.command(&workspace, &["token", "--operator"])).await.ok());
    let mut worker = Lab::spawn_worker(disk.command(&workspace, &["worker"])).await;
    sidecar.register("a", &agent, json!({})).await;
    let task = operator.submit(json!({"target": "a", "payload": 7})).await;
    let job = operator.submit_job(script("head -c 200000000 /dev/zero >weights")).await;
    operator.succeeded(&job).await;
    worker.terminate().await;
    sidecar.process.terminate().await;

    let free: u64 = shell(&format!("df --output=avail -B1 {:?} | tail -1", disk.path)).trim().parse().unwrap();
    shell(&format!("fallocate -l {} {:?}", free - 50_000_000, disk.path.join("other")));
    sidecar.restart().await;

    assert_eq!(operator.artifact(&job, "weights").await.len(), 200_000_000);
    assert_eq!(operator.task(&task).await["reply"], 7);
    fs::remove_file(disk.path.join("other")).unwrap();
    until("new work is taken", async || operator.route(json!({"target": "a", "request_id": "k"})).await.status == 200)
        .await;
}
