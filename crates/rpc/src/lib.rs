//! Messages, services and clients between nodes: gRPC, with MessagePack bodies, over mutual TLS.
//!
//! The messages are the catalog's own serde types, so nothing is declared twice. Fields travel by
//! name and unknown ones are skipped, so a message grows by fields with defaults.
//!
//! `services` has the messages, `transport` carries them, and `client` finds the node to send them
//! to. `http` is the HTTP server under both gRPC and the proxies. `trace` and `health` are what
//! every node needs in order to be monitored.

mod calls;
mod client;
mod error_chain;
mod health;
mod http;
mod services;
pub mod trace;
mod transport;

pub use client::assignments::Assignments;
pub use client::leader::{ControlError, Leader};
pub use client::worker_channels::{MAX_KNOWN_WORKERS, WorkerChannels};
pub use error_chain::chain;
pub use health::Health;
pub use http::{HTTP_BUFFER_BYTES, HeadTimeouts, serve_http, splice};
pub use services::{certificates, control, lender, operator, pager, raft, sealing, worker};
pub use transport::channel::{
    InvalidAddress, MAX_MESSAGE_BYTES, check_address, is_refusal, node_channel, server,
    unix_channel,
};
pub use transport::server::{calling_worker, serve};
pub use transport::{actor, codec};

/// The body of a request or reply that has nothing to say.
pub type Nothing = ();
