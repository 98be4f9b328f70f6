//! The gateway's metrics, and a record of each of its latest starts.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use axum::extract::{MatchedPath, Request};
use axum::middleware::Next;
use axum::response::Response;
use forkyard_model::Placement::{self, OtherHost, SameHost};
use forkyard_model::UnixMillis;
use forkyard_rpc::control::Located;
use forkyard_rpc::worker::Timings;
use http::{Method, StatusCode};
use metrics::{Histogram, Unit, counter, describe_counter, describe_histogram, histogram};
use parking_lot::Mutex;

const FORK: &str = "forkyard_fork_duration_seconds";
const CREATE: &str = "forkyard_create_duration_seconds";
const PAUSE: &str = "forkyard_pause_duration_seconds";
const RESUME: &str = "forkyard_resume_duration_seconds";
const PHASE: &str = "forkyard_gateway_start_phase_duration_seconds";
const FAILURES: &str = "forkyard_start_failures_total";
const REPLACEMENTS: &str = "forkyard_start_replacements_total";
const REQUESTS: &str = "forkyard_gateway_requests_total";

/// The phases of a start. `order` is all that the worker did not time: the commit, and the hops
/// between nodes.
const PHASES: [&str; 4] = ["order", "wait", "restore", "handshake"];

const MAX_LATEST: usize = 1000;

/// The latest starts. Like the metrics, they are global to the process.
static LATEST: Mutex<VecDeque<Start>> = Mutex::new(VecDeque::new());

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Create,
    Fork,
    Resume,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "create",
            Self::Fork => "fork",
            Self::Resume => "resume",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Start {
    pub at: UnixMillis,
    pub kind: Kind,
    /// Where the run was placed, relative to the worker that captured its snapshot. A create has no
    /// such worker, so it has `None`.
    pub landed: Option<Placement>,
    pub took: Duration,
    pub timings: Timings,
}

pub fn describe() {
    describe_histogram!(FORK, Unit::Seconds, "From a fork's request until each child is ready.");
    describe_histogram!(CREATE, Unit::Seconds, "From a create's request until it is ready.");
    describe_histogram!(PAUSE, Unit::Seconds, "From a pause's request until it is durable.");
    describe_histogram!(RESUME, Unit::Seconds, "From a resume's request until it is ready.");
    describe_histogram!(PHASE, Unit::Seconds, "Where a create's, fork's or resume's time went.");
    describe_counter!(FAILURES, "Runs that were ordered and never became ready.");
    describe_counter!(REPLACEMENTS, "Starts that were placed again, since their worker was lost.");
    describe_counter!(REQUESTS, "Requests answered, by method, route template and status.");
    // A rate misses the first sample of a series that did not begin at zero.
    [FAILURES, REPLACEMENTS].into_iter().for_each(|name| counter!(name).increment(0));
    _ = histogram!(PAUSE);
    _ = histograms(Kind::Create, None);
    for landed in [Some(SameHost), Some(OtherHost)] {
        _ = [Kind::Fork, Kind::Resume].map(|kind| histograms(kind, landed));
    }
}

/// Returns the histogram of the whole start, and one for each of its phases.
fn histograms(kind: Kind, landed: Option<Placement>) -> (Histogram, [Histogram; 4]) {
    let placement = landed.map_or("any", Placement::as_str);
    let whole = match kind {
        Kind::Create => histogram!(CREATE),
        Kind::Fork => histogram!(FORK, "placement" => placement),
        Kind::Resume => histogram!(RESUME),
    };
    let kind = kind.as_str();
    let of_phase = |phase: &'static str| histogram!(PHASE, "kind" => kind, "placement" => placement, "phase" => phase);
    (whole, PHASES.map(of_phase))
}

pub fn started(kind: Kind, located: &Located, timings: Timings, took: Duration) {
    let at_home = located.sandbox.worker == located.origin;
    let landed = (kind != Kind::Create).then_some(if at_home { SameHost } else { OtherHost });
    let Timings { wait, restore, handshake } = timings;
    let order = took.saturating_sub(wait + restore + handshake);
    let (whole, phases) = histograms(kind, landed);
    whole.record(took);
    for (phase, took) in phases.iter().zip([order, wait, restore, handshake]) {
        phase.record(took);
    }

    let mut latest = LATEST.lock();
    if latest.len() == MAX_LATEST {
        latest.pop_front();
    }
    latest.push_back(Start { at: SystemTime::now().into(), kind, landed, took, timings });
}

/// Returns the latest starts, oldest first.
pub fn latest_starts() -> Vec<Start> {
    LATEST.lock().iter().copied().collect()
}

pub fn not_started() {
    counter!(FAILURES).increment(1);
}

pub fn placed_again() {
    counter!(REPLACEMENTS).increment(1);
}

pub fn paused(took: Duration) {
    histogram!(PAUSE).record(took.as_secs_f64());
}

pub fn answered(method: &Method, route: &str, status: StatusCode) {
    // A client may invent methods, and a label's values must be bounded.
    let known = ["GET", "POST", "PUT", "PATCH", "DELETE"].into_iter().find(|name| method == *name);
    let method = known.unwrap_or("other");
    let route = route.to_owned();
    // A guest may invent statuses, so those are bounded too.
    let status = status.canonical_reason().map_or("other", |_| status.as_str()).to_owned();
    counter!(REQUESTS, "method" => method, "route" => route, "status" => status).increment(1);
}

/// Counts the requests of a dialect's router.
pub async fn api(request: Request, next: Next) -> Response {
    let method = request.method().clone();
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    answered(&method, route.as_ref().map_or("unknown", MatchedPath::as_str), response.status());
    response
}
