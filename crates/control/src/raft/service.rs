//! Receives Raft's messages from the other nodes.

use std::fmt::Display;
use std::io;
use std::iter::{once, once_with};
use std::sync::Arc;

use forkyard_catalog::Row;
use forkyard_rpc::raft::{Envelope, raft_server};
use openraft::LogIdOptionExt;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::{AppendEntriesRequest, VoteRequest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status, Streaming};

use super::network::LEADER_ADDRESS;
use super::transfer::{self, SnapshotHeader};
use super::wire::{Addressed, Append, Appended, Handover, Install, RequestVote, VoteReply};
use super::{Addresses, Filling, Raft, Snapshot, Types, Vote};
use crate::replica::Replica;
use crate::{Error, format};

type Reply = Result<Response<Envelope>, Status>;

pub struct Service {
    pub raft: Raft,
    pub replica: Arc<Replica>,
    pub addresses: Arc<Addresses>,
    pub filling: Arc<Filling>,
    /// An error sent here stops the node. A node that skipped an entry would go on with a catalog
    /// that differs from the others'.
    pub fatal: mpsc::Sender<Error>,
}

impl Service {
    fn open<T: DeserializeOwned>(&self, message: &Envelope) -> Result<T, Status> {
        let Addressed { to, cluster, body } = format::decode("a peer's message", &message.0)
            .map_err(|error| Status::invalid_argument(error.to_string()))?;
        let id = *self.raft.node_id();
        let mistake = match (self.replica.catalog().cluster(), cluster) {
            _ if to != id => format!("node {id}, not {to}"),
            (Some(ours), Some(theirs)) if ours != theirs => format!("cluster {ours}, not {theirs}"),
            (None, Some(_)) => {
                self.filling.hear_of_a_region();
                return Ok(body);
            }
            _ => return Ok(body),
        };
        Err(Status::failed_precondition(format!("this address is {mistake}; correct `peers`")))
    }

    fn vote_request(&self, message: &Envelope) -> Result<VoteRequest<Types>, Status> {
        let vote_request = self.open::<RequestVote>(message)?;
        if self.filling.is_under_way() {
            return Err(Status::unavailable("this node does not vote until it has caught up"));
        }
        let own_vote = self.raft.server_metrics().borrow_watched().vote;
        Ok(vote_request.into_request(own_vote))
    }

    async fn check_leader(&self, vote: Vote, address: Option<&str>) -> Result<(), Status> {
        let checked = self.filling.check_leader(vote, address, &self.addresses).await;
        checked.map_err(Status::unavailable)
    }

    async fn install(
        &self,
        SnapshotHeader { vote, progress }: SnapshotHeader,
        pieces: impl Iterator<Item = io::Result<Vec<Row>>> + Send + 'static,
    ) -> Reply {
        // The rows are decoded first, because Raft would drop the log that the snapshot replaces
        // before it found the snapshot unreadable.
        let rows = tokio::task::spawn_blocking(|| format::gather(pieces)).await;
        let rows = rows.map_err(io::Error::from)?.map_err(|error| self.stop(error))?;
        let snapshot = Snapshot { meta: progress.into(), snapshot: Box::new(once(Ok(rows))) };
        let installed = self.raft.install_full_snapshot(vote.into(), snapshot).await;
        reply(installed.map(|response| format::Vote::from(response.vote)))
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
    async fn append(&self, message: Request<Envelope>) -> Reply {
        let request = AppendEntriesRequest::try_from(self.open::<Append>(message.get_ref())?);
        let request = request.map_err(|error| self.stop(error))?;
        let vote = request.vote;
        let last = request.last_log_id();
        let committed = request.leader_commit;
        let address = message.metadata().get(LEADER_ADDRESS).and_then(|it| it.to_str().ok());
        self.check_leader(vote, address).await?;
        let appended = self.raft.append_entries(request).await;
        if matches!(appended, Ok(Ok(_))) {
            self.filling.appended(vote, last.index(), committed).await?;
        }
        reply(appended.map(Appended::from))
    }

    async fn vote(&self, request: Request<Envelope>) -> Reply {
        let request = self.vote_request(request.get_ref())?;
        reply(self.raft.vote(request).await.map(VoteReply::from))
    }

    async fn pre_vote(&self, request: Request<Envelope>) -> Reply {
        let request = self.vote_request(request.get_ref())?;
        reply(self.raft.pre_vote(request).await.map(VoteReply::from))
    }

    async fn hand_over(&self, request: Request<Envelope>) -> Reply {
        let request = self.open::<Handover>(request.get_ref())?.into();
        if self.filling.is_under_way() {
            return Err(Status::unavailable("this node does not stand until it has caught up"));
        }
        reply(self.raft.handle_transfer_leader(request).await.map(drop))
    }

    /// Receives a whole snapshot in one message, as a node of the first release sends it.
    async fn snapshot(&self, request: Request<Envelope>) -> Reply {
        let Install { vote, progress, rows } = self.open(&request.into_inner())?;
        self.check_leader(vote.into(), None).await?;
        let rows = once_with(move || format::decode("Raft's snapshot", &rows));
        self.install(SnapshotHeader { vote, progress }, rows).await
    }

    async fn snapshot_stream(&self, request: Request<Streaming<Envelope>>) -> Reply {
        let mut messages = request.into_inner();
        let first = messages.message().await?;
        let header: SnapshotHeader =
            self.open(&first.ok_or_else(|| Status::aborted("it is empty"))?)?;
        self.check_leader(header.vote.into(), None).await?;
        let frames = transfer::receive(&mut messages).await?;
        self.install(header, frames.into_iter().map(|frame| format::decompress(&frame))).await
    }
}
