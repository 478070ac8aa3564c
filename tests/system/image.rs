//! Images made of this machine's own programs, so that no registry is needed.

use std::process::Command;

/// Runs a shell script that must succeed, and returns what it printed.
#[track_caller]
pub fn shell(script: &str) -> String {
    let output = Command::new("bash").args(["-euo", "pipefail", "-c", script]).output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// Removed when dropped.
pub struct Image(pub String);

/// Debian's, with what `venv` needs.
pub const PYTHON: &str = "/usr/bin/python3 /usr/lib/python3.* /usr/share/python-wheels";

impl Image {
    /// BusyBox, the files and folders at `paths`, and the libraries that those need.
    pub fn of(paths: &str) -> Self {
        let image = Self(format!("reach-test-{:x}", rand::random::<u64>()));
        shell(&format!(
            r#"root=$(mktemp -d); trap 'rm -rf "$root"' EXIT; chmod 755 "$root"; mkdir -m 1777 "$root/tmp"; mkdir "$root/bin"
            paths=$(echo /bin/busybox {paths})
            libraries=$(find -L $paths -type f \( -perm -u+x -o -name '*.so' \) -not -name '*.py' -exec ldd {{}} + 2>/dev/null | grep -o '/[^ :]* (' | tr -d ' (' | sort -u || true)
            cp -RL --parents $paths $libraries "$root" 2>/dev/null || true
            for applet in $(busybox --list); do [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"; done
            tar -C "$root" -cf - . | docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin' - {}"#,
            image.0
        ));
        image
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", "--force", &self.0]).output();
    }
}
