//! Too much, too slow and too deep: each is refused or served, and other callers carry on.

use std::{convert::Infallible, io::Write, process::Command};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

const MIB: usize = 1 << 20;

async fn open(sidecar: &Sidecar, sent: &str) -> TcpStream {
    let mut socket = TcpStream::connect(sidecar.url.trim_start_matches("http://")).await.unwrap();
    socket.write_all(sent.as_bytes()).await.unwrap();
    socket
}

fn head(path: &str, length: usize) -> String {
    format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n")
}

async fn read_until_closed(socket: &mut TcpStream) -> Vec<u8> {
    let mut all = Vec::new();
    tokio::time::timeout(seconds(90.0), socket.read_to_end(&mut all)).await.unwrap().unwrap();
    all
}

async fn idle_connections(sidecar: &Sidecar, count: usize) -> Vec<TcpStream> {
    let mut idle = Vec::new();
    for _ in 0..count {
        let mut socket = open(sidecar, "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
        assert_eq!(socket.read_u8().await.unwrap(), b'H');
        idle.push(socket);
    }
    idle
}

/// Does `work` while calling the agent `bystander`, and returns the sidecar's most memory in MiB too.
async fn beside_small_calls<T>(sidecar: &Sidecar, work: impl Future<Output = T>) -> (T, u64) {
    let mut most = 0;
    let calling = async {
        loop {
            sidecar.call("bystander", json!({"text": "x".repeat(50_000)})).await.ok();
            most = most.max(sidecar.process.resident_mib());
            sleep(seconds(0.1)).await;
        }
    };
    let done = tokio::select! {
        done = work => done,
        never = calling => never,
    };
    (done, most)
}

#[tokio::test]
async fn ten_thousand_idle_connections_keep_nobody_out() {
    allow_open_files(14_000);
    let (_mesh, near, far) = Mesh::pair().await;
    let (_agent, before) = (far.echo("bystander").await, near.process.resident_mib());

    let (_idle, most) = beside_small_calls(&near, idle_connections(&near, 10_000)).await;

    Caller::at(&near.url).call("bystander", json!({})).await.ok();
    assert!(most < before + 300, "{before} MiB, then {most}");
}

#[tokio::test]
async fn idle_connections_are_closed_before_files_run_out_and_a_call_in_progress_is_not() {
    let mesh = Mesh::start().await;
    let plain = mesh.command(&["up", "--nats", &mesh.nats.url()]);
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 128; exec \"$@\"", "sh"]).arg(plain.get_program()).args(plain.get_args());
    limited.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let sidecar = Sidecar::start(limited).await;
    let agent = sidecar.echo("slow").await;

    let (answer, _idle) = tokio::join!(sidecar.call("slow", json!({"sleep": 2})), async {
        agent.until_runs(1).await;
        idle_connections(&sidecar, 400).await
    });

    answer.ok();
    assert_mentions(&sidecar.process.log(), "closing the idle ones");
}

#[tokio::test]
async fn slow_senders_hold_no_room_and_are_let_go() {
    let (_mesh, near, far) = Mesh::pair().await;
    let _agent = far.echo("bystander").await;
    let start = format!("{}begun", head("/v1/call?target=bystander", 64 * MIB));
    let mut senders = join_all((0..12).map(|_| open(&near, &start))).await;
    senders.push(open(&near, &head("/v1/route", 10)).await);
    let mut silent = [open(&near, "").await, open(&near, "POST /v1/call HTTP/1.1\r\nHo").await];

    near.post("/v1/call?target=bystander", vec![0; 8 * MIB]).await.is(200);

    for sender in &mut senders {
        assert_mentions(&String::from_utf8_lossy(&read_until_closed(sender).await), "stalled for 30 s");
    }
    for socket in &mut silent {
        assert_eq!(read_until_closed(socket).await, b"");
    }
}

#[tokio::test]
async fn answers_that_nobody_reads_are_bounded_and_dropped() {
    let (_mesh, near, far) = Mesh::pair().await;
    let large = Bytes::from(format!("\"{}\"", "x".repeat(60 * MIB)));
    let source = Agent::start(move |_| std::future::ready(large.clone())).await;
    far.register("source", &source, json!({})).await;
    let _agent = far.echo("bystander").await;
    let call = r#"{"target": "source", "timeout": 120}"#;
    let request = format!("{}{call}", head("/v1/route", call.len()));
    let mut stalled = Vec::new();
    for _ in 0..4 {
        stalled.push(open(&near, &request).await);
        stalled.last_mut().unwrap().read_u8().await.unwrap();
    }

    let (next, _) = beside_small_calls(&near, near.post("/v1/route", call)).await;

    assert!(next.is(200).body.len() > 60 * MIB);
    assert!(read_until_closed(&mut stalled[0]).await.len() < 60 * MIB, "the first had to give way");
}

#[tokio::test]
async fn many_large_bodies_at_once_are_served_or_refused_in_bounded_memory() {
    let mesh = Mesh::start().await;
    let sidecar = &mesh.sidecar().await;
    let (_bystander, narrow) = (sidecar.echo("bystander").await, Agent::start(|_| std::future::pending::<()>()).await);
    sidecar.register("narrow", &narrow, json!({"max_concurrency": 1})).await;
    let (block, whole) = (Bytes::from(vec![0; MIB]), Bytes::from(vec![0; 64 * MIB]));
    let send = async |number: usize| {
        let chunks =
            stream::iter(vec![block.clone(); 64].into_iter().map(|block| Ok::<_, Infallible>(Frame::data(block))));
        let body =
            if number.is_multiple_of(2) { whole.clone().into() } else { reqwest::Body::wrap(StreamBody::new(chunks)) };
        Caller::try_send(sidecar.request(reqwest::Method::POST, "/v1/call?target=narrow&timeout=6").body(body)).await
    };

    let (answers, most) = beside_small_calls(sidecar, join_all((0..40).map(send))).await;

    let statuses: Vec<_> = answers.into_iter().flatten().map(|answer| answer.status).collect();
    assert!(statuses.contains(&429) && statuses.iter().all(|status| [429, 504].contains(status)), "{statuses:?}");
    assert!(narrow.runs() > 0 && most < 1200, "{} runs, {most} MiB for 2,560 MiB sent", narrow.runs());
}

#[tokio::test]
async fn ten_times_the_load_that_an_agent_can_serve_leaves_it_working() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (_bystander, narrow) = (far.echo("bystander").await, Agent::echo().await);
    far.register("narrow", &narrow, json!({"max_concurrency": 2})).await;
    // It serves 20 a second.
    let call = async |number: u32| {
        sleep(seconds(0.005) * number).await;
        near.route(json!({"target": "narrow", "timeout": 1, "payload": {"sleep": 0.1}})).await
    };

    let (answers, _) = beside_small_calls(&near, join_all((0..1200).map(call))).await;

    for answer in answers.iter().filter(|answer| answer.status != 200) {
        assert!(["overloaded", "deadline_exceeded"].map(Some).contains(&answer.header("reach-error")));
    }
    let later = |status| answers[600..].iter().filter(|answer| answer.status == status).count();
    assert!(later(200) > 10 && later(429) > 300, "{} served, {} refused", later(200), later(429));
    near.call("narrow", json!({})).await.ok();
}

#[tokio::test]
async fn deeply_nested_json_is_passed_on_or_refused() {
    let lab = Lab::start().await;
    let (sidecar, agent) = (&lab.sidecar, Agent::start(async |call: Received| call.body).await);
    let lists = json!({"name": "work", "input_schema": {"items": {"$ref": "#"}}});
    sidecar.register("open", &agent, json!({})).await;
    sidecar.register("checked", &agent, json!({"capabilities": [lists]})).await;
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let rpc =
        |method, params: String| format!(r#"{{"jsonrpc": "2.0", "id": 1, "method": "{method}", "params": {params}}}"#);
    let message = format!(r#"{{"message": {{"messageId": "m", "role": "ROLE_USER", "parts": [{{"data": {deep}}}]}}}}"#);
    let caller = lab
        .with_header("accept", "application/json, text/event-stream")
        .with_header("content-type", "application/json");

    for (path, body, status) in [
        ("/v1/route", format!(r#"{{"target": "open", "payload": {deep}}}"#), 200),
        ("/v1/route", format!(r#"{{"target": "open", "request_id": "k", "payload": {deep}}}"#), 200),
        ("/v1/route", format!(r#"{{"target": "checked", "payload": {deep}}}"#), 422),
        ("/v1/route", format!(r#"{{"target": {deep}}}"#), 400),
        ("/v1/register", format!(r#"{{"name": "deep", "metadata": {deep}}}"#), 400),
        ("/v1/jobs", format!(r#"{{"command": ["true"], "sweep": {{"a": {deep}}}}}"#), 400),
        (
            "/mcp",
            rpc("tools/call", format!(r#"{{"name": "call", "arguments": {{"target": "open", "payload": {deep}}}}}"#)),
            200,
        ),
        ("/a2a/open", rpc("SendMessage", message), 200),
    ] {
        assert_eq!(caller.post(path, body).await.status, status, "{path}");
    }
    assert!(sidecar.is_ready().await);
}

#[tokio::test]
async fn a_costly_schema_holds_up_only_its_own_calls() {
    let (_mesh, _near, far) = Mesh::pair().await;
    let agent = far.echo("bystander").await;
    let register = async |id, schema| {
        far.register(id, &agent, json!({"capabilities": [{"name": "work", "input_schema": schema}]})).await
    };
    let mut levels = json!({"40": {"type": "string"}});
    for level in 0..40 {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1)});
        levels[level.to_string()] = json!({"allOf": [next, next]});
    }
    register("doubling", json!({"$defs": levels, "$ref": "#/$defs/0"})).await;
    register("backtracking", json!({"items": {"not": {"pattern": "^(?=a)(a|(?=a)a)*\\1$b"}}})).await;

    far.call("doubling", json!("fine")).await.ok();
    far.call("doubling", json!(1)).await.error(422, "payload_invalid");
    let costly = far.route(json!({"target": "backtracking", "timeout": 2, "payload": vec!["a".repeat(16); 10_000]}));
    beside_small_calls(&far, costly).await.0.error(504, "deadline_exceeded");
}

#[tokio::test]
async fn yaml_and_archive_bombs_are_refused() {
    let lab = Lab::start().await;
    let laughs = (1..30).map(|level| format!("  l{level}: &l{level} [*l{0}, *l{0}, *l{0}]\n", level - 1));
    let bomb = format!("  l0: &l0 ha\n{}", laughs.collect::<String>());
    lab.mesh.write("laughs.yaml", format!("name: a\nendpoint: http://127.0.0.1:1/\nmetadata:\n{bomb}"));
    lab.mesh.write("deep.yaml", format!("name: a\nmetadata: {}{}", "[".repeat(50_000), "]".repeat(50_000)));
    lab.mesh.write("job.yaml", format!("command: [a]\nsweep:\n{bomb}"));
    for name in ["laughs.yaml", "deep.yaml"] {
        assert_mentions(&lab.mesh.reach(&["run", name, "--", "true"]).await.failure(), name);
    }
    assert_mentions(&lab.mesh.reach(&["job", "submit", "--file", "job.yaml"]).await.failure(), "job.yaml");

    for (kind, cause) in
        [(tar::EntryType::Regular, "unpacks to more than"), (tar::EntryType::GNULongName, "not a whole")]
    {
        let mut header = tar::Header::new_gnu();
        header.set_path("zeros").unwrap();
        header.set_entry_type(kind);
        header.set_size(1 << 40);
        header.set_cksum();
        let mut archive = GzEncoder::new(Vec::new(), Compression::fast());
        archive.write_all(&[&header.as_bytes()[..], &vec![0; 8 * MIB]].concat()).unwrap();
        lab.post("/v1/bundles", archive.finish().unwrap()).await.error_mentioning(400, "bad_request", cause);
    }
}
