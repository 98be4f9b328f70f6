//! Keeps the egress filter's list of the region's own addresses up to date, so that no guest
//! reaches them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::http::uri::Authority;
use forkyard_egress::Egress;
use tokio::time::{sleep, timeout};

use crate::config::Config;
use crate::control::membership::Membership;

const ASK_FOR_NODES_EVERY: Duration = Duration::from_secs(5);

/// Blocks guests from the region's nodes and its store. The addresses that are known now are
/// blocked before this returns, and the rest as their nodes join.
pub async fn block_region_nodes(
    egress: &Arc<Egress>,
    config: &Config,
    membership: &Arc<Membership>,
) {
    let store = config.store.endpoint().and_then(|url| url.host_str().map(str::to_owned));
    let configured = config.controls.iter().cloned().chain(config.advertise_host.clone());
    let mut nodes = Nodes {
        egress: egress.clone(),
        membership: membership.clone(),
        configured: configured.chain(store).collect(),
        reported: BTreeSet::new(),
    };
    nodes.refresh().await;
    egress.look_up_nodes().await;
    let egress = egress.clone();
    tokio::spawn(async move { egress.follow_nodes().await });
    tokio::spawn(async move {
        loop {
            sleep(ASK_FOR_NODES_EVERY).await;
            nodes.refresh().await;
        }
    });
}

struct Nodes {
    egress: Arc<Egress>,
    membership: Arc<Membership>,
    configured: Vec<String>,
    /// The addresses that control last reported.
    reported: BTreeSet<String>,
}

impl Nodes {
    async fn refresh(&mut self) {
        let asked = self.membership.leader.node_addresses(());
        if let Ok(Ok(reported)) = timeout(ASK_FOR_NODES_EVERY, asked).await {
            self.reported = reported;
        }
        self.egress.set_nodes(self.configured.iter().chain(&self.reported).map(|it| host_of(it)));
    }
}

/// `address` is a host, with or without a port.
fn host_of(address: &str) -> String {
    let address = address.trim();
    let authority = address.parse::<Authority>();
    authority.as_ref().map_or(address, Authority::host).trim_matches(['[', ']']).to_owned()
}

#[test]
fn a_host_is_found_in_any_form_of_address() {
    let hosts = [" a.test:7702", "192.0.2.1", "[2001:db8::1]:1", "2001:db8::1"].map(host_of);
    assert_eq!(hosts, ["a.test", "192.0.2.1", "2001:db8::1", "2001:db8::1"]);
}
