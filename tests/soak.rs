//! Calls while sidecars, agents and the broker are killed and paused, and links to it lose, delay and break.
//!
//! `SOAK_SEED`, `SOAK_SECONDS` and `SOAK_NODES` change the run; `make soak` sets them. The seed fixes the calls
//! and the order of faults, though not how they interleave.

use std::{collections::HashMap, env, fs, process::Command};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::Method;

use crate::support::*;

const CALLS_PER_SECOND: u64 = 150;

/// Once the last fault is over, every call must end within this time. Their own timeouts are far longer.
const RECOVERY_TIME: Duration = Duration::from_secs(60);

/// Logs each run before it starts, and answers with something that no other run would.
const AGENT: &str = r#"
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
log = os.open("runs.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        run = {"number": call["number"], "attempt": int(self.headers["Reach-Attempt"]), "at": time.time()}
        os.write(log, json.dumps(run).encode() + b"\n")
        time.sleep(call["lasts"])
        body = json.dumps(run).encode() + b" " * len(call["padding"])
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
ThreadingHTTPServer.request_queue_size = 1024
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"#;

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn now() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

struct Rig {
    brokers: Vec<Nats>,
    /// The first two serve an instance each; all four take calls.
    sidecars: Vec<Sidecar>,
    /// For each sidecar, one to each broker.
    links: Vec<Vec<Link>>,
    agents: Vec<(u16, Process)>,
    workspace: Workspace,
}

impl Rig {
    async fn start(nodes: u64) -> Self {
        let brokers = if nodes == 1 { vec![Nats::start("").await] } else { Nats::cluster(nodes as usize).await };
        let (workspace, mut sidecars, mut links, mut agents) = (Workspace::new(), Vec::new(), Vec::new(), Vec::new());
        for index in 0..4 {
            let own_links = join_all(brokers.iter().map(|broker| Link::to(broker.port))).await;
            let urls = own_links.iter().map(Link::url).collect::<Vec<_>>().join(",");
            let (mut flags, port) = (vec!["--nats", &urls], free_port());
            let file = format!("{port}.yaml");
            if index < 2 {
                agents.push((port, Self::agent(&workspace, port)));
                let manifest = format!("name: worker\ncapabilities: [work]\nendpoint: http://127.0.0.1:{port}\n");
                workspace.write(&file, manifest);
                flags.extend(["--manifest", &file]);
            }
            sidecars.push(workspace.up(&flags).await);
            links.push(own_links);
        }
        Self { brokers, sidecars, links, agents, workspace }
    }

    fn agent(workspace: &Workspace, port: u16) -> Process {
        Process::spawn(Command::new("python3").args(["-c", AGENT, &port.to_string()]).current_dir(workspace.path(".")))
    }

    /// Now and then a fault lasts for longer than a claim.
    async fn inject_fault(&mut self, random: &mut StdRng) {
        let downtime = seconds(if random.random_bool(0.1) { 9.0 } else { random.random_range(0.05..1.0) });
        if random.random_bool(0.5) {
            self.disturb_link(random, downtime).await;
        } else {
            self.disturb_process(random, downtime).await;
        }
    }

    async fn disturb_link(&self, random: &mut StdRng, downtime: Duration) {
        let (links, kind) = (&self.links[random.random_range(..self.links.len())], random.random_range(0..4));
        for link in links {
            let mut chance = StdRng::seed_from_u64(random.random());
            match kind {
                0 => link.stall(),
                1 => link.stall_answers(),
                2 => link.delay(downtime / 2),
                // A message is lost without its connection when a route fails, or a reader is too slow.
                _ => link.filter(move |operation| operation.payload.is_empty() || chance.random_bool(0.7)),
            }
        }
        sleep(downtime).await;
        if random.random_bool(0.5) {
            links.iter().for_each(Link::break_off);
        }
        links.iter().for_each(Link::mend);
    }

    /// Kills and restarts it, or pauses it.
    async fn disturb_process(&mut self, random: &mut StdRng, downtime: Duration) {
        let (kind, pick, is_pause) = (random.random_range(0..3), random.random_range(0..12), random.random_bool(0.4));
        let index = pick % [self.brokers.len(), self.sidecars.len(), self.agents.len()][kind];
        let process = match kind {
            0 => &self.brokers[index].process,
            1 => &self.sidecars[index].process,
            _ => &self.agents[index].1,
        };
        process.signal(if is_pause { Signal::STOP } else { Signal::KILL });
        sleep(downtime).await;
        match kind {
            _ if is_pause => process.signal(Signal::CONT),
            0 => self.brokers[index].restart().await,
            1 => self.sidecars[index].restart().await,
            _ => self.agents[index].1 = Self::agent(&self.workspace, self.agents[index].0),
        }
        if kind == 0 {
            Nats::until_whole(&self.brokers).await;
        }
    }
}

/// What one caller saw of one call.
struct Seen {
    sent_at: f64,
    replies: Vec<Value>,
}

/// Without a timeout, which would hide a call that hangs.
fn to_any(callers: &[Caller], method: Method, path: &str, body: &str) -> reqwest::RequestBuilder {
    callers[rand::random_range(..callers.len())].request(method, path).body(body.to_owned()).timeout(seconds(86_400.0))
}

/// Sends a request to one sidecar after another until it gets a 2xx, as a careful client would.
async fn insist(callers: &[Caller], method: Method, path: &str, body: &str) -> Value {
    loop {
        match Caller::try_send(to_any(callers, method.clone(), path, body)).await {
            Ok(answer) if answer.status < 300 => return answer.json(),
            Ok(answer) => assert!(answer.json()["retryable"] == true, "{path}: {}", answer.text()),
            Err(_) => {}
        }
        sleep(seconds(rand::random_range(0.1..1.0))).await;
    }
}

async fn result_of(callers: &[Caller], call: &Value) -> Value {
    let mut answer = insist(callers, Method::POST, "/v1/route", &call.to_string()).await;
    // An accepted task is only ever asked for, never sent again.
    while answer["reply"].is_null() {
        assert!(answer["error"].is_null(), "it never succeeds: {answer}");
        answer =
            insist(callers, Method::GET, &format!("/v1/tasks/{}?wait=10", answer["task_id"].as_str().unwrap()), "")
                .await;
    }
    answer["reply"].take()
}

/// Ways to break a promise on purpose, which show that the checks notice.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    /// A repeat under another key is what the mesh would make of every repeat if it did not deduplicate.
    FreshKeys,
    HangingCall,
}

/// Runs the calls, each a second time once it has settled, and returns every promise that was broken.
async fn soak(seed: u64, duration: u64, nodes: u64, sabotage: Option<Sabotage>) -> Vec<String> {
    let (mut rig, mut random) = (Rig::start(nodes).await, StdRng::seed_from_u64(seed));
    let callers: Vec<_> = rig.sidecars.iter().map(|sidecar| Caller::clone(sidecar)).collect();
    let calls = Vec::from_iter((0..duration * CALLS_PER_SECOND).map(|number| {
        let lasts = if random.random_bool(0.03) { 2.0 } else { random.random_range(0.0..0.1) };
        let lasts = if number == 0 && sabotage == Some(Sabotage::HangingCall) { 3000.0 } else { lasts };
        // Some calls take several frames each way.
        let padding = " ".repeat(if random.random_bool(0.02) { 300_000 } else { 0 });
        let is_also_plain = random.random_bool(0.3);
        let plain =
            json!({"target": "worker", "timeout": 3600, "payload": {"number": -1, "lasts": lasts, "padding": padding}});
        let address = if random.random() { json!({"target": "worker"}) } else { json!({"capability": "work"}) };
        // Two senders use each key.
        let mut call = with(
            address,
            json!({
                "sender": format!("sender-{}", number % 2),
                "request_id": format!("key-{}", number / 2),
                "mode": if random.random() { "sync" } else { "async" },
                "payload": {"number": number, "lasts": lasts, "padding": padding},
                "timeout": 3600,
                "max_attempts": 100,
            }),
        );
        let callers = callers.clone();
        tokio::spawn(async move {
            sleep(seconds(number as f64 / CALLS_PER_SECOND as f64)).await;
            let (sent_at, first) = (now(), result_of(&callers, &call).await);
            sleep(seconds(rand::random_range(0.0..3.0))).await;
            if sabotage == Some(Sabotage::FreshKeys) {
                call["request_id"] = format!("another-{number}").into();
            }
            if is_also_plain {
                // It may fail, but it must end.
                let _ = Caller::try_send(to_any(&callers, Method::POST, "/v1/route", &plain.to_string())).await;
            }
            Seen { sent_at, replies: vec![first, result_of(&callers, &call).await] }
        })
    }));
    let (started, mut faults) = (Instant::now(), Vec::new());
    while started.elapsed().as_secs() < duration && sabotage.is_none() {
        sleep(seconds(random.random_range(0.1..0.8))).await;
        let began = now();
        rig.inject_fault(&mut random).await;
        faults.push((began, now()));
    }
    let patience = if sabotage == Some(Sabotage::HangingCall) { seconds(5.0) } else { RECOVERY_TIME };
    let ends = join_all(calls.into_iter().map(|call| tokio::time::timeout(patience, call))).await;
    let hanging = ends.iter().enumerate().filter(|(_, end)| end.is_err());
    let hanging: Vec<_> = hanging.map(|(number, _)| format!("call {number}: it hangs, though all is back")).collect();
    if !hanging.is_empty() {
        return hanging;
    }
    let seen: Vec<_> = ends.into_iter().map(|end| end.unwrap().unwrap()).collect();

    let mut runs = HashMap::<_, Vec<_>>::new();
    for line in fs::read_to_string(rig.workspace.path("runs.log")).unwrap().lines() {
        let run: Value = serde_json::from_str(line).unwrap();
        if let Some(number) = run["number"].as_u64() {
            runs.entry(number as usize).or_default().push(run);
        }
    }
    let extra_runs = runs.values().map(Vec::len).sum::<usize>() - seen.len();
    println!("seed {seed}, {nodes} node(s): {} calls, {} faults, {extra_runs} extra runs", seen.len(), faults.len());
    let broken = |(number, seen)| {
        Some(format!("call {number}: {}: {:?}", broken_promise(seen, &runs[&number], &faults)?, runs[&number]))
    };
    seen.iter().enumerate().filter_map(broken).collect()
}

fn broken_promise(seen: &Seen, runs: &[Value], faults: &[(f64, f64)]) -> Option<&'static str> {
    let (result, attempt) = (&seen.replies[0], |run: &Value| run["attempt"].as_u64().unwrap());
    let mut attempts: Vec<_> = runs.iter().map(attempt).collect();
    attempts.sort();
    // Connections need a moment to notice that a fault is over.
    let follows_a_fault = |run: &Value| {
        faults.iter().any(|(began, ended)| *began < run["at"].as_f64().unwrap() && seen.sent_at < ended + 1.0)
    };
    if !runs.contains(result) {
        Some("it got a result that none of its runs gave")
    } else if seen.replies.iter().any(|reply| reply != result) || attempts.last() != Some(&attempt(result)) {
        Some("it ran again after it had settled")
    } else if attempts.windows(2).any(|pair| pair[0] == pair[1]) {
        Some("two runs had the same Reach-Attempt")
    } else if !runs.iter().filter(|run| attempt(run) > attempts[0]).all(follows_a_fault) {
        Some("it ran again without a fault")
    } else {
        None
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_or_done_twice() {
    let broken = soak(setting("SOAK_SEED", 1), setting("SOAK_SECONDS", 15), setting("SOAK_NODES", 1), None).await;
    assert!(broken.is_empty(), "{} broken promises, such as {:#?}", broken.len(), &broken[..broken.len().min(5)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_checker_fails_without_deduplication() {
    let broken = soak(1, 1, 1, Some(Sabotage::FreshKeys)).await;
    assert_eq!(
        broken.iter().filter(|promise| promise.contains("after it had settled")).count() as u64,
        CALLS_PER_SECOND
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_checker_fails_when_a_call_hangs() {
    assert_eq!(soak(1, 1, 1, Some(Sabotage::HangingCall)).await[0], "call 0: it hangs, though all is back");
}
