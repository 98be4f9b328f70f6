//! This test is alone in its process, because it counts descriptors.

#[path = "support/guest.rs"]
mod guest;

use std::time::Duration;

use anyhow::Result;
use forkyard_agent_protocol::link::GUEST_IP;
use forkyard_net::{Lan, Slots};
use guest::{Guest, eventually};

fn descriptors() -> Result<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

#[tokio::test]
async fn descriptors_return_to_baseline() -> Result<()> {
    let open_at_first = descriptors()?;
    let slots = Slots::default();

    let mut dialers = Vec::new();
    for round in 0..20 {
        let slot = slots.make().await?;
        let guest = Guest::behind(&slot).await?;
        let _listener = guest.namespace.listen((GUEST_IP, 80).into())?;
        slot.dialer().connect(80).await?;
        dialers.push(slot.dialer());
        // Some of these are cancelled half-way.
        let _ = tokio::time::timeout(Duration::from_micros(500) * round, slots.make()).await;
    }
    Lan::new().await?.add_host().await?;

    eventually("descriptors", async || Ok(descriptors()? == open_at_first)).await
}
