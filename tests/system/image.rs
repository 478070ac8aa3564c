//! Images made of this machine's own programs, so that no registry is needed.

use std::process::Command;

/// The repository.
pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Debian's, with what `venv` needs.
pub const PYTHON: &str = "/usr/bin/python3 /usr/lib/python3.* /usr/share/python-wheels";

/// Runs a shell script that must succeed, and returns what it printed.
#[track_caller]
pub fn shell(script: &str) -> String {
    let output = Command::new("bash").args(["-euo", "pipefail", "-c", script]).output().unwrap();
    let [printed, said] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{said}{printed}\n{script}");
    printed.trim().into()
}

/// As [`shell`], while the test's other work goes on.
pub async fn in_background(script: String) -> String {
    tokio::task::spawn_blocking(move || shell(&script)).await.unwrap()
}

/// Removed when dropped.
pub struct Image(pub String);

impl Image {
    /// Only a name.
    pub fn unbuilt() -> Self {
        Self(format!("reach-test-{:x}", rand::random::<u64>()))
    }

    /// BusyBox, what lies at `paths`, and the libraries that those need. `FROM=TO` puts a file elsewhere.
    pub fn of(paths: &str) -> Self {
        let image = Self::unbuilt();
        shell(&format!("bash {ROOT}/tests/system/make_image.sh {} {paths}", image.0));
        image
    }

    /// Stands in for the Rust image. Its `cargo` only delivers the program under test.
    pub fn builder() -> Self {
        let cargo = format!("{ROOT}/tests/system/cargo_stand_in.sh=/usr/local/bin/cargo");
        Self::of(&format!(
            "{cargo} {}=/built/reach /dev/null=/etc/ssl/certs/ca-certificates.crt",
            env!("CARGO_BIN_EXE_reach")
        ))
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", "--force", &self.0]).output();
    }
}
