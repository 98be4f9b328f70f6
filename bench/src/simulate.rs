//! Real control nodes with simulated workers, for trying a gateway on more sandboxes than a host
//! can run.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use anyhow::Result;
use forkyard_catalog::{NewSandbox, Source};
use forkyard_model::{Placement, SandboxId, SnapshotId};
use forkyard_rpc::control::Fork;
use serde_json::json;

use crate::controls::Controls;
use crate::fleet::{Fleet, LIFETIME, new_sandbox};

const ROOM_ON_A_WORKER: u64 = 1000;

/// Prints the control nodes' addresses, and then serves standard input until that ends. Each line,
/// `[parent or null, [each child's metadata]]`, is a fork, and is answered with the children's ids.
pub async fn run(binary: &Path, dir: &Path, workers: usize) -> Result<()> {
    let controls = Controls::start(binary, dir)?;
    let client = controls.client("gateway")?;
    let mut fleet = Fleet::join(&controls, workers, ROOM_ON_A_WORKER).await?;
    fleet.pull_assignments();
    println!("{}", json!(controls.addresses));
    for line in io::stdin().lines() {
        let (parent, metadata): (Option<SandboxId>, Vec<BTreeMap<String, String>>) =
            serde_json::from_str(&line?)?;
        let children: Vec<_> =
            metadata.into_iter().map(|metadata| NewSandbox { metadata, ..new_sandbox() }).collect();
        let ids = json!(children.iter().map(|child| child.id.to_string()).collect::<Vec<_>>());
        let source = parent.map_or(Source::Named("base".parse()?), Source::Sandbox);
        let snapshot = SnapshotId(rand::random());
        let placement = Placement::Spread;
        client.fork(Fork { source, snapshot, children, lifetime: LIFETIME, placement }).await?;
        println!("{ids}");
    }
    Ok(())
}
