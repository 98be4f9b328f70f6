//! The service by which a node has a control node renew its certificate. Any control node answers,
//! with no quorum.
//!
//! The request is empty: the renewal is for the key and the identity that the connection has proved.

use crate::Nothing;

/// A certificate, in DER.
pub type Renewal = serde_bytes::ByteBuf;

include!(concat!(env!("OUT_DIR"), "/forkyard.v1.Certificates.rs"));
