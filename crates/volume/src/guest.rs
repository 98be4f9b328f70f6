//! Answers one run's requests about its volumes. The guest is hostile, so control decides which
//! volumes it may reach, and the guest never names a blob.

use std::io;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use forkyard_agent_protocol::volume::{
    self, Action, Kind, MAX_READ_BYTES, MAX_REQUEST_BYTES, Reply, Request, Stat,
};
use forkyard_catalog::{Attributes, Content, FsError, Inode, Node, Rejection, VolumeChange};
use forkyard_model::limits::{MAX_BLOB_BYTES, MAX_MOUNTS};
use forkyard_model::{Blob, UnixMillis, VolumeId};
use forkyard_rpc::control::VolumeQuery;
use forkyard_rpc::{ControlError, chain};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt, stream};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use lru::LruCache;
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Take};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;

use crate::{Access, Error};

const MAX_CONNECTIONS: usize = 2 * MAX_MOUNTS;
const REQUESTS_A_SECOND: NonZeroU32 = NonZeroU32::new(2000).unwrap();
/// Each change costs a commit or two, and the whole region can make some thousands of commits a
/// second.
const CHANGES_A_SECOND: NonZeroU32 = NonZeroU32::new(200).unwrap();
const VERSIONS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// An upload that stalls for this long is ended, since it ties up a claim and some parts' worth of
/// memory.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 64 << 10;

/// Serves one guest, and never returns. Dropping the future ends the guest's connections.
pub async fn serve_guest(listener: TcpListener, access: Access) {
    let session = GuestSession {
        access,
        requests: RateLimiter::direct(Quota::per_second(REQUESTS_A_SECOND)),
        changes: RateLimiter::direct(Quota::per_second(CHANGES_A_SECOND)),
        uploads: Semaphore::new(1),
        seen: Mutex::new(LruCache::sparse(VERSIONS_REMEMBERED)),
    };
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => connections.push(session.serve_connection(stream)),
                Err(_) => sleep(Duration::from_millis(50)).await,
            },
            Some(_) = connections.next() => {}
        }
    }
}

struct GuestSession {
    access: Access,
    requests: DefaultDirectRateLimiter,
    changes: DefaultDirectRateLimiter,
    uploads: Semaphore,
    /// The file versions that the guest has been told of, so that it can go on reading a version
    /// that has been replaced.
    seen: Mutex<LruCache<(VolumeId, Inode, u64), Option<Blob>>>,
}

impl GuestSession {
    async fn serve_connection(&self, stream: TcpStream) -> io::Result<()> {
        let mut stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        loop {
            self.requests.until_ready().await;
            let mut line = Vec::new();
            (&mut stream).take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await?;
            let Request { volume, inode, action } = serde_json::from_slice(&line)?;
            let volume = volume.parse().map_err(io::Error::other)?;
            let mut body = (&mut stream).take(match action {
                Action::Write { bytes, .. } => bytes,
                _ => 0,
            });
            let (reply, data) = match action {
                _ if body.limit() > MAX_BLOB_BYTES => {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                Action::Read { version, offset, length } => {
                    let read =
                        self.read(volume, inode, version, offset, length.min(MAX_READ_BYTES)).await;
                    (
                        read.as_ref().map(|data| Reply::Data(data.len() as u32)).map_err(errno),
                        read.unwrap_or_default(),
                    )
                }
                action => {
                    let nodes = self.perform(volume, inode, action, &mut body).await;
                    let reply = |nodes: Vec<_>| {
                        Reply::Nodes(nodes.into_iter().map(|it| self.stat_of(it)).collect())
                    };
                    (nodes.map(reply).map_err(|error| errno(&error)), Bytes::new())
                }
            };
            tokio::io::copy_buf(&mut complete_body(&mut body), &mut tokio::io::sink()).await?;
            let reply = reply.unwrap_or_else(|errno| Reply::Error(errno.raw_os_error()));
            stream.write_all(&[&serde_json::to_vec(&reply)?, &b"\n"[..], &data].concat()).await?;
        }
    }

    async fn perform(
        &self,
        volume: VolumeId,
        inode: Inode,
        action: Action,
        body: &mut Take<impl AsyncBufRead + Send + Unpin>,
    ) -> Result<Vec<Node>, Error> {
        let access = &self.access;
        let change = match action {
            Action::Stat | Action::Read { .. } => {
                return Ok(vec![access.find(volume, inode, &[]).await?]);
            }
            Action::Find { name } => return Ok(vec![access.find(volume, inode, &[name]).await?]),
            Action::List { after } => {
                return access.query(volume, inode, VolumeQuery::Children { after }).await;
            }
            Action::Write { after, version, modified_ms, .. } => {
                let _permit = self.uploads.acquire().await;
                let modified_at = modified_ms.map(UnixMillis);
                self.changes.until_ready().await;
                let write = |blob| {
                    access.change(
                        volume,
                        VolumeChange::Write { inode, after, version, blob, modified_at },
                    )
                };
                return Ok(access.upload(complete_body(body), write).await?.into_iter().collect());
            }
            Action::Make { name, new, kind, attributes } => {
                let content = match kind {
                    Kind::File => Content::File(None),
                    Kind::Folder => Content::Folder,
                    Kind::Link(target) => Content::Link(target),
                };
                VolumeChange::Make {
                    inode: new,
                    parent: inode,
                    name,
                    content,
                    attributes: stored(attributes),
                    replace: false,
                }
            }
            Action::Set(attributes) => VolumeChange::Set { inode, attributes: stored(attributes) },
            Action::Move { parent, name, replace } => {
                VolumeChange::Move { inode, parent, name, replace }
            }
            Action::Remove { name, child } => {
                VolumeChange::Remove { inode: child, parent: inode, name, recursive: false }
            }
        };
        self.changes.until_ready().await;
        Ok(access.change(volume, change).await?.into_iter().collect())
    }

    async fn read(
        &self,
        volume: VolumeId,
        inode: Inode,
        version: u64,
        offset: u64,
        length: u32,
    ) -> Result<Bytes, Error> {
        let seen = || self.seen.lock().get(&(volume, inode, version)).copied();
        if seen().is_none() {
            self.stat_of(self.access.find(volume, inode, &[]).await?);
        }
        let Some(blob) = seen().ok_or(FsError::Stale)? else { return Ok(Bytes::new()) };
        let pieces =
            self.access.store.read_blob(blob, offset..offset.saturating_add(length.into()));
        let read = pieces.try_collect::<BytesMut>().await;
        if let Err(forkyard_store::Error::Missing { .. }) = read
            && !self.access.find(volume, inode, &[]).await.is_ok_and(|now| now.blob() == Some(blob))
        {
            return Err(FsError::Stale.into());
        }
        Ok(read?.freeze())
    }

    /// Describes a node for the guest, and remembers which blob its version is.
    fn stat_of(&self, node: Node) -> Stat {
        let bytes = node.bytes();
        let version = node.version();
        self.seen.lock().put((node.volume, node.inode, version), node.blob());
        let Node { inode, name, content, mode, uid, gid, modified_at, changed_at, .. } = node;
        let kind = match content {
            Content::File(_) => Kind::File,
            Content::Folder => Kind::Folder,
            Content::Link(target) => Kind::Link(target),
        };
        Stat {
            inode,
            name,
            kind,
            bytes,
            version,
            mode,
            uid,
            gid,
            modified_ms: modified_at.0,
            changed_ms: changed_at.0,
        }
    }
}

/// Wraps a request's body so that it fails if it stalls or ends early. Part of a file is then never
/// stored as all of it.
fn complete_body(
    body: &mut Take<impl AsyncBufRead + Send + Unpin>,
) -> impl AsyncBufRead + Send + Unpin {
    let pieces = stream::try_unfold(body, |body| async {
        if body.limit() == 0 {
            return Ok(None);
        }
        let piece = Bytes::copy_from_slice(timeout(STALL_TIMEOUT, body.fill_buf()).await??);
        body.consume(piece.len());
        match piece.is_empty() {
            true => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
            false => Ok(Some((piece, body))),
        }
    });
    StreamReader::new(Box::pin(pieces.fuse()))
}

fn stored(volume::Attributes { mode, uid, gid, modified_ms }: volume::Attributes) -> Attributes {
    Attributes { mode, uid, gid, modified_at: modified_ms.map(UnixMillis) }
}

fn errno(error: &Error) -> Errno {
    match error {
        Error::Control(ControlError::Rejected(Rejection::Path(fs_error))) => match fs_error {
            FsError::Missing => Errno::NOENT,
            FsError::Exists => Errno::EXIST,
            FsError::NotAFolder => Errno::NOTDIR,
            FsError::IsAFolder => Errno::ISDIR,
            FsError::NotEmpty => Errno::NOTEMPTY,
            FsError::Stale => Errno::STALE,
            FsError::TooLong => Errno::NAMETOOLONG,
            FsError::Invalid => Errno::INVAL,
        },
        Error::Control(ControlError::Rejected(Rejection::OverQuota(_))) => Errno::DQUOT,
        Error::Control(ControlError::Rejected(Rejection::NotFound(_))) => Errno::STALE,
        // The guest may be captured while it asks, and its next run asks again.
        Error::Control(_) | Error::Store(forkyard_store::Error::Source(_)) => Errno::AGAIN,
        Error::Store(error) => {
            tracing::warn!(error = chain(error), "cannot serve a volume");
            if error.is_transient() { Errno::AGAIN } else { Errno::IO }
        }
    }
}
