//! Receives Raft's messages from the other nodes.

use std::fmt::Display;
use std::sync::Arc;

use forkyard_rpc::raft::{Envelope, raft_server};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use super::Snapshot;
use super::wire::{Addressed, Append, Appended, Ballot, Candidacy, Install};
use crate::node::Node;
use crate::{Error, format};

type Reply = Result<Response<Envelope>, Status>;

pub struct Service {
    pub node: Arc<Node>,
    /// Stops the node. One that skipped an entry would go on with a catalog of its own.
    pub fatal: mpsc::Sender<Error>,
}

impl Service {
    fn open<T: DeserializeOwned>(&self, request: Request<Envelope>) -> Result<T, Status> {
        let Addressed { to, cluster, body } =
            format::decode("a peer's message", &request.into_inner().0)
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let id = *self.node.raft.node_id();
        let mistake = match (self.node.replica.catalog().cluster(), cluster) {
            _ if to != id => format!("node {id}, not {to}"),
            (Some(ours), Some(theirs)) if ours != theirs => format!("cluster {ours}, not {theirs}"),
            _ => return Ok(body),
        };
        Err(Status::failed_precondition(format!("this address is {mistake}; correct `peers`")))
    }
}

fn reply(body: Result<impl Serialize, impl Display>) -> Reply {
    let body = body.map_err(|error| Status::unavailable(error.to_string()))?;
    Ok(Response::new(Envelope(format::encode(&body)?)))
}

#[tonic::async_trait]
impl raft_server::Raft for Service {
    async fn append(&self, request: Request<Envelope>) -> Reply {
        let request = self.open::<Append>(request)?.try_into().map_err(|error| {
            let status = Status::failed_precondition(format!("{error}"));
            _ = self.fatal.try_send(Error::Unreadable(error));
            status
        })?;
        reply(self.node.raft.append_entries(request).await.map(Appended::from))
    }

    async fn vote(&self, request: Request<Envelope>) -> Reply {
        let request = self.open::<Candidacy>(request)?.into();
        reply(self.node.raft.vote(request).await.map(Ballot::from))
    }

    async fn pre_vote(&self, request: Request<Envelope>) -> Reply {
        let request = self.open::<Candidacy>(request)?.into();
        reply(self.node.raft.pre_vote(request).await.map(Ballot::from))
    }

    async fn snapshot(&self, request: Request<Envelope>) -> Reply {
        let Install { vote, progress, rows } = self.open(request)?;
        let snapshot = Snapshot { meta: progress.into(), snapshot: rows.into_vec() };
        let installed = self.node.raft.install_full_snapshot(vote.into(), snapshot).await;
        reply(installed.map(|response| format::Vote::from(response.vote)))
    }
}
