//! The catalog through its public interface.

#![allow(clippy::unwrap_used)]

mod leases;
mod lifecycle;
mod listing;
mod placement;
mod properties;
mod region;
