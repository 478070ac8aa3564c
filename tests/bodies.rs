//! Large and streamed bodies.

use std::{convert::Infallible, io, sync::Arc};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use reqwest::Method;
use tokio::sync::Semaphore;

use crate::support::*;

#[tokio::test]
async fn bodies_around_max_payload_arrive_whole_beside_small_calls() {
    for max_payload in [64 << 10, 1 << 20] {
        let mesh = Mesh::on(Nats::start(&format!("max_payload: {max_payload}")).await);
        let (near, far) = (mesh.sidecar().await, mesh.sidecar().await);
        let _agent = far.echo("worker").await;

        let large = join_all([max_payload - 1, max_payload, max_payload + 1, max_payload * 5].map(async |size| {
            let body = noise(size);
            assert!(near.post("/v1/call?target=worker", body.clone()).await.is(200).body == body, "{size}");
            let text = json!("x".repeat(size - 2));
            assert!(near.call("worker", text.clone()).await.ok()["reply"] == text, "{size}");
        }));
        let small = async {
            for number in 0..20 {
                assert_eq!(near.call("worker", json!(number)).await.ok()["reply"], number);
            }
        };
        tokio::join!(large, small);
    }
}

#[tokio::test]
async fn each_chunk_arrives_before_the_next_is_written() {
    let (_mesh, near, far) = Mesh::pair().await;
    let may_write = Arc::new(Semaphore::new(0));
    let permission = may_write.clone();
    let agent = Agent::start(move |_| {
        let permission = permission.clone();
        let events = stream::iter(0..40).then(move |number| {
            let permission = permission.clone();
            async move {
                permission.acquire().await.unwrap().forget();
                Ok::<_, Infallible>(format!("data: {number}\n\n"))
            }
        });
        async { ([("content-type", "text/event-stream")], Body::from_stream(events)) }
    })
    .await;
    far.register("talker", &agent, json!({})).await;

    for sidecar in [&near, &far] {
        let mut answer = sidecar.request(Method::POST, "/v1/call?target=talker").send().await.unwrap();
        assert_eq!(answer.headers()["content-type"], "text/event-stream");
        for number in 0..40 {
            may_write.add_permits(1);
            assert_eq!(answer.chunk().await.unwrap().unwrap(), format!("data: {number}\n\n"));
        }
        assert_eq!(answer.chunk().await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_slow_reader_holds_the_agent_back_and_memory_stays_flat() {
    let (_mesh, near, far) = Mesh::pair().await;
    let block = Bytes::from(noise(1_000_000));
    let source = block.clone();
    let agent = Agent::start(move |_| {
        let blocks = stream::repeat(source.clone()).take(200).map(Ok::<_, Infallible>);
        async { Body::from_stream(blocks) }
    })
    .await;
    far.register("source", &agent, json!({})).await;
    let before = [near.process.resident_mib(), far.process.resident_mib()];

    let mut answer = near.request(Method::POST, "/v1/call?target=source").send().await.unwrap();
    // Longer than the silence after which a sidecar is taken for dead.
    sleep(seconds(6.5)).await;
    let expected = block.repeat(2);
    let mut read = 0;
    while let Some(chunk) = answer.chunk().await.unwrap() {
        assert!(chunk == expected[read % block.len()..][..chunk.len()], "at byte {read}");
        read += chunk.len();
    }

    assert_eq!(read, 200_000_000);
    for (sidecar, before) in [&near, &far].into_iter().zip(before) {
        assert!(sidecar.process.resident_mib() < before + 40, "{before} MiB, then {}", sidecar.process.resident_mib());
    }
}

#[tokio::test]
async fn a_stream_that_breaks_never_ends_cleanly() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::start(async |_| {
        let crash = stream::once(async {
            sleep(seconds(0.1)).await;
            Err(io::Error::other("crash"))
        });
        Body::from_stream(stream::iter([Ok("half")]).chain(crash))
    })
    .await;
    far.register("talker", &agent, json!({})).await;

    assert!(Caller::try_send(near.request(Method::POST, "/v1/call?target=talker")).await.is_err());
    assert_eq!(near.call("talker", json!({})).await.error(502, "connection_lost")["delivered"], "yes");
}

#[tokio::test]
async fn an_answer_that_nobody_reads_frees_its_slot_at_the_timeout() {
    let (_mesh, _near, far) = Mesh::pair().await;
    let agent = far.echo("narrow").await;
    far.register("narrow", &agent, json!({"max_concurrency": 1})).await;

    let _unread =
        far.request(Method::POST, "/v1/call?target=narrow&timeout=2").body(vec![0; 40 << 20]).send().await.unwrap();

    far.route(json!({"target": "narrow", "timeout": 20})).await.ok();
}

#[tokio::test]
async fn sixty_four_mebibytes_pass_both_ways_on_every_path() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (_worker, sender, body) = (far.echo("worker").await, near.echo("sender").await, Bytes::from(noise(64 << 20)));

    for query in ["", "&request_id=k", "&request_id=k"] {
        assert!(
            near.post(&format!("/v1/call?target=worker{query}"), body.clone()).await.is(200).body == body,
            "{query}"
        );
    }
    let text = format!("\"{}\"", "x".repeat((64 << 20) - 2));
    near.post("/v1/call?target=worker&mode=async&sender=sender&callback=true", text.clone()).await.is(202);
    sender.until_runs(1).await;
    assert!(sender.last().body.ends_with(format!("{text}}}").as_bytes()));
}
