//! OpenTelemetry spans, as a collector gets them.

use opentelemetry_proto::tonic::{collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span};
use prost::Message;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLERS_SPAN: &str = "00f067aa0ba902b7";

fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn traced(mut command: std::process::Command, collector: &Agent) -> std::process::Command {
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://127.0.0.1:{}", collector.port));
    command.env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=lab").env("OTEL_BSP_SCHEDULE_DELAY", "50");
    command
}

fn spans(collector: &Agent) -> Vec<Span> {
    let batches = collector
        .received()
        .into_iter()
        .flat_map(|post| ExportTraceServiceRequest::decode(post.body).unwrap().resource_spans);
    batches.flat_map(|batch| batch.scope_spans).flat_map(|scope| scope.spans).collect()
}

/// For each span, the names from the caller's own span down to it.
fn paths(spans: &[Span]) -> Vec<String> {
    fn path(span: &Span, spans: &[Span]) -> String {
        match spans.iter().find(|parent| parent.span_id == span.parent_span_id) {
            Some(parent) => format!("{} > {}", path(parent, spans), span.name),
            None => format!("{}{}", if hex(&span.parent_span_id) == CALLERS_SPAN { "" } else { "? > " }, span.name),
        }
    }
    let mut paths: Vec<_> = spans.iter().map(|span| path(span, spans)).collect();
    paths.sort();
    paths
}

#[tokio::test]
async fn calls_tasks_and_jobs_join_the_callers_trace_across_processes() {
    let (lab, collector) = (Lab::start().await, Agent::start(async |_| "").await);
    let start = || Sidecar::start(traced(lab.mesh.command(&["up", "--nats", &lab.mesh.nats.url()]), &collector));
    let (near, far, _worker) =
        tokio::join!(start(), start(), Lab::spawn_worker(traced(lab.worker_command(&[]), &collector)));
    let (inner, sidecar) = (Agent::echo().await, Caller::clone(&far));
    let outer = Agent::start(move |call| {
        let nested = sidecar.with_header("reach-context", call.header("reach-context"));
        async move { nested.call("inner", json!({"status": 500, "note": "private"})).await.text() }
    })
    .await;
    far.register("outer", &outer, json!({"capabilities": ["plan"]})).await;
    far.register("inner", &inner, json!({})).await;

    let caller = near
        .with_token(&lab.mesh.token("--operator").await)
        .with_header("traceparent", &format!("00-{TRACE}-{CALLERS_SPAN}-01"));
    near.with_header("traceparent", &format!("00-{}-{CALLERS_SPAN}-00", "7".repeat(32)))
        .call("inner", json!({}))
        .await
        .ok();
    caller.call("outer", json!({})).await.ok();
    caller.settled(&caller.submit(json!({"target": "inner"})).await).await;
    let in_the_job = caller.run_job(script("echo $TRACEPARENT")).await;
    let expected = [
        "call plan",
        "call plan > serve plan",
        "call plan > serve plan > call work",
        "call plan > serve plan > call work > serve work",
        "job",
        "job > run job",
        "submit work",
        "submit work > serve work",
        "submit work > task work",
    ];
    until("all spans have come", async || spans(&collector).len() >= expected.len()).await;
    let spans = spans(&collector);
    assert_eq!(paths(&spans), expected);
    assert!(spans.iter().all(|span| hex(&span.trace_id) == TRACE && !format!("{span:?}").contains("private")));
    let header_of =
        |name| format!("00-{TRACE}-{}-01", hex(&spans.iter().find(|span| span.name == name).unwrap().span_id));
    assert_eq!(
        (outer.last().header("traceparent"), in_the_job.trim()),
        (&header_of("serve plan")[..], &header_of("run job")[..])
    );
    assert_eq!(
        spans.iter().find(|span| span.name == "call work").unwrap().status.as_ref().unwrap().message,
        "agent_error"
    );
    assert_eq!((collector.last().path.as_str(), collector.last().header("x-team")), ("/v1/traces", "lab"));
}

#[tokio::test]
async fn a_sampled_share_of_whole_trees_is_sent_by_the_exit_and_a_dead_collector_harms_no_call() {
    let (mesh, mut collector) = (Mesh::start().await, Agent::start(async |_| "").await);
    let command = |collector: &Agent| traced(mesh.command(&["up", "--nats", &mesh.nats.url()]), collector);
    let mut sampling = command(&collector);
    sampling
        .env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
        .env("OTEL_TRACES_SAMPLER_ARG", "0.1")
        .env("OTEL_BSP_SCHEDULE_DELAY", "600000");
    let mut sidecar = Sidecar::start(sampling).await;
    let agent = sidecar.echo("echo").await;
    for _ in 0..400 {
        sidecar.call("echo", json!({})).await.ok();
    }
    sidecar.process.terminate().await;
    let sampled = agent.received().iter().filter(|call| call.header("traceparent").ends_with("-01")).count();
    assert!((8..100).contains(&sampled) && spans(&collector).len() == 2 * sampled, "{sampled}");

    collector.crash().await;
    let sidecar = Sidecar::start(command(&collector)).await;
    let _agent = sidecar.echo("other").await;
    sidecar.call("other", json!({})).await.ok();
    until("it is said", async || sidecar.process.log().contains("cannot send spans")).await;
    let mut grpc = command(&collector);
    grpc.env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    assert_mentions(&Sidecar::start(grpc).await.process.log(), "http/protobuf");
}
