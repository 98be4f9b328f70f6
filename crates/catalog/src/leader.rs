//! What only the leader decides: where runs go, which workers are silent, and what may grow.

pub(crate) mod budget;
pub(crate) mod demand;
pub(crate) mod holds;
pub(crate) mod leases;
pub(crate) mod memory;
pub(crate) mod moves;
pub(crate) mod placement;
pub(crate) mod planner;
pub(crate) mod promises;
pub(crate) mod queue;
