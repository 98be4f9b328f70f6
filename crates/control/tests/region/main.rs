//! Whole control nodes, driven as gateways and workers drive them.

#![allow(clippy::unwrap_used)]

mod failures;
mod harness;
mod refusals;
mod requests;
