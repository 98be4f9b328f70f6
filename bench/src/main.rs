//! The parts of the benchmarks that speak Forkyard's own protocols, or must keep up with a link.
//! `bench/run.py` drives them. Those that measure print JSON.

mod commits;
mod controls;
mod etcd;
mod flatten;
mod fleet;
mod link;
mod scale;
mod simulate;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use forkyard_model::SnapshotId;

#[derive(Parser)]
enum Tool {
    /// Write a snapshot in a folder store as the plain files `memory`, `disk` and `devices`
    Flatten { store: PathBuf, cluster: String, snapshot: SnapshotId, into: PathBuf },
    /// Relay a port on loopback as a slow, long link would, and print the port that it listens on
    Link { to_port: u16, megabits: u32, round_trip_ms: u64 },
    /// Time three control nodes and a three-node etcd, in turns
    Commits { binary: PathBuf, dir: PathBuf, rounds: usize },
    /// Time three control nodes with this many simulated workers and sandboxes
    Scale { binary: PathBuf, dir: PathBuf, workers: usize, sandboxes: usize },
    /// Run three control nodes and simulated workers, and commit the forks that the input asks for
    Simulate { binary: PathBuf, dir: PathBuf, workers: usize },
}

#[tokio::main]
async fn main() -> Result<()> {
    let figures = match Tool::parse() {
        Tool::Flatten { store, cluster, snapshot, into } => {
            return flatten::run(store, &cluster, snapshot, &into).await;
        }
        Tool::Link { to_port, megabits, round_trip_ms } => {
            return link::run(to_port, megabits, round_trip_ms).await;
        }
        Tool::Simulate { binary, dir, workers } => {
            return simulate::run(&binary, &dir, workers).await;
        }
        Tool::Commits { binary, dir, rounds } => commits::run(&binary, &dir, rounds).await?,
        Tool::Scale { binary, dir, workers, sandboxes } => {
            scale::run(&binary, &dir, workers, sandboxes).await?
        }
    };
    println!("{figures}");
    Ok(())
}
