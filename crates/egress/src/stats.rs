//! The metrics of egress. No label contains text from a guest.

use metrics::{Counter, counter, describe_counter};

pub const CONNECTIONS: &str = "forkyard_egress_connections_total";
pub const QUERIES: &str = "forkyard_egress_queries_total";
pub const REQUESTS: &str = "forkyard_egress_requests_with_headers_total";
const REFUSALS: &str = "forkyard_egress_refusals_total";

pub fn describe() {
    describe_counter!(CONNECTIONS, "TCP connections and UDP flows that were made for guests.");
    describe_counter!(QUERIES, "Names that were looked up for guests.");
    describe_counter!(REQUESTS, "HTTPS requests that were sent on under a header rule.");
    describe_counter!(REFUSALS, "Connections, datagrams and queries that were refused, by reason.");
    [CONNECTIONS, QUERIES, REQUESTS].into_iter().for_each(|name| counter!(name).increment(0));
    Refusal::ALL.iter().for_each(|refusal| refusal.counter().increment(0));
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    Guard,
    Policy,
    Connections,
    WorkerFull,
    Rate,
}

impl Refusal {
    const ALL: [Self; 5] =
        [Self::Guard, Self::Policy, Self::Connections, Self::WorkerFull, Self::Rate];

    pub fn count(&self) {
        self.counter().increment(1);
    }

    fn counter(&self) -> Counter {
        let reason = match self {
            Self::Guard => "guard",
            Self::Policy => "policy",
            Self::Connections => "connections",
            Self::WorkerFull => "worker_full",
            Self::Rate => "rate",
        };
        counter!(REFUSALS, "reason" => reason)
    }
}

impl From<Refusal> for std::io::Error {
    fn from(refusal: Refusal) -> Self {
        refusal.count();
        std::io::ErrorKind::PermissionDenied.into()
    }
}
