//! Sends Raft's snapshot to another node as a stream of compressed pieces, and receives one.
//!
//! The receiver keeps what it has in the call's own memory, so a stream that breaks leaves nothing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forkyard_rpc::raft::Envelope;
use forkyard_rpc::raft::raft_client::RaftClient;
use futures::stream;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tonic::Streaming;
use tonic::transport::Channel;

use super::Pieces;
use crate::format::{self, Progress, Vote};

/// The first message of the stream. The receiver answers the whole stream with its vote.
#[derive(Serialize, Deserialize)]
pub struct SnapshotHeader {
    pub vote: Vote,
    pub progress: Progress,
}

/// Each message of the stream after the first.
#[derive(Serialize, Deserialize)]
pub enum Part {
    Piece(ByteBuf),
    /// Marks the end, since a stream whose sender gives up can look as if it had ended.
    End,
}

/// Streams a snapshot to a peer. Gives up if the peer neither takes a piece nor answers for
/// `idle_timeout`.
pub async fn send(
    channel: Channel,
    header: Envelope,
    pieces: Pieces,
    idle_timeout: Duration,
) -> io::Result<Envelope> {
    let (queue, mut queued) = mpsc::channel(1);
    let sent = Arc::new(AtomicU64::new(0));
    let counted = sent.clone();
    let reading = spawn_blocking(move || -> io::Result<()> {
        let push = |message| {
            counted.fetch_add(1, Ordering::Relaxed);
            queue.blocking_send(message).map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe))
        };
        push(header)?;
        for rows in pieces {
            // A file of version 1 is read as one piece.
            for piece in format::pieces(rows?) {
                push(Envelope(format::encode(&Part::Piece(format::compress(&piece)?.into()))?))?;
            }
        }
        push(Envelope(format::encode(&Part::End)?))
    });
    let mut peer = RaftClient::new(channel);
    let call = peer.snapshot_stream(stream::poll_fn(move |context| queued.poll_recv(context)));
    let mut call = std::pin::pin!(call);
    let reply = loop {
        let before = sent.load(Ordering::Relaxed);
        match tokio::time::timeout(idle_timeout, &mut call).await {
            Err(_) if sent.load(Ordering::Relaxed) > before => {}
            outcome => break outcome?,
        }
    };
    match reply {
        Ok(reply) => Ok(reply.into_inner()),
        Err(status) => {
            if reading.is_finished()
                && let Err(error) = reading.await?
                && error.kind() != io::ErrorKind::BrokenPipe
            {
                return Err(error);
            }
            Err(io::Error::other(forkyard_rpc::chain(&status)))
        }
    }
}

/// Receives the compressed pieces that follow the header.
pub async fn receive(messages: &mut Streaming<Envelope>) -> Result<Vec<ByteBuf>, tonic::Status> {
    let mut frames = Vec::new();
    while let Some(Envelope(message)) = messages.message().await? {
        match format::decode("a peer's message", &message)? {
            Part::Piece(frame) => frames.push(frame),
            Part::End => return Ok(frames),
        }
    }
    Err(tonic::Status::aborted("the snapshot was cut short"))
}
