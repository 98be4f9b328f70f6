//! Exports a node's spans by OTLP over HTTP, if OpenTelemetry's own variables name an endpoint.
//!
//! Spans are sent in batches from a thread of their own, and dropped when its queue is full.

use std::time::SystemTime;

use forkyard_rpc::trace::{self, Finished};
use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceFlags, TraceId};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_ENDPOINT, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, SpanExporter,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{BatchSpanProcessor, SpanData, SpanProcessor};

/// The collector's URL, if a variable names one. Callers must check it, because without one the
/// exporter would send to its default address.
pub fn endpoint() -> Option<String> {
    let set = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    set(OTEL_EXPORTER_OTLP_TRACES_ENDPOINT).or_else(|| set(OTEL_EXPORTER_OTLP_ENDPOINT))
}

/// A node serves without its traces, so a failure is only logged.
pub fn export(node: &str) {
    if endpoint().is_none() {
        return;
    }
    let exporter = match SpanExporter::builder().with_http().build() {
        Ok(exporter) => exporter,
        Err(error) => return tracing::error!(%error, "traces are not exported; check OTEL_*"),
    };
    let mut batches = BatchSpanProcessor::builder(exporter).build();
    let resource = Resource::builder().with_service_name("forkyard").with_attributes([
        KeyValue::new("service.instance.id", node.to_owned()),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
    ]);
    batches.set_resource(&resource.build());
    trace::export_with(move |span| batches.on_end(translate(span)));
}

fn translate(span: Finished) -> SpanData {
    let trace = TraceId::from_bytes(span.trace.request.0);
    let id = span.trace.span.into();
    let attributes = span.attributes.into_iter().map(|(key, value)| KeyValue::new(key, value));
    SpanData {
        span_context: SpanContext::new(trace, id, TraceFlags::SAMPLED, false, Default::default()),
        parent_span_id: span.parent.unwrap_or(0).into(),
        parent_span_is_remote: false,
        span_kind: SpanKind::Internal,
        name: span.name,
        start_time: span.began,
        end_time: span.ended.unwrap_or_else(SystemTime::now),
        attributes: attributes.collect(),
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: span.failure.map_or(Status::Unset, Status::error),
        instrumentation_scope: InstrumentationScope::builder("forkyard").build(),
    }
}
