//! Follows one request through the nodes that work for it.
//!
//! On the calling side, a task has the trace of the [`Span`] that it runs in, and a task that it
//! spawns has none unless it is [`carried`]. A call to control takes the trace along in a header.
//! Control passes it explicitly to the proposal, from which it reaches the orders that workers
//! pull. Spans cost a few words unless the process has an exporter.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use forkyard_model::{RequestId, Trace};
use tracing::Instrument;

/// The header that carries a trace between nodes. A client's own header is `traceparent`, which
/// also goes on to its preview.
pub const HEADER: &str = "forkyard-trace";

tokio::task_local! {
    static CURRENT: Option<Trace>;
}

type Exporter = Box<dyn Fn(Finished) + Send + Sync>;
static EXPORTER: OnceLock<Exporter> = OnceLock::new();

/// Has `exporter` called with each span as that ends. The exporter must not block. Only the first
/// call counts.
pub fn export_with(exporter: impl Fn(Finished) + Send + Sync + 'static) {
    _ = EXPORTER.set(Box::new(exporter));
}

pub fn current() -> Option<Trace> {
    CURRENT.try_with(|trace| *trace).ok().flatten()
}

/// Wraps work that is about to be spawned, so that it keeps the current trace.
pub fn carried<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(current(), work.in_current_span())
}

pub struct Finished {
    pub trace: Trace,
    pub parent: Option<u64>,
    pub name: Cow<'static, str>,
    pub began: SystemTime,
    pub ended: Option<SystemTime>,
    pub attributes: Vec<(&'static str, String)>,
    pub failure: Option<String>,
}

/// One timed step of a request, which ends when it is dropped. A span that is part of no request
/// does nothing.
pub struct Span(Option<Finished>);

impl Span {
    /// Begins the first span of a request. It continues the client's trace, if there is one.
    pub fn root(client: Option<Trace>, name: impl Into<Cow<'static, str>>) -> Self {
        let request = client.map_or_else(|| RequestId(rand::random()), |it| it.request);
        Self::new(request, client.map(|it| it.span), name.into())
    }

    pub fn under(parent: Option<Trace>, name: &'static str) -> Self {
        parent.map_or(Self(None), |it| Self::new(it.request, Some(it.span), name.into()))
    }

    fn new(request: RequestId, parent: Option<u64>, name: Cow<'static, str>) -> Self {
        Self(Some(Finished {
            trace: Trace { request, span: rand::random::<u64>() | 1 },
            parent,
            name,
            began: SystemTime::now(),
            ended: None,
            attributes: Vec::new(),
            failure: None,
        }))
    }

    pub fn trace(&self) -> Option<Trace> {
        self.0.as_ref().map(|span| span.trace)
    }

    pub fn with(mut self, key: &'static str, value: impl ToString) -> Self {
        if let Some(span) = self.0.as_mut().filter(|_| EXPORTER.get().is_some()) {
            span.attributes.push((key, value.to_string()));
        }
        self
    }

    pub fn rename(&mut self, name: String) {
        self.0.iter_mut().for_each(|span| span.name = name.clone().into());
    }

    pub fn fail(&mut self, why: impl ToString) {
        self.0.iter_mut().for_each(|span| span.failure = Some(why.to_string()));
    }

    /// Records child spans for steps that followed each other from this span's start.
    pub fn phases(&self, phases: impl IntoIterator<Item = (&'static str, Duration)>) {
        let Some(mut at) = self.0.as_ref().map(|span| span.began) else { return };
        for (name, took) in phases {
            if let Some(phase) = &mut Self::under(self.trace(), name).0 {
                phase.began = at;
                phase.ended = Some(at + took);
            }
            at += took;
        }
    }

    /// Runs `work` inside this span. What it logs names the request, and the calls that it makes
    /// are part of the span.
    pub fn over<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let log = match self.trace() {
            Some(trace) => tracing::info_span!("request", id = %trace.request),
            None => tracing::Span::none(),
        };
        CURRENT.scope(self.trace(), work.instrument(log))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let (Some(span), Some(export)) = (self.0.take(), EXPORTER.get()) {
            export(span);
        }
    }
}

pub(crate) fn attach<T>(mut request: tonic::Request<T>) -> tonic::Request<T> {
    if let Some(value) = current().and_then(|trace| trace.to_string().parse().ok()) {
        request.metadata_mut().insert(HEADER, value);
    }
    request
}

pub fn of<T>(request: &tonic::Request<T>) -> Option<Trace> {
    request.metadata().get(HEADER)?.to_str().ok()?.parse().ok()
}
