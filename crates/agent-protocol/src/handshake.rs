//! The handshake that makes a restored guest its own machine.
//!
//! It runs over a virtio-serial port, or else over TCP, one JSON object a line. The host asks and the
//! agent answers. Either may be of an earlier release than the other, so each reply says what the
//! agent can do, and a request means no harm to an agent that ignores its newer fields.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::egress::Authority;
use crate::volume::Mount;

pub const VERSION: u32 = 1;

/// The name of the virtio-serial port.
pub const PORT_NAME: &str = "forkyard";

/// Tells the agent to use TCP. It is given on the kernel's command line, which makes it a variable
/// of the agent's.
pub const OVER_TCP: &str = "FORKYARD_HANDSHAKE_OVER_TCP";

/// Tells the agent the order of the smallest free block that its kernel should report. It is given
/// like [`OVER_TCP`].
pub const REPORTING_ORDER: &str = "FORKYARD_REPORTING_ORDER";

/// A line of this one byte is answered with the same, and changes nothing.
pub const PING: u8 = b'\n';

/// The longest line that the host accepts from a guest.
pub const MAX_REPLY_BYTES: usize = 4096;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Request {
    pub version: u32,
    /// The nonce is echoed in the reply, so that a reply still buffered in a snapshot is not taken
    /// for this one's.
    pub nonce: u64,
    /// The host's wall clock, which the agent adopts before it does anything else.
    pub unix_nanos: u64,
    /// The identity is absent when the request only corrects the clock.
    pub identity: Option<Identity>,
    /// Write everything that is cached to the disk before replying.
    #[serde(default)]
    pub flush: bool,
    /// With `flush`, also give the host the memory that a snapshot need not contain. This can take
    /// seconds, and costs the guest its cache.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub release_memory: bool,
    /// Keep every process from running until the next request without this, because a capture is
    /// about to be made. It needs [`Feature::Freeze`], and is never sent with `flush` or `identity`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub freeze: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub sandbox_id: String,
    pub template: String,
    /// These bytes are credited to the kernel's pool, which is then reseeded.
    pub entropy: [u8; 32],
    /// Replaces the variables that every later command starts with.
    pub env: BTreeMap<String, String>,
    /// This authority is added to the roots that the guest's programs trust, unless it is there
    /// already.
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
    /// The first release's agents report none.
    #[serde(default)]
    pub features: Vec<Feature>,
}

impl Reply {
    /// The reply of this release's agent.
    pub fn to(nonce: u64, error: Option<String>) -> Self {
        Self { version: VERSION, nonce, error, features: vec![Feature::Freeze] }
    }
}

/// What an agent can do that the first release's could not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    /// The agent obeys [`Request::freeze`], and resets inherited connections before it thaws a new
    /// run.
    Freeze,
    /// A feature that a later release has added.
    #[serde(other)]
    Unknown,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_replies_of_earlier_and_later_agents_are_read() {
        let features = |reply| serde_json::from_str::<Reply>(reply).unwrap().features;
        assert_eq!(features(r#"{"version":1,"nonce":7,"error":null}"#), []);
        assert_eq!(
            features(r#"{"version":1,"nonce":7,"error":null,"features":["fly","freeze"]}"#),
            [Feature::Unknown, Feature::Freeze]
        );
    }

    #[test]
    fn the_first_releases_request_does_not_freeze_and_keeps_its_bytes() {
        let first = r#"{"version":1,"nonce":7,"unix_nanos":1,"identity":null,"flush":true}"#;
        let request: Request = serde_json::from_str(first).unwrap();
        assert!(!request.freeze);
        assert_eq!(serde_json::to_string(&request).unwrap(), first);
    }
}
