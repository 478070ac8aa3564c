//! Answers arrive as their agents meant them, however they were encoded on the way.

use std::io::Write;

use flate2::write::{GzEncoder, ZlibEncoder};

use crate::support::*;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

async fn agent_that_sends(sidecar: &Caller, id: &str, encoding: &'static str, body: Vec<u8>) -> Agent {
    let headers = [("content-encoding", encoding), ("content-type", "application/json")];
    let agent = Agent::start(move |_| std::future::ready((headers, body.clone()))).await;
    sidecar.register(id, &agent, json!({})).await;
    agent
}

#[tokio::test]
async fn a_compressed_answer_is_unpacked_on_every_path() {
    let (_mesh, near, far) = Mesh::pair().await;
    let reply = json!({"text": "✅ ".repeat(100_000)});
    let mut deflated = ZlibEncoder::new(Vec::new(), Default::default());
    deflated.write_all(reply.to_string().as_bytes()).unwrap();
    for (encoding, body) in [("gzip", gzip(reply.to_string().as_bytes())), ("deflate", deflated.finish().unwrap())] {
        let _agent = agent_that_sends(&far, encoding, encoding, body).await;
        assert!(near.post(&format!("/v1/call?target={encoding}"), "{}").await.ok() == reply);
        assert!(near.route(json!({"target": encoding, "request_id": encoding})).await.ok()["reply"] == reply);
        assert!(near.settled(&near.submit(json!({"target": encoding})).await).await["reply"] == reply);
    }
}

#[tokio::test]
async fn an_answer_that_cannot_be_unpacked_or_is_too_large_unpacked_is_an_error() {
    let mesh = Mesh::start().await;
    let sidecar = mesh.sidecar_with(&["--max-body", "1MiB"]).await;
    let _unknown = agent_that_sends(&sidecar, "unknown", "br", b"?".into()).await;
    let damaged = agent_that_sends(&sidecar, "damaged", "gzip", b"not gzip at all".into()).await;
    let _huge = agent_that_sends(&sidecar, "huge", "gzip", gzip(&vec![b'1'; 4 << 20])).await;
    sidecar.call("unknown", json!({})).await.error_mentioning(502, "agent_error", "Content-Encoding");
    sidecar.route(json!({"target": "damaged", "request_id": "k"})).await.error_mentioning(
        502,
        "agent_error",
        "Content-Encoding",
    );
    assert_eq!(damaged.runs(), 1);
    sidecar.call("huge", json!({})).await.error(413, "too_large");
}

#[tokio::test]
async fn events_hold_no_character_at_which_a_reader_ends_a_line() {
    let mesh = Mesh::start().await;
    let (sidecar, text) = (mesh.sidecar().await, "ok ✅ 🙂 one\u{2028}two\u{2029}three\u{85}four\u{c}");
    let _agent = sidecar.echo("a").await;
    let task = sidecar.submit(json!({"target": "a", "payload": text})).await;
    sidecar.settled(&task).await;

    let events = sidecar.get(&format!("/v1/tasks/{}/events", task.as_str().unwrap())).await;

    assert!(events.body.is_ascii());
    let events = events.text();
    let lines = events.split(['\n', '\r', '\u{b}', '\u{c}', '\u{85}', '\u{2028}', '\u{2029}']);
    let data = lines.filter_map(|line| line.strip_prefix("data: "));
    let parsed: Vec<Value> = data.map(|json| serde_json::from_str(json).unwrap()).collect();
    assert_eq!(parsed.last().unwrap()["reply"], text);
}
