//! What a worker serves: gRPC for gateways and other workers, the HTTP proxy into guests, and its
//! readiness.

mod commands;
pub mod grpc;
pub mod proxy;
pub mod readiness;
