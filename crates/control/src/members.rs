//! The `Operator` service: who the control nodes are, and changes to that.
//!
//! Raft's membership says who is a member. Before the first change of members, the address of each
//! is recorded in the catalog, which also remembers the ids of removed nodes. A change takes
//! several commits, and asking for it again finishes one that was cut short.

mod changes;
mod founding;
mod gateways;
mod monitor;
mod readiness;
mod status;
mod upgrade;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use forkyard_rpc::control::Answer;
use forkyard_rpc::operator::*;
use forkyard_rpc::{Health, actor};
use futures::future::join_all;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use crate::Config;
use crate::context::RequestContext;
use crate::node::Node;
use crate::raft::{ASK_WITHIN, Filling, Lane};
use crate::raft_types::Membership;
pub use founding::until_all_founders_vote;

pub struct OperatorService {
    node: Arc<Node>,
    filling: Arc<Filling>,
    store: Option<String>,
    metrics: Option<SocketAddr>,
    gateways: gateways::Gateways,
    leader_progress: parking_lot::Mutex<Option<readiness::LeaderProgress>>,
    /// Locked from a change's checks to its last commit.
    changing: Mutex<()>,
    /// The last digest of the catalog. It stays locked while the next is computed.
    digest: Mutex<Option<Digest>>,
}

impl OperatorService {
    pub fn new(
        config: &Config,
        node: Arc<Node>,
        filling: Arc<Filling>,
        health: &Health,
    ) -> Arc<Self> {
        let operator = Arc::new(Self {
            node,
            filling,
            store: config.store.clone().map(Into::into),
            metrics: health.metrics,
            gateways: Default::default(),
            leader_progress: Default::default(),
            changing: Default::default(),
            digest: Default::default(),
        });
        let probed = operator.clone();
        health.set_probe(move || std::future::ready(probed.readiness()));
        operator
    }

    fn id(&self) -> NodeId {
        *self.node.raft.node_id()
    }

    fn membership(&self) -> Membership {
        self.node.membership()
    }

    /// Returns a member's report, or why there is none.
    async fn report_of(&self, id: NodeId) -> Result<Report, String> {
        if id == self.id() {
            return Ok(self.brief_report());
        }
        report_of(&self.node, id).await
    }

    async fn member_reports(&self) -> BTreeMap<NodeId, Result<Report, String>> {
        let ids: Vec<_> = self.membership().nodes().map(|(id, _)| *id).collect();
        let reports = join_all(ids.iter().map(|id| self.report_of(*id))).await;
        ids.into_iter().zip(reports).collect()
    }
}

/// Asks another node for its report, and returns why if there is none.
async fn report_of(node: &Node, id: NodeId) -> Result<Report, String> {
    let channel = node.addresses.channel(id, Lane::Heartbeats).ok_or("no address")?;
    let report = ask(channel, Detail::Brief, ASK_WITHIN).await?;
    let clusters = report.cluster.zip(node.replica.catalog().cluster());
    match report.id == id && clusters.is_none_or(|(theirs, ours)| theirs == ours) {
        true => Ok(report),
        false => Err("another node has its address".to_owned()),
    }
}

/// A change of members or of the format level is audited, but not traced.
fn context_of<T>(request: &Request<T>) -> Result<RequestContext, Status> {
    Ok(RequestContext { actor: actor::of(request)?, trace: None })
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl operator_server::Operator for OperatorService {
    async fn report(&self, request: Request<Detail>) -> Reply<Report> {
        let digest = match request.get_ref() {
            Detail::Brief => return Ok(Response::new(self.brief_report())),
            _ if forkyard_rpc::calling_worker(&request).is_some() => {
                return Err(Status::permission_denied("a worker gets only a brief report"));
            }
            Detail::Nodes => None,
            Detail::Full => self.take_digest().await,
        };
        let workers = self.workers();
        let gateways = self.gateways.known(Instant::now());
        Ok(Response::new(Report { digest, workers, gateways, ..self.brief_report() }))
    }

    async fn announce(&self, gateway: Request<Gateway>) -> Reply<()> {
        self.gateways.heard(gateway.into_inner(), Instant::now());
        Ok(Response::new(()))
    }

    async fn members(&self, known: Request<Members>) -> Reply<Answer<Option<Members>>> {
        Ok(Response::new(self.wait_for_other_members(known.into_inner()).await))
    }

    async fn add_control(&self, request: Request<Add>) -> Reply<Answer<Added>> {
        let context = context_of(&request)?;
        Ok(Response::new(self.add_node(&context, request.into_inner()).await))
    }

    async fn remove_control(&self, id: Request<NodeId>) -> Reply<Answer<Removed>> {
        let context = context_of(&id)?;
        Ok(Response::new(self.remove_node(&context, id.into_inner()).await))
    }

    async fn upgrade(&self, request: Request<()>) -> Reply<Answer<Upgraded>> {
        Ok(Response::new(self.raise_level(&context_of(&request)?).await))
    }
}
