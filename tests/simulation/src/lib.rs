//! A region in one thread, decided wholly by a seed: a phase of faults, and then one of healing.
//!
//! The catalog, the planner, the leases, a worker's accepted orders and fence, and a gateway's
//! following of a start are the real ones. Raft, the network, guests and the store are models.
//! `SIMULATION_SEEDS=7..8` replays seed 7, and prints its log; any other range runs those seeds.

#![allow(clippy::unwrap_used)]

mod bucket;
mod clients;
mod gateway;
mod host;
mod leader;
mod network;
mod referee;
mod world;

pub use referee::EVENTS;
pub use world::{Bug, World};
