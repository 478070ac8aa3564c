//! Getting a nats-server on a machine that has none, from a mirror on loopback.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use crate::support::*;

/// An archive in the makers' layout, and its checksum.
fn release() -> (Vec<u8>, String) {
    let processor = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    let mut archive = tar::Builder::new(packer);
    let name = format!("nats-server-v2.15.1-linux-{processor}/nats-server");
    archive.append_path_with_name(nats_program(), name).unwrap();
    let archive = archive.into_inner().unwrap().finish().unwrap();
    let checksum = ring::digest::digest(&ring::digest::SHA256, &archive);
    (archive, checksum.as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// It redirects, as the makers' host does.
async fn mirror_of(archive: Vec<u8>) -> Agent {
    let archive = bytes::Bytes::from(archive);
    Agent::start(move |request| {
        std::future::ready(match request.path.as_str() {
            "/file" => archive.clone().into_response(),
            path if path.starts_with("/v2.15.1/nats-server-v2.15.1-linux-") => {
                axum::response::Redirect::temporary("/file").into_response()
            }
            _ => http::StatusCode::NOT_FOUND.into_response(),
        })
    })
    .await
}

/// With nothing but an outdated server on the PATH.
fn command(workspace: &Workspace, mirror_port: u16, arguments: &[&str]) -> Command {
    if !workspace.path("old").exists() {
        workspace.write("old/nats-server", "#!/bin/sh\necho nats-server: v2.9.10\n");
        fs::set_permissions(workspace.path("old/nats-server"), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let mut command = workspace.command(arguments);
    command.env_remove("REACH_NATS_SERVER").env("PATH", workspace.path("old")).env("NO_PROXY", "127.0.0.1");
    command.env("REACH_NATS_MIRROR", format!("http://127.0.0.1:{mirror_port}"));
    command
}

#[tokio::test]
async fn a_server_is_fetched_announced_and_kept_for_next_time() {
    let (workspace, (archive, checksum)) = (Workspace::new(), release());
    let mut mirror = mirror_of(archive).await;
    let up = command(&workspace, mirror.port, &["up", "--fetch-nats", "--nats-sha256", &checksum]);
    let mut sidecar = Sidecar::start(up).await;
    assert_mentions(
        &sidecar.process.log(),
        &format!("Fetching nats-server 2.15.1 from http://127.0.0.1:{}", mirror.port),
    );
    sidecar.process.terminate().await;
    mirror.crash().await;

    let kept = Workspace::output(command(&workspace, mirror.port, &["setup"])).await.ok();
    assert_eq!(kept, workspace.path("data/bin/nats-server").display().to_string());
    Sidecar::start(command(&workspace, mirror.port, &["up"])).await;
}

#[tokio::test]
async fn an_archive_with_another_checksum_is_refused() {
    let (workspace, mirror) = (Workspace::new(), mirror_of(release().0).await);
    let refusal = Workspace::output(command(&workspace, mirror.port, &["setup", "--fetch-nats"])).await.failure();
    assert_mentions(&refusal, "checksum");
    assert!(!workspace.path("data/bin/nats-server").exists());
}

#[tokio::test]
async fn offline_or_with_an_old_program_the_error_says_what_to_do() {
    let (workspace, nobody) = (Workspace::new(), free_port());
    let offline = Workspace::output(command(&workspace, nobody, &["setup", "--fetch-nats"])).await.failure();
    assert_mentions(&offline, "Connection refused");
    assert_mentions(&offline, "--nats-server PATH");
    let old = command(&workspace, nobody, &["up", "--listen", "127.0.0.1:0", "--nats-server", "old/nats-server"]);
    assert_mentions(&Workspace::output(old).await.failure(), "2.10 or newer");
}
