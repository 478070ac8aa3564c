//! Whichever message between two sidecars is lost, a call ends in seconds and not at its timeout.

use axum::body::Body;
use futures_util::{StreamExt, stream};

use crate::support::*;

/// In the order of the wire format.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Frame {
    Call,
    Answer,
    Chunk,
    End,
    Want,
    Failed,
    Cancel,
}

const TO_AGENT: bool = true;
const TO_CALLER: bool = false;

/// Loses the batches with such a frame, for a second from the first.
fn lose(link: &Link, frame: Frame, is_to_agent: bool) {
    let mut first = None;
    link.filter(move |operation| {
        let is_hit = operation.is_to_server == is_to_agent && holds(operation, frame);
        !is_hit || first.get_or_insert_with(Instant::now).elapsed() > seconds(1.0)
    });
}

fn holds(operation: &Operation, frame: Frame) -> bool {
    let mut rest = if operation.is_between_sidecars() { &operation.payload[9..] } else { &[] };
    while rest.len() > 13 {
        let length = u32::from_be_bytes(rest[9..13].try_into().unwrap()) as usize;
        if length > 0 && rest[13] == frame as u8 {
            return true;
        }
        rest = &rest[13 + length..];
    }
    false
}

/// It starts an answer, and never ends it.
async fn pausing_agent() -> Agent {
    Agent::start(async |_| Body::from_stream(stream::iter([Ok::<_, String>("start")]).chain(stream::pending()))).await
}

#[tokio::test]
async fn a_call_survives_the_loss_of_any_part_of_its_request_or_of_a_window_update() {
    let mesh = Mesh::start().await;
    let (far, body) = (mesh.sidecar().await, noise(3_000_000));
    let cases = [(Frame::Want, TO_CALLER), (Frame::Chunk, TO_AGENT), (Frame::End, TO_AGENT), (Frame::Want, TO_AGENT)];
    join_all(cases.into_iter().enumerate().map(async |(number, (frame, direction))| {
        let (agent, (near, link)) = (far.echo(&format!("a{number}")).await, mesh.sidecar_behind_link().await);
        lose(&link, frame, direction);
        let answer = near.post(&format!("/v1/call?target=a{number}&timeout=3600"), body.clone()).await;
        assert!(answer.is(200).body == body && agent.runs() == 1, "{frame:?}");
    }))
    .await;
}

#[tokio::test]
async fn a_plain_call_whose_answer_is_lost_fails_and_a_keyed_one_gets_it() {
    let mesh = Mesh::start().await;
    let far = mesh.sidecar().await;
    let cases = [
        (Frame::Call, TO_AGENT, 10),
        (Frame::Answer, TO_CALLER, 10),
        (Frame::Answer, TO_CALLER, 3_000_000),
        (Frame::Chunk, TO_CALLER, 3_000_000),
        (Frame::End, TO_CALLER, 200_000),
    ];
    join_all(cases.into_iter().enumerate().map(async |(number, (frame, direction, size))| {
        let (agent, (near, link)) = (far.echo(&format!("a{number}")).await, mesh.sidecar_behind_link().await);
        let call = json!({"target": format!("a{number}"), "timeout": 3600, "payload": "x".repeat(size)});
        lose(&link, frame, direction);
        assert_ne!(near.route(call.clone()).await.json()["delivered"].as_str().unwrap(), "no", "{frame:?}");

        let runs = agent.runs();
        let keyed = with(call, json!({"request_id": format!("key-{number}")}));
        lose(&link, frame, direction);
        if near.route(keyed.clone()).await.status != 200 {
            near.route(keyed).await.ok();
        }
        assert_eq!(agent.runs(), runs + 1, "{frame:?}");
    }))
    .await;
}

#[tokio::test]
async fn a_loss_shows_although_the_agent_sends_nothing_more() {
    let mesh = Mesh::start().await;
    let far = mesh.sidecar().await;
    join_all([Frame::Answer, Frame::Chunk].map(async |frame| {
        let (agent, (near, link)) = (pausing_agent().await, mesh.sidecar_behind_link().await);
        far.register(&format!("{frame:?}"), &agent, json!({})).await;
        lose(&link, frame, TO_CALLER);
        near.route(json!({"target": format!("{frame:?}"), "timeout": 3600})).await.error(502, "connection_lost");
    }))
    .await;
}

#[tokio::test]
async fn a_lost_refusal_ends_the_call() {
    let mesh = Mesh::start().await;
    let (far, (near, link)) = tokio::join!(mesh.sidecar_with(&["--max-body", "10"]), mesh.sidecar_behind_link());
    let _agent = far.echo("a").await;
    lose(&link, Frame::Failed, TO_CALLER);
    assert_ne!(near.post("/v1/call?target=a&timeout=3600", "x".repeat(100)).await.status, 200);
}

#[tokio::test]
async fn an_agent_is_stopped_although_the_cancel_is_lost() {
    let mesh = Mesh::start().await;
    let (far, (near, link)) = tokio::join!(mesh.sidecar(), mesh.sidecar_behind_link());
    let agent = far.echo("a").await;
    lose(&link, Frame::Cancel, TO_AGENT);
    tokio::select! {
        _ = near.route(json!({"target": "a", "timeout": 3600, "payload": {"sleep": 3600}})) => panic!("it ended"),
        () = agent.until_runs(1) => {}
    }
    agent.until_idle().await;
}

#[tokio::test]
async fn calls_run_after_their_link_has_stalled_and_broken() {
    let mesh = Mesh::start().await;
    let (far, (near, link)) = tokio::join!(mesh.sidecar(), mesh.sidecar_behind_link());
    let agent = far.echo("a").await;
    near.route(json!({"target": "a", "request_id": "first"})).await.ok();
    link.stall();
    let calls = [json!({}), json!({"request_id": "key"})];
    let calls = join_all(calls.map(|more| near.route(with(json!({"target": "a", "timeout": 3600}), more))));
    let breaking = async {
        // Long enough for the agent's sidecar to ask whether the caller still waits.
        sleep(seconds(0.7)).await;
        link.stall_answers();
        sleep(seconds(0.1)).await;
        link.break_off();
        link.mend();
    };
    tokio::join!(calls, breaking).0.iter().for_each(|answer| _ = answer.ok());
    assert_eq!(agent.runs(), 3);
}

#[tokio::test]
async fn a_task_runs_although_its_notices_are_lost() {
    let mesh = Mesh::start().await;
    let (far, (near, link)) = tokio::join!(mesh.sidecar(), mesh.sidecar_behind_link());
    let agent = far.echo("a").await;
    // By then the agent's sidecar has counted the queues, and sleeps.
    sleep(seconds(1.5)).await;
    link.filter(|operation| !operation.subject().ends_with(".notice.work"));
    let task = near.submit(json!({"target": "a"})).await;
    link.mend();
    agent.until_runs(1).await;
    assert_eq!(near.settled(&task).await["status"], "succeeded");
}

#[tokio::test]
async fn a_keyed_call_whose_answer_breaks_off_gets_it_from_its_record() {
    let mesh = Mesh::start().await;
    let (near, (far, link)) = tokio::join!(mesh.sidecar(), mesh.sidecar_behind_link());
    let (agent, large) = (far.echo("a").await, json!("x".repeat(200_000)));
    link.filter(|operation| !(operation.is_to_server && holds(operation, Frame::Chunk)));

    let reply = near.route(json!({"target": "a", "request_id": "key", "payload": large})).await.ok()["reply"].take();
    assert!(reply == large && agent.runs() == 1);
}
