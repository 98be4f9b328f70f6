//! Compares the rate of placements with that of etcd's puts. The two take turns, with the same
//! clients, library, disk and processors.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Map, Value, json};
use tokio::time::sleep;

use crate::controls::Controls;
use crate::etcd::Etcd;
use crate::fleet::{Fleet, place};

const WORKERS: usize = 32;
const CLIENTS: [usize; 2] = [1, 64];
const TURN: Duration = Duration::from_secs(2);
/// The wait after each turn, so that the other side does not pay for the work that the turn leaves.
const REST: Duration = Duration::from_millis(500);

pub async fn run(binary: &Path, dir: &Path, rounds: usize) -> Result<Value> {
    let controls = Controls::start(binary, dir)?;
    // The workers pull no assignments, to be fair to etcd, whose keys nothing watches.
    let _fleet = Fleet::join(&controls, WORKERS, 1 << 20).await?;
    // Only now have the control nodes bound their ports, which etcd could otherwise be given too.
    let etcd = Etcd::start(dir).await?;
    let leader = controls.client("gateway")?;
    let mut figures = Map::new();
    for clients in CLIENTS {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        // The order is ours, theirs, theirs, ours, and so on, so that neither always goes first.
        for turn in 0..2 * rounds {
            match turn % 4 {
                0 | 3 => {
                    ours.push(rate(clients, TURN, async || place(&leader).await.map(drop)).await?)
                }
                _ => theirs.push(rate(clients, TURN, async || etcd.put().await).await?),
            }
            sleep(REST).await;
        }
        figures.insert(clients.to_string(), json!({"forkyard": ours, "etcd": theirs}));
    }
    Ok(figures.into())
}

/// How many requests a second `clients` make, when each sends its next as its last is answered.
pub async fn rate(
    clients: usize,
    span: Duration,
    request: impl AsyncFn() -> Result<()>,
) -> Result<f64> {
    let began = Instant::now();
    let client = async |_| {
        let mut answered = 0_u32;
        while began.elapsed() < span {
            request().await?;
            answered += 1;
        }
        anyhow::Ok(answered)
    };
    let answered: u32 = try_join_all((0..clients).map(client)).await?.into_iter().sum();
    Ok(f64::from(answered) / began.elapsed().as_secs_f64())
}
