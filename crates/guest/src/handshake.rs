//! The handshake that makes a restored guest its own machine.
//!
//! It runs over a virtio-serial port, or else over TCP, one JSON object a line. The host asks and the
//! agent answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::egress::Authority;
use crate::volume::Mount;

pub const VERSION: u32 = 1;

/// The name of the virtio-serial port.
pub const PORT_NAME: &str = "forkyard";

/// On the kernel's command line, which makes it a variable of the agent's, it says to use TCP.
pub const OVER_TCP: &str = "FORKYARD_HANDSHAKE_OVER_TCP";

/// A line of this one byte is answered with the same, and changes nothing.
pub const PING: u8 = b'\n';

/// The longest line that the host accepts from a guest.
pub const MAX_REPLY_BYTES: usize = 4096;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    /// Echoed in the reply, so that a reply still buffered in a snapshot is not taken for this one's.
    pub nonce: u64,
    /// The host's wall clock, which the agent adopts before it does anything else.
    pub unix_nanos: u64,
    /// Absent when the request only corrects the clock.
    pub identity: Option<Identity>,
    /// Write everything that is cached to the disk before replying.
    #[serde(default)]
    pub flush: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub sandbox_id: String,
    pub template: String,
    /// Credited to the kernel's pool, which is then reseeded.
    pub entropy: [u8; 32],
    /// Replaces the variables that every later command starts with.
    pub env: BTreeMap<String, String>,
    /// Added to the roots that the guest's programs trust, unless it is there already.
    #[serde(default)]
    pub authority: Option<Authority>,
    /// Replaces the volumes that are mounted.
    #[serde(default)]
    pub mounts: Vec<Mount>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reply {
    pub version: u32,
    pub nonce: u64,
    pub error: Option<String>,
}
