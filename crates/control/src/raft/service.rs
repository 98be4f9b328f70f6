//! Receives Raft's messages from the other nodes.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use forkyard_rpc::raft::{Envelope, raft_server};
use openraft::LogIdOptionExt;
use openraft::raft::{AppendEntriesRequest, VoteRequest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use super::wire::{Addressed, Append, Appended, Ballot, Candidacy, Handover, Install};
use super::{Filling, Snapshot, Types};
use crate::node::Node;
use crate::{Error, format};

type Reply = Result<Response<Envelope>, Status>;

pub struct Service {
    pub node: Arc<Node>,
    pub filling: Arc<Filling>,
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

    fn candidacy(&self, request: Request<Envelope>) -> Result<VoteRequest<Types>, Status> {
        if self.filling.is_under_way() {
            return Err(Status::unavailable("this node does not vote until it has caught up"));
        }
        Ok(self.open::<Candidacy>(request)?.into())
    }

    fn stop(&self, error: io::Error) -> Status {
        let status = Status::failed_precondition(error.to_string());
        _ = self.fatal.try_send(Error::Unreadable(error));
        status
    }
}

fn reply(body: Result<impl Serialize, impl Display>) -> Reply {
    let body = body.map_err(|error| Status::unavailable(error.to_string()))?;
    Ok(Response::new(Envelope(format::encode(&body)?)))
}

#[tonic::async_trait]
impl raft_server::Raft for Service {
    async fn append(&self, request: Request<Envelope>) -> Reply {
        let request = AppendEntriesRequest::try_from(self.open::<Append>(request)?);
        let request = request.map_err(|error| self.stop(error))?;
        let last = request.entries.last().map(|entry| entry.log_id).or(request.prev_log_id);
        let committed = request.leader_commit.index();
        let appended = self.node.raft.append_entries(request).await.map(Appended::from);
        if matches!(appended, Ok(Appended::All)) {
            self.filling.appended(last.index(), committed);
        }
        reply(appended)
    }

    async fn vote(&self, request: Request<Envelope>) -> Reply {
        let request = self.candidacy(request)?;
        reply(self.node.raft.vote(request).await.map(Ballot::from))
    }

    async fn pre_vote(&self, request: Request<Envelope>) -> Reply {
        let request = self.candidacy(request)?;
        reply(self.node.raft.pre_vote(request).await.map(Ballot::from))
    }

    async fn hand_over(&self, request: Request<Envelope>) -> Reply {
        let request = self.open::<Handover>(request)?.into();
        if self.filling.is_under_way() {
            return Err(Status::unavailable("this node does not stand until it has caught up"));
        }
        reply(self.node.raft.handle_transfer_leader(request).await.map(drop))
    }

    async fn snapshot(&self, request: Request<Envelope>) -> Reply {
        let Install { vote, progress, rows } = self.open(request)?;
        // Raft would drop the log that the snapshot replaces before it finds that out.
        let checked = tokio::task::spawn_blocking(|| format::decode_catalog(&rows).map(|_| rows));
        let rows = checked.await.map_err(io::Error::from)?.map_err(|error| self.stop(error))?;
        let snapshot = Snapshot { meta: progress.into(), snapshot: rows.into_vec() };
        let installed = self.node.raft.install_full_snapshot(vote.into(), snapshot).await;
        reply(installed.map(|response| format::Vote::from(response.vote)))
    }
}
