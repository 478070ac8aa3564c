//! The output of recorded calls: streamed, kept and resumed.

use std::{convert::Infallible, sync::Arc};

use axum::body::Body;
use futures_util::{StreamExt, stream};
use reqwest::{Method, Response};
use tokio::sync::Semaphore;

use crate::support::*;

/// Writes `0;`, `1;` and so on up to `99;`, one for each permit.
async fn counter(sidecar: &Caller) -> (Agent, Arc<Semaphore>) {
    let permits = Arc::new(Semaphore::new(0));
    let shared = permits.clone();
    let agent = Agent::start(move |_| {
        let permits = shared.clone();
        let numbers = stream::iter(0..100).then(move |number| {
            let permits = permits.clone();
            async move {
                permits.acquire().await.unwrap().forget();
                Ok::<_, Infallible>(format!("{number};"))
            }
        });
        async { ([("content-type", "text/plain")], Body::from_stream(numbers)) }
    })
    .await;
    sidecar.register("counter", &agent, json!({})).await;
    (agent, permits)
}

fn counted(numbers: std::ops::Range<usize>) -> String {
    numbers.map(|number| format!("{number};")).collect()
}

struct Events {
    response: Response,
    unread: Vec<u8>,
    last_id: String,
}

impl Events {
    async fn of(caller: &Caller, task: &Value) -> Self {
        let response =
            caller.request(Method::GET, &format!("/v1/tasks/{}/events", task.as_str().unwrap())).send().await.unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Self { response, unread: Vec::new(), last_id: String::new() }
    }

    /// The next event's name and data.
    async fn next(&mut self) -> Option<(String, Value)> {
        loop {
            let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") else {
                self.unread.extend(self.response.chunk().await.unwrap()?);
                continue;
            };
            let event = String::from_utf8(self.unread.drain(..end + 2).collect()).unwrap();
            let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
            if let Some(data) = field("data: ") {
                self.last_id = field("id: ").unwrap().into();
                return Some((field("event: ").unwrap().into(), serde_json::from_str(data).unwrap()));
            }
        }
    }

    async fn next_output(&mut self) -> Value {
        loop {
            if let (name, data) = self.next().await.unwrap()
                && name == "output"
            {
                return data;
            }
        }
    }

    /// All remaining text, and the statuses on the way.
    async fn rest(mut self) -> (String, Vec<Value>) {
        let (mut text, mut statuses) = (String::new(), Vec::new());
        while let Some((_, data)) = self.next().await {
            text.push_str(data["text"].as_str().unwrap_or_default());
            statuses.extend(data.get("status").cloned());
        }
        (text, statuses)
    }
}

#[tokio::test]
async fn a_watcher_that_reconnects_at_event_10_of_100_has_no_gap_and_no_repeat() {
    let (mut mesh, near, far) = Mesh::pair().await;
    let (agent, permits) = counter(&far).await;
    let task = near.submit(json!({"target": "counter"})).await;

    let mut events = Events::of(&near, &task).await;
    for number in 0..10 {
        permits.add_permits(1);
        assert_eq!(events.next_output().await["text"], format!("{number};"));
    }
    permits.add_permits(40);
    let mut resumed = Events::of(&far.with_header("last-event-id", &events.last_id), &task).await;
    assert_eq!(resumed.next().await.unwrap().1["text"], "10;");
    mesh.nats.restart().await;
    permits.add_permits(50);

    assert_eq!(resumed.rest().await, (counted(11..100), vec![json!("succeeded")]));
    assert_eq!(Events::of(&far, &task).await.rest().await, (counted(0..100), vec![json!("succeeded")]));
    assert_eq!((&far.task(&task).await["reply"], agent.runs()), (&json!(counted(0..100)), 1));
}

#[tokio::test]
async fn every_watcher_sees_a_cancel_and_the_output_so_far_is_kept() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (_agent, permits) = counter(&far).await;
    let task = near.submit(json!({"target": "counter"})).await;
    permits.add_permits(1);
    let mut watchers = [Events::of(&near, &task).await, Events::of(&far, &task).await];
    join_all(watchers.iter_mut().map(Events::next_output)).await;

    near.post(&format!("/v1/tasks/{}/cancel", task.as_str().unwrap()), "").await.ok();

    for watcher in watchers {
        assert_eq!(watcher.rest().await, (String::new(), vec![json!("cancelled")]));
    }
    assert_eq!(Events::of(&near, &task).await.rest().await.0, "0;");
}

#[tokio::test]
async fn a_keyed_call_streams_goes_on_without_its_caller_and_is_replayed_whole() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (agent, permits) = counter(&far).await;
    let path = "/v1/call?target=counter&request_id=k";

    permits.add_permits(1);
    let mut first = near.request(Method::POST, path).send().await.unwrap();
    for number in 0..5 {
        assert_eq!(first.chunk().await.unwrap().unwrap(), format!("{number};"));
        permits.add_permits(1);
    }
    drop(first);
    let joined = far.request(Method::POST, path).send().await.unwrap();
    permits.add_permits(100);

    assert_eq!(joined.text().await.unwrap(), counted(0..100));
    let replay = near.post(path, "").await;
    assert_eq!((replay.text(), replay.header("content-type"), agent.runs()), (counted(0..100), Some("text/plain"), 1));
}

#[tokio::test]
async fn a_stream_whose_run_is_cut_short_breaks_and_the_next_attempt_starts_afresh() {
    let (_mesh, near, far) = Mesh::pair().await;
    let (mut agent, permits) = counter(&far).await;
    permits.add_permits(3);
    let live = near.request(Method::POST, "/v1/call?target=counter&request_id=k").send().await.unwrap();
    let mut events = Events::of(&near, &json!(live.headers()["reach-task-id"].to_str().unwrap())).await;
    assert_eq!(events.next_output().await["attempt"], 1);

    agent.crash().await;
    assert!(live.text().await.is_err());
    agent.listen().await;
    agent.until_runs(2).await;
    permits.add_permits(100);

    let mut output = events.next_output().await;
    while output["attempt"] == 1 {
        output = events.next_output().await;
    }
    assert_eq!(format!("{}{}", output["text"].as_str().unwrap(), events.rest().await.0), counted(0..100));
}

#[tokio::test]
async fn a_character_split_between_chunks_stays_text() {
    let (_mesh, near, far) = Mesh::pair().await;
    let agent = Agent::start(async |_| {
        let bytes = stream::iter("数据".as_bytes().chunks(2)).then(async |piece| {
            sleep(seconds(0.05)).await;
            Ok::<_, Infallible>(piece)
        });
        Body::from_stream(bytes)
    })
    .await;
    far.register("talker", &agent, json!({})).await;

    let task = near.submit(json!({"target": "talker"})).await;
    assert_eq!(Events::of(&near, &task).await.rest().await.0, "数据");
}
