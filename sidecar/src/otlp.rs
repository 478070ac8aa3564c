//! Sending spans over OTLP/HTTP, as the standard OTEL_* variables say.

use std::{
    env,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{BatchConfigBuilder, BatchSpanProcessor, Config, SpanProcessor},
};
use tokio::{runtime::Handle, time::timeout};

use crate::{
    access::Provenance,
    hosting::Endpoint,
    telemetry::spans::{self, Tracer},
};

const DEFAULT_TIMEOUT_MS: u64 = 10_000;
const LARGEST_ANSWER: usize = 1 << 20;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variable for traces wins over the one for all signals.
fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// Does nothing unless an endpoint is set, or the exporter is named.
pub fn start(service: &'static str) -> anyhow::Result<()> {
    let is_asked_for = variable("OTEL_TRACES_EXPORTER")
        .map_or(setting("ENDPOINT").is_some(), |names| names.split(',').any(|name| name.trim() == "otlp"));
    if !is_asked_for || variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(());
    }
    let protocol = match setting("PROTOCOL").as_deref() {
        None | Some("http/protobuf") => Protocol::HttpBinary,
        Some("http/json") => Protocol::HttpJson,
        // Platforms set this for every program that they run, so it must not keep the mesh from starting.
        Some(other) => {
            tracing::warn!(
                "no spans are sent, since OTEL_EXPORTER_OTLP_PROTOCOL is {other:?}. Set \
                 OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf, and the collector's HTTP port, usually 4318"
            );
            return Ok(());
        }
    };
    if setting("ENDPOINT")
        .is_some_and(|url| !url::Url::parse(&url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")))
    {
        bail!("OTEL_EXPORTER_OTLP_ENDPOINT must be a URL such as http://127.0.0.1:4318");
    }
    let patience =
        Duration::from_millis(setting("TIMEOUT").and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_TIMEOUT_MS));
    let client = Collector { runtime: Handle::current(), patience, is_failing: false.into() };
    let exporter = SpanExporter::builder().with_http().with_protocol(protocol).with_http_client(client).build();
    let mut batches = BatchConfigBuilder::default();
    if variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
        // The usual 2,048 are a twentieth of a second's calls.
        batches = batches.with_max_queue_size(8192);
    }
    let processor = BatchSpanProcessor::builder(exporter.context("cannot use the OTEL_EXPORTER_OTLP_* variables")?);
    let mut processor = processor.with_batch_config(batches.build()).build();
    let is_named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|list| list.contains("service.name="));
    processor.set_resource(
        &if is_named { Resource::builder() } else { Resource::builder().with_service_name(service) }.build(),
    );
    spans::install(Tracer { sampler: Config::default().sampler, processor });
    Ok(())
}

/// The exporter has a thread of its own, and borrows the runtime's sockets.
#[derive(Debug)]
struct Collector {
    runtime: Handle,
    patience: Duration,
    is_failing: AtomicBool,
}

async fn post(request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
    let endpoint = Endpoint::new(request.uri().to_string().parse()?, None, Provenance::File, Default::default())?;
    let mut connection = endpoint.connect().await?;
    let (head, body) = connection.send(request.map(Full::new)).await?.into_parts();
    Ok(Response::from_parts(head, Limited::new(body, LARGEST_ANSWER).collect().await?.to_bytes()))
}

#[async_trait::async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let patience = self.patience;
        let answer = self.runtime.spawn(async move { timeout(patience, post(request)).await? }).await?;
        let fault = match &answer {
            Ok(response) => (!response.status().is_success()).then(|| format!("it answers {}", response.status())),
            Err(error) => Some(error.to_string()),
        };
        if !self.is_failing.swap(fault.is_some(), Relaxed)
            && let Some(fault) = fault
        {
            tracing::warn!("cannot send spans to the collector: {fault}");
        }
        answer
    }
}
