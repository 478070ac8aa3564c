use std::{env, fs, path::PathBuf, process::Command, sync::LazyLock};

use tempfile::TempDir;

use super::{Caller, Process, Value, free_port, until};

/// Where the make targets keep their tools.
pub const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/tools");

pub fn nats_program() -> PathBuf {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut setup = Command::new(env!("CARGO_BIN_EXE_reach"));
        setup.args(["setup", "--data-dir", &format!("{TOOLS}/nats")]);
        let output =
            setup.envs(env::var_os("TEST_NATS_SERVER").map(|path| ("REACH_NATS_SERVER", path))).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    });
    PROGRAM.clone()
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
        let mut nodes = Vec::new();
        // In turn, since two nodes of version 2.10 that start at once sometimes elect no leader.
        for port in &route_ports {
            let monitor = format!("127.0.0.1:{}", free_port());
            let cluster = format!("cluster {{ name: test, listen: \"127.0.0.1:{port}\", routes: {routes:?} }}");
            let node = Self::start(&format!("server_name: n{port}\nhttp: \"{monitor}\"\n{cluster}")).await;
            nodes.push(Self { monitor: Some(Caller::at(&monitor)), ..node });
        }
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

    /// Starts it again with another configuration.
    pub async fn reconfigure(&mut self, config: &str) {
        self.process.terminate().await;
        let listen = format!("listen: \"127.0.0.1:{}\"\n{config}\n", self.port);
        fs::write(self.folder.path().join("server.conf"), listen).unwrap();
        self.restart().await;
    }

    /// Sends a request as any NATS client would, such as one to the JetStream API.
    pub async fn request(&self, subject: &str, body: impl ToString) -> Value {
        let client = async_nats::connect(self.url()).await.unwrap();
        let answer = client.request(subject.to_owned(), body.to_string().into()).await.unwrap();
        serde_json::from_slice(&answer.payload).unwrap()
    }

    /// The settings and state of a stream of the default mesh.
    pub async fn stream(&self, store: &str) -> Value {
        let bucket = self.request(&format!("$JS.API.STREAM.INFO.KV_reach-default-{store}"), "").await;
        if bucket["error"].is_null() {
            return bucket;
        }
        self.request(&format!("$JS.API.STREAM.INFO.reach-default-{store}"), "").await
    }

    /// Of a bucket of the default mesh.
    pub async fn keys(&self, store: &str) -> Vec<String> {
        let subject = format!("$JS.API.STREAM.INFO.KV_reach-default-{store}");
        let info = self.request(&subject, r#"{"subjects_filter": ">"}"#).await;
        let subjects = info["state"]["subjects"].as_object().into_iter().flatten();
        subjects.filter_map(|(subject, _)| Some(subject.splitn(3, '.').nth(2)?.into())).collect()
    }

    pub fn erase_store(&mut self) {
        self.process.kill();
        fs::remove_dir_all(self.folder.path().join("store")).unwrap();
    }
}
