//! Sends Raft's messages to the other nodes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use forkyard_rpc::chain;
use forkyard_rpc::raft::Envelope;
use forkyard_rpc::raft::raft_client::RaftClient;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::wire::{Addressed, Append, Appended, Ballot, Candidacy, Handover, Install};
use super::{Addresses, Lane, Snapshot, Types, Vote};
use crate::format;
use crate::replica::Replica;

/// openraft allows an append one heartbeat interval, in which a busy disk does not always sync.
const APPEND_WAIT: Duration = Duration::from_secs(10);

/// Or a large entry on a slow link would be sent again for ever.
const WAIT_A_MIB: Duration = Duration::from_secs(1);

pub struct Network {
    pub addresses: Arc<Addresses>,
    pub replica: Arc<Replica>,
}

impl Network {
    fn link(&self, to: u64, lane: Lane) -> Link {
        Link { to, lane, addresses: self.addresses.clone(), replica: self.replica.clone() }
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
    addresses: Arc<Addresses>,
    replica: Arc<Replica>,
}

impl Link {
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
            let channel = self.addresses.channel(self.to, self.lane);
            let client =
                RaftClient::new(channel.ok_or_else(|| io::Error::other("not in `peers`"))?);
            let cluster = self.replica.catalog().cluster();
            let request = Envelope(format::encode(&Addressed { to: self.to, cluster, body })?);
            let wait = wait + WAIT_A_MIB * (request.0.len() >> 20) as u32;
            let reply = tokio::time::timeout(wait, send(client, request)).await?;
            let reply = reply.map_err(|status| io::Error::other(chain(&status)))?;
            format::decode("a peer's reply", &reply.into_inner().0)
        };
        exchange.await.map_err(|error: io::Error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let append = Append::try_from(request).map_err(|error| Unreachable::new(&error))?;
        let send = |mut peer: RaftClient<_>, message| async move { peer.append(message).await };
        Ok(self.call::<Appended, _>(APPEND_WAIT, append, send).await?.into())
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let send = |mut peer: RaftClient<_>, message| async move { peer.vote(message).await };
        Ok(self.call::<Ballot, _>(option.hard_ttl(), Candidacy::from(request), send).await?.into())
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let send = |mut peer: RaftClient<_>, message| async move { peer.pre_vote(message).await };
        Ok(self.call::<Ballot, _>(option.hard_ttl(), Candidacy::from(request), send).await?.into())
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
        let install =
            Install { vote: vote.into(), progress: (&meta).into(), rows: snapshot.into() };
        let send = |mut peer: RaftClient<_>, message| async move { peer.snapshot(message).await };
        tokio::select! {
            vote = self.call::<format::Vote, _>(option.hard_ttl(), install, send) => {
                Ok(SnapshotResponse::new(vote?.into()))
            }
            closed = cancel => Err(closed.into()),
        }
    }
}
