//! A sidecar in a container that has little memory.

use std::process::Command;

use bytes::Bytes;

use crate::{image::*, support::*};

/// Removed when dropped, since it outlives a `docker run` that is killed.
struct Container(String);

impl Drop for Container {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rm", "--force", &self.0]).output();
    }
}

#[tokio::test]
async fn many_large_bodies_do_not_get_it_killed() {
    let (mesh, image) = (Mesh::start().await, Image::of(&format!("{}=/bin/reach", env!("CARGO_BIN_EXE_reach"))));
    let (container, mut run) = (Container(image.0.clone()), Command::new("docker"));
    run.args("run --network host --memory 256m --memory-swap 256m -e HOME=/tmp -e REACH_LISTEN --name".split(' '));
    run.args([&container.0, &image.0, "reach", "up", "--nats", &mesh.nats.url()]);
    let sidecar = Sidecar::start(run).await;
    let slow = Agent::start(|_| sleep(seconds(1.0))).await;
    sidecar.register("slow", &slow, json!({"max_concurrency": 1})).await;
    let body = Bytes::from(vec![0; 64 << 20]);

    let answers =
        join_all((0..20).map(|_| {
            Caller::try_send(sidecar.request(reqwest::Method::POST, "/v1/call?target=slow").body(body.clone()))
        }));

    let statuses: Vec<_> = answers.await.into_iter().flatten().map(|answer| answer.status).collect();
    assert!(statuses.contains(&200) && statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
    sidecar.call("slow", json!({})).await.ok();
}
