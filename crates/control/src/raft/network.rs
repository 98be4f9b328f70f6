//! Sends Raft's messages to the other nodes.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forkyard_rpc::chain;
use forkyard_rpc::operator::{Detail, ask};
use forkyard_rpc::raft::Envelope;
use forkyard_rpc::raft::raft_client::RaftClient;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::RwLock;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use super::transfer::{self, SnapshotHeader};
use super::wire::{Addressed, Append, Appended, Handover, Install, RequestVote, VoteReply};
use super::{ASK_WITHIN, Addresses, Lane, Pieces, Snapshot, Types, Vote};
use crate::format::{self, Progress};
use crate::replica::Replica;

/// openraft allows an append one heartbeat interval, in which a busy disk does not always sync.
const APPEND_WAIT: Duration = Duration::from_secs(10);

/// The extra time for each MiB of a message. Without it, a large entry on a slow link would be sent
/// again for ever.
const WAIT_PER_MIB: Duration = Duration::from_secs(1);

/// How long the log is left unpurged after a snapshot was sent, so that the receiver can start on
/// the entries.
const AFTER_TRANSFER: Duration = Duration::from_secs(10);

const WARN_EVERY: Duration = Duration::from_secs(60);

/// The header in which a leader says where it is. A node with an empty folder may not know.
pub(super) const LEADER_ADDRESS: &str = "forkyard-leader";

/// Tracks the snapshots that are being sent. If the log were purged meanwhile, a node that takes
/// long to receive one would need another, for as long as the region is busy.
#[derive(Clone, Default)]
pub struct Transfers(Arc<RwLock<()>>);

impl Transfers {
    pub(super) fn are_under_way(&self) -> bool {
        self.0.try_write().is_err()
    }
}

#[derive(Clone)]
pub struct Network {
    pub addresses: Arc<Addresses>,
    pub replica: Arc<Replica>,
    pub transfers: Transfers,
}

impl Network {
    fn link(&self, to: u64, lane: Lane) -> Link {
        Link { to, lane, network: self.clone(), last_warned: Mutex::default() }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, to: u64, _: &EmptyNode) -> Link {
        self.link(to, Lane::Entries)
    }

    async fn new_heartbeat_client(&mut self, to: u64, _: &EmptyNode) -> Link {
        self.link(to, Lane::Heartbeats)
    }
}

pub struct Link {
    to: u64,
    lane: Lane,
    network: Network,
    /// When this link last logged that a snapshot was not delivered.
    last_warned: Mutex<Option<Instant>>,
}

impl Link {
    fn warn_undelivered(&self, error: &io::Error) {
        let mut last_warned = self.last_warned.lock();
        if last_warned.is_none_or(|at| at.elapsed() > WARN_EVERY) {
            *last_warned = Some(Instant::now());
            tracing::warn!(node = self.to, %error, "cannot send the catalog to a control node yet");
        }
    }

    fn channel(&self) -> io::Result<Channel> {
        let channel = self.network.addresses.channel(self.to, self.lane);
        channel.ok_or_else(|| io::Error::other("not in `peers`"))
    }

    fn envelope(&self, body: impl Serialize) -> io::Result<Envelope> {
        let cluster = self.network.replica.catalog().cluster();
        format::encode(&Addressed { to: self.to, cluster, body }).map(Envelope)
    }

    async fn call<T: DeserializeOwned, F>(
        &self,
        wait: Duration,
        body: impl Serialize,
        send: impl FnOnce(RaftClient<Channel>, Envelope) -> F,
    ) -> Result<T, Unreachable<Types>>
    where
        F: Future<Output = Result<Response<Envelope>, Status>>,
    {
        let exchange = async {
            let client = RaftClient::new(self.channel()?);
            let request = self.envelope(body)?;
            let wait = wait + WAIT_PER_MIB * (request.0.len() >> 20) as u32;
            let reply = tokio::time::timeout(wait, send(client, request)).await?;
            let reply = reply.map_err(|status| io::Error::other(chain(&status)))?;
            format::decode("a peer's reply", &reply.into_inner().0)
        };
        exchange.await.map_err(|error: io::Error| Unreachable::new(&error))
    }

    async fn send_snapshot(
        &self,
        vote: format::Vote,
        progress: Progress,
        pieces: Pieces,
        idle_timeout: Duration,
    ) -> io::Result<format::Vote> {
        let channel = self.channel()?;
        let peer = ask(channel.clone(), Detail::Brief, ASK_WITHIN).await;
        let takes_pieces = peer.map_err(io::Error::other)?.supported_level >= 2;
        let purge_guard = self.network.transfers.0.clone().read_owned().await;
        let vote = if takes_pieces {
            let header = self.envelope(SnapshotHeader { vote, progress })?;
            let reply = transfer::send(channel, header, pieces, idle_timeout).await?;
            format::decode("a peer's reply", &reply.0)?
        } else {
            let whole = tokio::task::spawn_blocking(|| format::encode(&format::gather(pieces)?));
            let install = Install { vote, progress, rows: whole.await??.into() };
            let send = |mut peer: RaftClient<_>, it| async move { peer.snapshot(it).await };
            self.call(idle_timeout, install, send).await.map_err(io::Error::other)?
        };
        tokio::spawn(async move {
            tokio::time::sleep(AFTER_TRANSFER).await;
            drop(purge_guard);
        });
        Ok(vote)
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Pieces;

    async fn append_entries(
        &mut self,
        mut request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let append = Append::take_prefix(&mut request).map_err(|error| Unreachable::new(&error))?;
        let address = self.network.addresses.of(request.vote.leader_id.node_id);
        let send = |mut peer: RaftClient<_>, message| async move {
            let mut message = Request::new(message);
            if let Some(address) = address.and_then(|address| address.parse().ok()) {
                message.metadata_mut().insert(LEADER_ADDRESS, address);
            }
            peer.append(message).await
        };
        let appended = self.call::<Appended, _>(APPEND_WAIT, append, send).await?;
        Ok(appended.into_result(&request).map_err(|error| Unreachable::new(&error))?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let send = |mut peer: RaftClient<_>, message| async move { peer.vote(message).await };
        Ok(self
            .call::<VoteReply, _>(option.hard_ttl(), RequestVote::from(request), send)
            .await?
            .into())
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let send = |mut peer: RaftClient<_>, message| async move { peer.pre_vote(message).await };
        Ok(self
            .call::<VoteReply, _>(option.hard_ttl(), RequestVote::from(request), send)
            .await?
            .into())
    }

    /// If the successor declines, an ordinary election follows.
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let send = |mut peer: RaftClient<_>, message| async move { peer.hand_over(message).await };
        Ok(Ok(self.call::<(), _>(option.hard_ttl(), Handover::from(request), send).await?))
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        Snapshot { meta, snapshot }: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let sending = self.send_snapshot(vote.into(), (&meta).into(), snapshot, option.hard_ttl());
        tokio::select! {
            vote = sending => {
                let vote = vote.map_err(|error| {
                    self.warn_undelivered(&error);
                    Unreachable::new(&error)
                });
                Ok(SnapshotResponse::new(vote?.into()))
            }
            closed = cancel => Err(closed.into()),
        }
    }
}
