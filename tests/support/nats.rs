use std::{env, fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use super::{Process, free_port, until};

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
}

impl Nats {
    pub async fn start(more_config: &str) -> Self {
        Self::configured(&format!("jetstream {{ store_dir: store }}\n{more_config}")).await
    }

    pub async fn configured(config: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        fs::write(folder.path().join("server.conf"), format!("listen: \"127.0.0.1:{port}\"\n{config}\n")).unwrap();
        Self { process: Self::launch(&folder).await, port, folder }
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
