//! Chooses the one key that the region encrypts with, which every node must have.
//!
//! The choice is in the catalog. Which keys each node has is known only in the leader's memory:
//! gateways and workers report theirs in the call that waits for the next choice, and control nodes
//! are asked.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::{Command, Rejection};
use forkyard_model::SealingKeyId;
use forkyard_rpc::control::{Answer, POLL_WAIT};
use forkyard_rpc::sealing::sealing_client::SealingClient;
use forkyard_rpc::sealing::{Choice, Follow, KeysByNode, NodeName, View, lacking, sealing_server};
use forkyard_tls::{Peer, Role};
use futures::future::join_all;
use openraft::async_runtime::WatchReceiver;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Response, Status};

use crate::context::RequestContext;
use crate::node::Node;
use crate::raft::Lane;
use crate::store::HEARD_WITHIN;

/// How often an open call renews its node's report, and how often the leader looks at all the
/// reports.
const TICK: Duration = Duration::from_secs(1);

/// The leader's loop that moves the region to a new key, once every gateway lists that key first
/// and every node has it.
pub async fn rotate(node: &Node) -> Answer<Infallible> {
    let announce = async {
        // A restore changes the choice too, and its snapshots may be used at once.
        let mut snapshots = node.replica.watch_snapshots();
        loop {
            _ = timeout(TICK, snapshots.changed()).await;
            node.announce_choice();
        }
    };
    let rotate = async {
        sleep(HEARD_WITHIN).await;
        loop {
            sleep(TICK).await;
            if let Some(current) = node.choice()
                && let Some(wanted) =
                    gateways_first_key(&node.store.key_reports.heard(), current.key)
                && current.key != wanted
                && lacking(&node.keys_by_node().await, wanted).next().is_none()
            {
                node.choose(RequestContext::INTERNAL, wanted, Some(current.key)).await?;
            }
        }
    };
    tokio::select! {
        never = announce => never,
        outcome = rotate => outcome,
    }
}

/// The key that all gateways list first, if they agree. A gateway that lacks the `current` key has
/// missed a change, and must not take the region back to the key before.
fn gateways_first_key(keys_by_node: &KeysByNode, current: SealingKeyId) -> Option<SealingKeyId> {
    let gateways =
        keys_by_node.iter().filter(|(node_name, _)| matches!(node_name, NodeName::Gateway(_)));
    let first_of = |keys: &Vec<_>| keys.first().copied().filter(|_| keys.contains(&current));
    let mut firsts = gateways.map(|(_, keys)| first_of(keys.as_ref()?));
    let first = firsts.next()?;
    first.filter(|_| firsts.all(|other| other == first))
}

/// Describes what prevents a first choice, which may fall on any node's first key. A node that does
/// not answer is no obstacle, since with a wrong key it will write nothing.
fn disagreements(keys_by_node: &KeysByNode) -> Vec<String> {
    let known =
        || keys_by_node.iter().filter_map(|(node_name, keys)| Some((node_name, keys.as_ref()?)));
    let firsts: BTreeMap<_, _> =
        known().filter_map(|(it, keys)| Some((*keys.first()?, it))).collect();
    let disagreement = |(node_name, keys): (&NodeName, &Vec<SealingKeyId>)| {
        if keys.is_empty() {
            return Some(format!(
                "{node_name} has no `control.keys`, which `forkyard certs keys` makes"
            ));
        }
        let (key, other) = firsts.iter().find(|(key, _)| !keys.contains(key))?;
        Some(format!("{node_name} lacks key {key}, which {other} has first"))
    };
    known().filter_map(disagreement).collect()
}

impl Node {
    fn choice(&self) -> Choice {
        self.replica.catalog().encryption()
    }

    fn announce_choice(&self) {
        let choice = self.choice();
        self.store
            .key_reports
            .choice
            .send_if_modified(|it| std::mem::replace(it, choice) != choice);
    }

    async fn choose(
        &self,
        context: &RequestContext,
        key: SealingKeyId,
        replaces: Option<SealingKeyId>,
    ) -> Answer<()> {
        self.write(context, Command::ChooseKey { key, replaces }).await?;
        tracing::info!(%key, "the region encrypts with a new key");
        self.announce_choice();
        Ok(())
    }

    /// Chooses the region's first key, if it has none. Two nodes must have that key: this one, and
    /// one that writes users' data. So one node with a wrong file cannot choose for the region.
    async fn choose_first(&self, context: &RequestContext, theirs: &[SealingKeyId]) -> Answer<()> {
        if !self.replica.catalog().may_encrypt() || self.choice().is_some() {
            return Ok(());
        }
        let own = self.store.key_ids().unwrap_or_default();
        match own.first().or(theirs.first()) {
            Some(key) if theirs.contains(key) => self.choose(context, *key, None).await,
            _ => Err(Rejection::Invalid(
                "this node's `sealing.keys` is not what the leader's `control.keys` was made from; \
                 copy both from the CA's folder"
                    .into(),
            )
            .into()),
        }
    }

    /// Checks that the nodes' keys agree, before the region is raised to a level at which it
    /// encrypts.
    pub async fn check_keys(&self) -> Answer<()> {
        let mut keys_by_node = self.keys_by_node().await;
        if keys_by_node.iter().any(|(_, keys)| keys.is_none()) {
            sleep(TICK).await;
            keys_by_node = self.keys_by_node().await;
        }
        match &disagreements(&keys_by_node)[..] {
            [] => Ok(()),
            faults => Err(Rejection::Invalid(format!(
                "the region cannot encrypt yet: {}; copy the region's keys to each",
                faults.join(", ")
            ))
            .into()),
        }
    }

    /// Chooses the first key just after the level is raised, so that the region encrypts by the
    /// time that the operator gets an answer.
    pub async fn begin_to_encrypt(&self, context: &RequestContext) -> Answer<()> {
        match self.store.key_reports.heard().into_iter().find_map(|(_, keys)| keys) {
            Some(keys) => self.choose_first(context, &keys).await,
            None => Ok(()),
        }
    }

    async fn follow_choice(&self, node_name: NodeName, request: Follow) -> Answer<Choice> {
        let key_reports = &self.store.key_reports;
        let give_up = Instant::now() + POLL_WAIT;
        let mut changes = key_reports.choice.subscribe();
        loop {
            self.leading()?;
            key_reports
                .heard
                .lock()
                .insert((node_name.clone(), request.keys.clone()), Instant::now());
            self.choose_first(RequestContext::INTERNAL, &request.keys).await?;
            if !request.waits || self.choice() != request.known || Instant::now() >= give_up {
                return self.read(|catalog| Ok(catalog.encryption())).await;
            }
            _ = timeout(TICK, changes.changed()).await;
        }
    }

    fn sealing_view(&self) -> View {
        View { choice: self.choice(), keys: self.store.key_ids() }
    }

    async fn keys_by_node(&self) -> KeysByNode {
        let members = self.raft.server_metrics().borrow_watched().membership_config.clone();
        let ask = |id| async move {
            let view = async {
                if id == *self.raft.node_id() {
                    return Some(self.sealing_view());
                }
                let mut other = SealingClient::new(self.addresses.channel(id, Lane::Heartbeats)?);
                Some(timeout(TICK, other.view(())).await.ok()?.ok()?.into_inner())
            };
            match view.await {
                Some(View { keys: None, .. }) => None,
                view => Some((NodeName::Control(id), view.and_then(|view| view.keys))),
            }
        };
        let controls = join_all(members.membership().nodes().map(|(id, _)| ask(*id))).await;
        let mut keys_by_node = self.store.key_reports.heard();
        for worker in self.replica.catalog().workers() {
            let worker = NodeName::Worker(worker.offer.name.clone());
            if keys_by_node.iter().all(|(node_name, _)| *node_name != worker) {
                keys_by_node.push((worker, None));
            }
        }
        keys_by_node.extend(controls.into_iter().flatten());
        keys_by_node.sort();
        keys_by_node
    }
}

pub struct Service(pub Arc<Node>);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl sealing_server::Sealing for Service {
    async fn follow(&self, request: Request<Follow>) -> Reply<Answer<Choice>> {
        let node_name = match request.extensions().get().map(Peer::identity) {
            Some(it) if it.role == Role::Worker => NodeName::Worker(it.name.clone()),
            Some(it) => NodeName::Gateway(it.name.clone()),
            None => return Err(Status::permission_denied("the caller is not a node")),
        };
        if !(1..=forkyard_encryption::MAX_KEYS).contains(&request.get_ref().keys.len()) {
            return Err(Status::invalid_argument("the caller has no key, or too many"));
        }
        Ok(Response::new(self.0.follow_choice(node_name, request.into_inner()).await))
    }

    async fn view(&self, _: Request<()>) -> Reply<View> {
        Ok(Response::new(self.0.sealing_view()))
    }

    async fn keys_by_node(&self, _: Request<()>) -> Reply<Answer<KeysByNode>> {
        Ok(Response::new(async { self.0.leading().and(Ok(self.0.keys_by_node().await)) }.await))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A control node, two gateways and a worker, which have the given keys. A worker with no keys
    /// is silent.
    fn keys_by_node(keys: [&[u8]; 4]) -> KeysByNode {
        let name = |name: &str| name.parse().unwrap();
        let gateways = ["a", "b"].map(name);
        let worker = NodeName::Worker(name("w"));
        let key_reports = [NodeName::Control(1)].into_iter().chain(gateways.map(NodeName::Gateway));
        let with_keys = |(node_name, keys): (NodeName, &[u8])| {
            let is_silent = node_name == worker && keys.is_empty();
            (
                node_name,
                (!is_silent).then(|| keys.iter().map(|&it| SealingKeyId([it; 4])).collect()),
            )
        };
        key_reports.chain([worker.clone()]).zip(keys).map(with_keys).collect()
    }

    #[test]
    fn a_new_key_waits_for_every_gateway_to_want_it_and_every_node_to_hold_it() {
        let old = SealingKeyId([1; 4]);
        let new = SealingKeyId([2; 4]);
        assert_eq!(
            gateways_first_key(&keys_by_node([&[2, 1], &[2, 1], &[1, 2], &[2, 1]]), old),
            None
        );
        assert_eq!(gateways_first_key(&keys_by_node([&[2, 1], &[1], &[1], &[2, 1]]), new), None);
        let wanted = keys_by_node([&[1], &[2, 1], &[2, 1], &[]]);
        assert_eq!(gateways_first_key(&wanted, old), Some(new));
        let named: Vec<_> = lacking(&wanted, new).map(NodeName::to_string).collect();
        assert_eq!(named, ["control node 1", "worker w"]);
        assert_eq!(lacking(&keys_by_node([&[2, 1], &[2, 1], &[2, 1], &[1, 2]]), new).count(), 0);
    }

    #[test]
    fn an_upgrade_names_the_nodes_whose_keys_differ() {
        assert_eq!(disagreements(&keys_by_node([&[1, 2], &[2, 1], &[1, 2], &[]])), [""; 0]);
        let faults = disagreements(&keys_by_node([&[], &[1, 3], &[1, 3], &[3]]));
        assert!(faults[0].starts_with("control node 1 has no `control.keys`"), "{faults:?}");
        assert_eq!(faults[1..], ["worker w lacks key 01010101, which gateway b has first"]);
    }
}
