//! The catalog through its public interface.

#![allow(clippy::unwrap_used)]

mod backups;
mod batches;
mod budget;
mod builds;
mod create_and_fork;
mod editions;
mod families;
mod hardware;
mod kept_snapshots;
mod leases;
mod lifecycle;
mod listing;
mod memory;
mod moves;
mod needed_objects;
mod network;
mod pausing;
mod placement;
mod properties;
mod queue;
mod quotas;
mod region;
mod rollback;
mod sizes;
mod stories;
mod teams;
mod unconfirmed;
mod volumes;

use forkyard_catalog_testkit::invariants;
