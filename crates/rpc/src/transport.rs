//! How a gRPC call travels: its encoding, its metadata, and the connection's two ends.

pub mod actor;
pub mod channel;
pub mod codec;
pub mod server;
