use std::{
    env, fs,
    ops::Deref,
    path::PathBuf,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use super::{Agent, Caller, Link, Nats, Process, Value, free_port, json, nats_program, until};

/// A folder to run `reach` in, with a data folder of its own.
pub struct Workspace(TempDir);

pub struct Printed {
    pub succeeded: bool,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Printed {
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.succeeded, "the command failed: {}", self.stderr);
        self.stdout.trim_end().into()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn failure(self) -> String {
        assert!(!self.succeeded, "the command succeeded: {}", self.stdout);
        self.stderr
    }
}

impl Workspace {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_of(env!("CARGO_BIN_EXE_reach"), arguments)
    }

    pub fn command_of(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        for (name, _) in env::vars().filter(|(name, _)| name.starts_with("REACH_")) {
            command.env_remove(name);
        }
        command.args(arguments).current_dir(&self.0);
        // Away from the settings files of whoever runs the tests.
        command.env("HOME", self.0.path()).env_remove("XDG_CONFIG_HOME").env_remove("XDG_DATA_HOME");
        command.env("REACH_DATA_DIR", self.path("data")).env("REACH_NATS_SERVER", nats_program());
        command
    }

    pub async fn reach(&self, arguments: &[&str]) -> Printed {
        Self::output(self.command(arguments)).await
    }

    pub async fn output(command: Command) -> Printed {
        let mut command = tokio::process::Command::from(command);
        let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(super::PATIENCE, running).await.expect("the command hangs").unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Printed {
            succeeded: output.status.success(),
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    /// `reach up` on a port of its own.
    pub async fn up(&self, flags: &[&str]) -> Sidecar {
        Sidecar::start(self.command(&[&["up"], flags].concat())).await
    }
}

pub struct Mesh {
    pub nats: Nats,
    workspace: Workspace,
}

impl Deref for Mesh {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Mesh {
    pub async fn start() -> Self {
        Self::on(Nats::start("").await)
    }

    pub fn on(nats: Nats) -> Self {
        Self { nats, workspace: Workspace::new() }
    }

    /// A mesh with a sidecar for callers and one for agents.
    pub async fn pair() -> (Self, Sidecar, Sidecar) {
        let mesh = Self::start().await;
        let (near, far) = tokio::join!(mesh.sidecar(), mesh.sidecar());
        (mesh, near, far)
    }

    pub async fn sidecar(&self) -> Sidecar {
        self.sidecar_with(&[]).await
    }

    pub async fn sidecar_with(&self, flags: &[&str]) -> Sidecar {
        self.up(&[&["--nats", &self.nats.url()], flags].concat()).await
    }

    /// A sidecar whose connection to NATS can be disturbed.
    pub async fn sidecar_behind_link(&self) -> (Sidecar, Link) {
        let link = Link::to(self.nats.port).await;
        (self.up(&["--nats", &link.url()]).await, link)
    }

    /// A token for an agent, or with `--operator` for an operator.
    pub async fn token(&self, holder: &str) -> String {
        self.reach(&["token", holder, "--nats", &self.nats.url()]).await.ok()
    }
}

/// Derefs to a caller without a token.
pub struct Sidecar {
    pub process: Process,
    command: Command,
    caller: Caller,
}

impl Deref for Sidecar {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.caller
    }
}

impl Sidecar {
    pub async fn start(mut command: Command) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        command.env("REACH_LISTEN", &address);
        let mut sidecar = Self { process: Process::spawn(&mut command), command, caller: Caller::at(&address) };
        sidecar.until_started().await;
        sidecar
    }

    /// Kills it if it still runs, and starts it with the same flags.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        self.until_started().await;
    }

    async fn until_started(&mut self) {
        until("the sidecar is ready", async || {
            assert!(self.process.is_running(), "the sidecar exited: {}", self.process.log());
            self.caller.is_ready().await
        })
        .await;
    }

    /// Starts an echoing agent and registers it, without a token.
    pub async fn echo(&self, id: &str) -> Agent {
        let agent = Agent::echo().await;
        self.register(id, &agent, json!({})).await;
        agent
    }
}
