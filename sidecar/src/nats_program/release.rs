//! The makers' release for Linux, pinned by its checksum.

use std::{
    env::consts::ARCH,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use flate2::read::GzDecoder;
use ring::digest::{SHA256, digest};
use url::Url;

const DOWNLOADS: &str = "https://github.com/nats-io/nats-server/releases/download";
const VERSION: &str = "2.15.1";

/// Rust's name for the processor, the makers' name, and the archive's SHA-256 as nats-io/nats-docker gives it.
const BUILDS: [(&str, &str, &str); 5] = [
    ("x86_64", "amd64", "bf5edc7b1ce98e885c368cb43a886eb148dc5d0551d99f3cf6141fb5e1954c70"),
    ("aarch64", "arm64", "e2fbab4cad7d3c76e3052eb959570393c9d73ba756b70bf8e9eea61e9ae6d49c"),
    ("arm", "arm6", "a8c76cf2e716745ea140636c02f89195fb209ccbd01be46d3d973acee7d8d2e7"),
    ("powerpc64", "ppc64le", "4918414d24b16c30e71352e362b2d89e9e47c557514cefb5d4c6f2523cfee73d"),
    ("s390x", "s390x", "478644ef83c46f585f9714b05201b5596e718cdd55ef295fb31abef6a71b4646"),
];

const MAX_ARCHIVE: usize = 128 << 20;
const STALL_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the program's path within `scratch`. `sha256` replaces the pinned checksum.
pub async fn fetch(mirror: Option<&Url>, sha256: Option<&str>, scratch: &Path) -> anyhow::Result<PathBuf> {
    let build = BUILDS.iter().find(|(processor, ..)| *processor == ARCH);
    let (_, processor, pinned) = build.with_context(|| format!("no release is known for {ARCH}"))?;
    let name = format!("nats-server-v{VERSION}-linux-{processor}");
    let base = mirror.map_or(DOWNLOADS, Url::as_str).trim_end_matches('/');
    let url = Url::parse(&format!("{base}/v{VERSION}/{name}.tar.gz"))?;
    let mut shown = url.clone();
    let _ = shown.set_password(None);
    eprintln!("Fetching nats-server {VERSION} from {shown}.");

    let archive = download(url).await?;
    let found: String = digest(&SHA256, &archive).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let expected = sha256.unwrap_or(pinned).trim();
    ensure!(found.eq_ignore_ascii_case(expected), "its SHA-256 checksum is {found} and should be {expected}");
    tar::Archive::new(GzDecoder::new(&archive[..])).unpack(scratch).context("it cannot be unpacked")?;
    Ok(scratch.join(name).join("nats-server"))
}

async fn download(url: Url) -> anyhow::Result<Vec<u8>> {
    let client = reqwest::Client::builder().tls_backend_preconfigured(reach_client::tls::trusting_the_system());
    let client = client.connect_timeout(STALL_TIMEOUT).read_timeout(STALL_TIMEOUT).build()?;
    let response = client.get(url).send().await.and_then(reqwest::Response::error_for_status);
    let mut response = response.map_err(reqwest::Error::without_url)?;
    let mut archive = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        archive.extend_from_slice(&chunk);
        ensure!(archive.len() <= MAX_ARCHIVE, "it is larger than any release");
    }
    Ok(archive)
}
