//! What the host and the guest agent say to each other.
//!
//! Old agents live on inside snapshots, so everything here only grows: no field changes its
//! meaning, and a new field has a default.

pub mod build;
pub mod discard;
pub mod egress;
pub mod envd;
pub mod handshake;
pub mod link;
pub mod logs;
pub mod metrics;
pub mod ports;
pub mod streamed;
pub mod tunnel;
pub mod variables;
pub mod volume;
