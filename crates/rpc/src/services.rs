//! The messages of each gRPC service, with the client and the server that `build.rs` generates.
//!
//! | Service | Server | Callers |
//! |---|---|---|
//! | [`control`], [`operator`], [`sealing`], [`certificates`] | A control node | Mostly gateways and workers |
//! | [`raft`] | A control node | The other control nodes |
//! | [`worker`] | A worker | Gateways |
//! | [`lender`] | A worker | Other workers' pagers |
//! | [`pager`] | A pager | Its own worker |

pub mod certificates;
pub mod control;
pub mod lender;
pub mod operator;
pub mod pager;
pub mod raft;
pub mod sealing;
#[cfg(test)]
mod tests;
pub mod worker;
