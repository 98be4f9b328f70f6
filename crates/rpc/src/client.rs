//! The clients that gateways and workers keep, which find their peer and reuse connections.

pub mod assignments;
pub mod leader;
pub mod worker_channels;
