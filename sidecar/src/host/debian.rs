//! A package of Debian's, unpacked without installing it.
//!
//! apt checks the signatures. With a source list, index and cache of its own, it changes nothing on the system.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, ensure};
use tokio::process::Command;

/// The nats-server that we fetch needs the C library of this release or a later one.
const OLDEST_RELEASE: u32 = 12;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The system's hooks would act on the system's own caches.
const SETTINGS: &str = r#"
#clear APT::Update;
APT::Update::Error-Mode "any";
Acquire::Retries "1";
Acquire::http::Timeout "20";
Dir::State::status "/dev/null";
Dir::Etc::SourceParts "/dev/null";
"#;

/// Where this system takes its own packages from.
pub struct Archive {
    pub url: String,
    pub suite: String,
}

/// `None` unless this is a Debian that is new enough.
pub async fn archive() -> Option<Archive> {
    let system = fs::read_to_string("/etc/os-release").ok()?;
    let field = |name: &str| system.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_matches('"')));
    // Testing and unstable have no number.
    let release = field("VERSION_ID=").and_then(|number| number.parse().ok()).unwrap_or(OLDEST_RELEASE);
    if field("ID=")? != "debian" || release < OLDEST_RELEASE {
        return None;
    }
    let mut listing = Command::new("apt-get");
    listing.args(["indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)"]);
    let sources = run(&mut listing).await.ok()?;
    let suites = [field("VERSION_CODENAME=")?, "stable", "oldstable", "testing", "unstable", "sid"];
    sources.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        // Other vendors name their suites after Debian's too.
        [suite, "main", url] if suites.contains(&suite) && is_debian_archive(url) => {
            Some(Archive { url: url.into(), suite: suite.into() })
        }
        _ => None,
    })
}

/// Debian's cloud images name a file that lists its mirrors.
fn is_debian_archive(url: &str) -> bool {
    url.trim_end_matches('/').trim_end_matches(".list").ends_with("/debian")
}

/// Returns the folder within `scratch` that has the package's files.
pub async fn unpack(archive: &str, suite: &str, package: &str, scratch: &Path) -> anyhow::Result<PathBuf> {
    let mut shown = url::Url::parse(archive)?;
    let _ = shown.set_password(None);
    eprintln!("Fetching {package} from Debian's suite {suite} at {shown}. Nothing is installed on the system.");
    ensure!(suite.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'), "{suite:?} is no suite's name");
    let source = format!("deb [signed-by={KEYRING} target=Packages] {archive} {suite} main\n");
    fs::write(scratch.join("sources.list"), source)?;
    fs::write(scratch.join("apt.conf"), SETTINGS)?;
    fs::create_dir_all(scratch.join("lists/partial"))?;
    fs::create_dir_all(scratch.join("cache/archives/partial"))?;
    for action in [&["update"][..], &["download", package]] {
        let mut apt = Command::new("apt-get");
        apt.current_dir(scratch).args(["-qq", "-c", "apt.conf"]);
        for (option, name) in [("Etc::SourceList", "sources.list"), ("State::Lists", "lists"), ("Cache", "cache")] {
            apt.arg("-o").arg(format!("Dir::{option}={}", scratch.join(name).display()));
        }
        run(apt.args(action)).await?;
    }
    let mut files = fs::read_dir(scratch)?.flatten().map(|entry| entry.path());
    let package = files.find(|path| path.extension().is_some_and(|ending| ending == "deb"));
    let package = package.context("apt-get fetched no package")?;
    run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(scratch.join("package"))).await?;
    Ok(scratch.join("package"))
}

/// What the command printed. Its complaints become the error.
async fn run(command: &mut Command) -> anyhow::Result<String> {
    let name = command.as_std().get_program().display().to_string();
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    // As root, apt always notes that its own user cannot enter the private folder.
    let complaints: Vec<_> = said.lines().filter(|line| !line.contains("unsandboxed")).collect();
    ensure!(output.status.success(), "{name} failed: {}", complaints.join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
