//! A three-node etcd on loopback, with its default settings, under which it syncs every entry.

use std::path::Path;

use anyhow::Result;
use prost::Message;
use tokio::process::{Child, Command};
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic_prost::ProstCodec;

use crate::controls::{eventually, free_addresses, spawn};

/// About the size of a placement's log entry.
const VALUE_BYTES: usize = 256;

pub struct Etcd {
    leader: Channel,
    _nodes: Vec<Child>,
}

// These messages have only the fields of etcd's API that this client writes or reads.
#[derive(Message)]
struct Put {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = "1")]
    header: Option<ResponseHeader>,
    #[prost(uint64, tag = "4")]
    leader: u64,
}

#[derive(Message)]
struct ResponseHeader {
    #[prost(uint64, tag = "2")]
    member: u64,
}

impl Etcd {
    pub async fn start(dir: &Path) -> Result<Self> {
        let addresses = free_addresses(6)?;
        let (clients, peers) = addresses.split_at(3);
        let member = |(node, peer)| format!("etcd-{node}=http://{peer}");
        let members = peers.iter().enumerate().map(member).collect::<Vec<_>>().join(",");
        let mut nodes = Vec::new();
        for (node, (client, peer)) in clients.iter().zip(peers).enumerate() {
            let mut command = Command::new("etcd");
            command.current_dir(dir).args([
                format!("--name=etcd-{node}"),
                format!("--initial-cluster={members}"),
                format!("--listen-client-urls=http://{client}"),
                format!("--advertise-client-urls=http://{client}"),
                format!("--listen-peer-urls=http://{peer}"),
                format!("--initial-advertise-peer-urls=http://{peer}"),
            ]);
            nodes.push(spawn(&mut command, &dir.join(format!("etcd-{node}.log")))?);
        }
        // Puts go straight to the leader, as Forkyard's requests do. A follower would add a hop.
        let leader = eventually("etcd's leader", async || {
            for client in clients {
                let channel = Channel::from_shared(format!("http://{client}")).ok()?.connect_lazy();
                let path = "/etcdserverpb.Maintenance/Status";
                let StatusResponse { header, leader } = call(&channel, path, ()).await.ok()?;
                if header?.member == leader {
                    return Some(channel);
                }
            }
            None
        });
        Ok(Self { leader: leader.await?, _nodes: nodes })
    }

    /// Commits a value under a new key.
    pub async fn put(&self) -> Result<()> {
        let put = Put { key: rand::random::<[u8; 20]>().into(), value: vec![1; VALUE_BYTES] };
        call(&self.leader, "/etcdserverpb.KV/Put", put).await
    }
}

async fn call<T: Message + Default + 'static>(
    channel: &Channel,
    path: &'static str,
    request: impl Message + 'static,
) -> Result<T> {
    let mut client = Grpc::new(channel.clone());
    client.ready().await?;
    let request = tonic::Request::new(request);
    Ok(client.unary(request, path.parse()?, ProstCodec::default()).await?.into_inner())
}
