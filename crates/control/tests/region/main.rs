//! Whole control nodes, driven as gateways and workers drive them.

#![allow(clippy::unwrap_used)]

mod failures;
mod harness;
mod large;
mod lineage;
mod listing;
mod members;
mod pause_and_resume;
mod queue;
mod refusals;
mod requests;
mod roles;
mod store;
mod teams;
