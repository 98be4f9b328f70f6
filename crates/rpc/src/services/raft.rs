//! Raft's own traffic between control nodes.

use serde::{Deserialize, Serialize};

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Raft.rs"));

/// A message in the control crate's encoding. No other crate knows Raft's types.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Envelope(#[serde(with = "serde_bytes")] pub Vec<u8>);
