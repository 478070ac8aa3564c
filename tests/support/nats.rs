use std::{env, fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use super::{Caller, Process, free_port, join_all, until};

pub fn nats_program() -> PathBuf {
    let folders = env::split_paths(&env::var_os("PATH").unwrap()).chain(["/usr/sbin".into()]).collect::<Vec<_>>();
    let installed = || folders.iter().map(|folder| folder.join("nats-server")).find(|file| file.is_file());
    env::var_os("TEST_NATS_SERVER")
        .map(PathBuf::from)
        .or_else(installed)
        .expect("nats-server is missing: run `make test`")
}

pub struct Nats {
    pub process: Process,
    pub port: u16,
    folder: TempDir,
    /// Of a node in a cluster.
    pub monitor: Option<Caller>,
}

impl Nats {
    pub async fn start(more_config: &str) -> Self {
        Self::configured(&format!("jetstream {{ store_dir: store }}\n{more_config}")).await
    }

    pub async fn configured(config: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        fs::write(folder.path().join("server.conf"), format!("listen: \"127.0.0.1:{port}\"\n{config}\n")).unwrap();
        Self { process: Self::launch(&folder).await, port, folder, monitor: None }
    }

    pub async fn cluster(size: usize) -> Vec<Self> {
        let route_ports: Vec<_> = (0..size).map(|_| free_port()).collect();
        let routes: Vec<_> = route_ports.iter().map(|port| format!("nats://127.0.0.1:{port}")).collect();
        let nodes = join_all(route_ports.iter().map(async |port| {
            let monitor = format!("127.0.0.1:{}", free_port());
            let cluster = format!("cluster {{ name: test, listen: \"127.0.0.1:{port}\", routes: {routes:?} }}");
            let node = Self::start(&format!("server_name: n{port}\nhttp: \"{monitor}\"\n{cluster}")).await;
            Self { monitor: Some(Caller::at(&monitor)), ..node }
        }))
        .await;
        Self::until_whole(&nodes).await;
        nodes
    }

    /// Until every node has caught up, so that losing another leaves a majority.
    pub async fn until_whole(nodes: &[Self]) {
        for monitor in nodes.iter().filter_map(|node| node.monitor.as_ref()) {
            until("the node is healthy", async || monitor.get("/healthz").await.status == 200).await;
        }
    }

    async fn launch(folder: &TempDir) -> Process {
        let process = Process::spawn(Command::new(nats_program()).args(["-c", "server.conf"]).current_dir(folder));
        until("nats-server is ready", async || process.log().contains("Server is ready")).await;
        process
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// Kills it if it still runs, and starts it on the same port and store.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Self::launch(&self.folder).await;
    }

    pub fn erase_store(&mut self) {
        self.process.kill();
        fs::remove_dir_all(self.folder.path().join("store")).unwrap();
    }
}
