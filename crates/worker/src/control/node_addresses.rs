//! Joins runs to their way out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::http::uri::Authority;
use forkyard_catalog::RunOrder;
use forkyard_egress::{Egress, Policy};
use forkyard_encryption::Keys;
use forkyard_model::Revision;
use forkyard_rpc::chain;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::Config;
use crate::control::membership::Membership;

const ASK_FOR_NODES_EVERY: Duration = Duration::from_secs(5);

/// Keeps guests from the region's nodes and its store: those known now, before this returns, and the
/// rest as they join.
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
    /// The last that control gave.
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

/// The policy that one run is held to. It lets nothing out until the run has an order.
pub struct NetworkPolicy {
    policy: watch::Sender<Arc<Policy>>,
    /// The revision that is in force, and what of it could not be.
    applied: Mutex<Option<(Revision, Result<(), String>)>>,
}

impl Default for NetworkPolicy {
    fn default() -> Self {
        Self { policy: watch::Sender::new(Policy::closed().into()), applied: Mutex::default() }
    }
}

impl NetworkPolicy {
    pub fn policy(&self) -> watch::Receiver<Arc<Policy>> {
        self.policy.subscribe()
    }

    /// The policy holds when this returns. Without its headers, the rest of it still does.
    pub fn apply_order(&self, RunOrder { sandbox, team, egress, .. }: &RunOrder, keys: &Keys) {
        let mut applied = self.applied.lock();
        if applied.as_ref().is_some_and(|(revision, _)| *revision == egress.revision) {
            return;
        }
        let headers = keys.open_headers(team, &egress.network.rules, &egress.secrets);
        let outcome = headers.as_ref().map(drop).map_err(|error| chain(error));
        if let Err(error) = &outcome {
            tracing::error!(%sandbox, error, "its header rules are not applied");
        }
        let policy = Policy::new(egress.network.clone(), headers.unwrap_or_default());
        self.policy.send_replace(policy.into());
        *applied = Some((egress.revision, outcome));
    }

    pub fn outcome(&self) -> Result<(), String> {
        self.applied.lock().as_ref().map_or(Ok(()), |(_, outcome)| outcome.clone())
    }
}

#[test]
fn a_host_is_found_in_any_form_of_address() {
    let hosts = [" a.test:7702", "192.0.2.1", "[2001:db8::1]:1", "2001:db8::1"].map(host_of);
    assert_eq!(hosts, ["a.test", "192.0.2.1", "2001:db8::1", "2001:db8::1"]);
}
