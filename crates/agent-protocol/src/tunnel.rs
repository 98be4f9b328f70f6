//! The way to any TCP port of a guest, one that is bound to its loopback too.
//!
//! `GET /tunnel?port=N` to the agent, as an HTTP upgrade to [`PROTOCOL`], is answered with 101 and
//! then carries raw bytes, or with 502 if nothing listens there.

pub const PATH: &str = "/tunnel";
pub const PROTOCOL: &str = "forkyard-tunnel";
