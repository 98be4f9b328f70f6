//! Messages, services and clients between nodes: gRPC, with MessagePack bodies, over mutual TLS.
//!
//! The messages are the catalog's own serde types, so nothing is declared twice. Fields travel by
//! name and unknown ones are skipped, so a message grows by fields with defaults.

mod access;
pub mod actor;
mod assignments;
mod calls;
pub mod certificates;
mod channel;
pub mod codec;
pub mod control;
mod health;
mod http;
mod leader;
pub mod lender;
pub mod operator;
pub mod pager;
pub mod raft;
pub mod sealing;
mod splice;
mod stories;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;
pub mod trace;
mod upkeep;
mod volumes;
pub mod worker;
mod workers;

pub use access::{calling_worker, serve};
pub use assignments::Assignments;
pub use channel::{
    InvalidAddress, MAX_MESSAGE_BYTES, check_address, is_refusal, node_channel, server,
    unix_channel,
};
pub use health::Health;
pub use http::{HTTP_BUFFER_BYTES, HeadTimeouts, serve_http};
pub use leader::{ControlError, Leader};
pub use splice::splice;
pub use workers::{MAX_KNOWN_WORKERS, WorkerChannels};

/// The body of a request or reply that has nothing to say.
pub type Nothing = ();

/// An error and its causes on one line, for a reason that crosses to another node.
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(error), |error| error.source()) {
        let text = match cause.downcast_ref::<tonic::Status>() {
            Some(status) => status.message().to_owned(),
            None => cause.to_string(),
        };
        // Some libraries print their cause and also return it.
        if !line.contains(&text) {
            line += if line.is_empty() { "" } else { ": " };
            line += &text;
        }
    }
    line
}
