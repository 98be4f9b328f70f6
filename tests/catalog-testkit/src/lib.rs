//! The invariants and sample values that the catalog's tests and the simulation share.

#![allow(clippy::unwrap_used)]

pub mod invariants;
pub mod samples;
