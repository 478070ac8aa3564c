//! The logins of invited machines, changed while the managed server runs.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::SocketAddr,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use reach_schemas::MeshName;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep};

use super::{
    Broker, Login,
    login::{CONFIG, Machine, OWNER, PID_FILE},
};
use crate::{host::files, secret::Secret};

const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);

/// No other process changes the logins while this lives.
pub struct Machines {
    folder: PathBuf,
    login: Login,
    _lock: File,
}

impl Machines {
    pub fn open(folder: PathBuf) -> anyhow::Result<Self> {
        let lock = Login::lock(&folder)?;
        let login = Login::read(&folder).with_context(|| format!("cannot read the login in {}", folder.display()))?;
        Ok(Self { folder, login, _lock: lock })
    }

    /// Where the server listens for other machines, if it does.
    pub fn open_at(&self) -> Option<SocketAddr> {
        self.login.open_at
    }

    pub fn all(&self) -> &BTreeMap<String, Machine> {
        &self.login.machines
    }

    pub fn unused_name(&self) -> String {
        let mut names = (1..).map(|number| format!("machine-{number}"));
        names.find(|name| !self.all().contains_key(name)).unwrap_or_default()
    }

    /// The machine's join string, once the server takes it. A name that was invited before keeps its login.
    pub async fn invite(&mut self, name: &str, addresses: Vec<String>, mesh: MeshName) -> anyhow::Result<Secret> {
        ensure!(name != OWNER, "the name \"{OWNER}\" is this machine's own: choose another");
        let new = || Machine { password: Some(Secret::generate("")), invited: SystemTime::now().into() };
        let password = self.login.machines.entry(name.into()).or_insert_with(new).password.clone();
        let password = password.with_context(|| format!("finish revoking it first: `reach invite --revoke {name}`"))?;
        self.reload()?;
        self.until_login(name, &password, true).await?;
        Login::invitation(&self.folder, (name, &password), addresses, Some(mesh))
    }

    /// Returns once the server refuses the machine. It stays in the list until [`Self::remove`].
    pub async fn cut_off(&mut self, name: &str) -> anyhow::Result<()> {
        let unknown = || format!("no machine is named \"{name}\": `reach invite --list` shows them");
        let password = self.login.machines.get_mut(name).with_context(unknown)?.password.take();
        self.reload()?;
        match password {
            Some(password) if self.open_at().is_some() => self.until_login(name, &password, false).await,
            _ => Ok(()),
        }
    }

    pub fn remove(&mut self, name: &str) -> anyhow::Result<()> {
        self.login.machines.remove(name);
        self.login.write(&self.folder, self.config()?)
    }

    fn config(&self) -> anyhow::Result<serde_json::Value> {
        let config: serde_json::Value = serde_json::from_str(&files::read_text(&self.folder.join(CONFIG))?)?;
        ensure!(config["pid_file"] == PID_FILE, "an older `reach up` runs this server: restart it first");
        Ok(config)
    }

    /// On this signal the server reads its users again, and closes the connections of those that are gone.
    fn reload(&self) -> anyhow::Result<()> {
        self.login.write(&self.folder, self.config()?)?;
        let pid = fs::read_to_string(self.folder.join(PID_FILE)).ok().and_then(|text| text.trim().parse().ok());
        let server = pid.and_then(Pid::from_raw).context("nats-server is not running")?;
        kill_process(server, Signal::HUP).context("cannot tell nats-server to read its users again")
    }

    async fn until_login(&self, name: &str, password: &Secret, should_work: bool) -> anyhow::Result<()> {
        let here = vec![self.login.address().to_string()];
        let broker =
            Broker { join: Some(Login::invitation(&self.folder, (name, password), here, None)?), ..Default::default() };
        let (mesh, deadline): (MeshName, _) =
            ("default".parse().map_err(anyhow::Error::msg)?, Instant::now() + RELOAD_TIMEOUT);
        while broker.connect(mesh.clone()).await.is_ok() != should_work {
            let log = self.folder.join("server.log");
            ensure!(Instant::now() < deadline, "nats-server has not taken the change; see {}", log.display());
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}
