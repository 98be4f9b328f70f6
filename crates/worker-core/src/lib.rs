//! A worker's decisions: which orders of an assignment are new, and how long its fenced runs may serve.
//!
//! This crate is pure: it has no I/O, clock or randomness. The worker and the simulation both run it.

mod fence;
mod orders;

pub use fence::Fence;
pub use orders::{AcceptedOrders, OrderChanges};
