//! OpenTelemetry spans. Nothing here does any work until an exporter is installed.

use std::{
    borrow::Cow,
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, InstrumentationScope,
    trace::{SpanContext, SpanId, Status, TraceContextExt, TraceFlags},
};
pub use opentelemetry::{KeyValue, trace::SpanKind};
use opentelemetry_sdk::trace::{BatchSpanProcessor, SamplingDecision, ShouldSample, SpanData, SpanProcessor};

static TRACER: OnceLock<Tracer> = OnceLock::new();

pub struct Tracer {
    pub sampler: Box<dyn ShouldSample>,
    pub processor: BatchSpanProcessor,
}

/// Where a span stands in its trace. The ids are ours, since agents are told them before the span ends.
#[derive(Clone, Copy)]
pub struct Place {
    pub trace: u128,
    pub id: u64,
    pub parent: Option<u64>,
}

/// One that has just ended.
pub struct Span {
    pub name: String,
    pub kind: SpanKind,
    pub took: Duration,
    pub failure: Option<&'static str>,
    pub attributes: Vec<KeyValue>,
}

pub fn install(tracer: Tracer) {
    let _ = TRACER.set(tracer);
}

pub fn is_on() -> bool {
    TRACER.get().is_some()
}

fn span_context(trace: u128, id: u64, is_sampled: bool) -> SpanContext {
    SpanContext::new(trace.into(), id.into(), TraceFlags::default().with_sampled(is_sampled), true, Default::default())
}

/// Decides for a whole call tree. `caller` is the caller's own span, and whether that was sampled.
pub fn is_sampled(trace: impl FnOnce() -> u128, caller: Option<(u64, bool)>) -> bool {
    let Some(tracer) = TRACER.get() else { return caller.is_some_and(|(_, is_sampled)| is_sampled) };
    let trace = trace();
    let parent =
        caller.map(|(id, is_sampled)| Context::new().with_remote_span_context(span_context(trace, id, is_sampled)));
    let verdict = tracer.sampler.should_sample(parent.as_ref(), trace.into(), "", &SpanKind::Client, &[], &[]);
    verdict.decision == SamplingDecision::RecordAndSample
}

pub fn record(Place { trace, id, parent }: Place, Span { name, kind, took, failure, mut attributes }: Span) {
    let (Some(tracer), now) = (TRACER.get(), SystemTime::now()) else { return };
    attributes.extend(failure.map(|code| KeyValue::new("error.type", code)));
    tracer.processor.on_end(SpanData {
        span_context: span_context(trace, id, true),
        parent_span_id: parent.map_or(SpanId::INVALID, SpanId::from),
        parent_span_is_remote: parent.is_some(),
        span_kind: kind,
        name: Cow::Owned(name),
        start_time: now - took,
        end_time: now,
        attributes,
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: failure.map_or(Status::Unset, Status::error),
        instrumentation_scope: InstrumentationScope::builder("agent-reach").build(),
    });
}

/// Sends what is still waiting, ahead of an exit.
pub async fn flush() {
    if let Some(tracer) = TRACER.get() {
        let _ = crate::work::blocking(|| tracer.processor.force_flush()).await;
    }
}

impl super::Entry {
    /// The span of what this entry logs. Like the entry, it holds no payload.
    pub fn span(&self, verb: &str, kind: SpanKind) -> Span {
        let id_key = if self.kind == reach_schemas::EntryKind::Job { "reach.job_id" } else { "reach.task_id" };
        let texts = [
            ("reach.sender", self.sender.id.as_ref().map(ToString::to_string)),
            ("reach.agent", self.agent.as_ref().map(ToString::to_string)),
            ("reach.capability", self.capability.as_ref().map(ToString::to_string)),
            (id_key, self.task.map(|id| id.to_string())),
        ];
        let subject = texts[2].1.as_ref().or(texts[1].1.as_ref());
        let name = subject.map_or(verb.into(), |subject| format!("{verb} {subject}"));
        let mut attributes: Vec<_> =
            texts.into_iter().filter_map(|(key, text)| Some(KeyValue::new(key, text?))).collect();
        attributes
            .extend(self.agent_status.map(|status| KeyValue::new("http.response.status_code", i64::from(status))));
        let failure = self.standing.failure().map(|code| code.as_str());
        Span { name, kind, took: Duration::from_micros(self.took_micros), failure, attributes }
    }
}
