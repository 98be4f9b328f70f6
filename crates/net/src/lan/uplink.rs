//! The connection from a [`Lan`](crate::Lan) to the outside.
//!
//! slirp4netns turns the frames on a bridge port into ordinary sockets of the host, so the host
//! needs no forwarding and no NAT rule.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Stdio;
use std::time::Duration;

use rustix::io::Errno;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::error::{Error, cannot};
use crate::{Namespace, lan};

// slirp4netns fixes these places in its network.
pub(crate) const GATEWAY: Ipv4Addr = lan::address(2);
const DNS: Ipv4Addr = lan::address(3);

const PORT: &str = "uplink";
const START_DEADLINE: Duration = Duration::from_secs(30);

/// Dropping this value closes the uplink.
#[derive(Debug)]
pub struct Uplink {
    _slirp: Child,
}

impl Uplink {
    /// A DNS server for the hosts, which forwards to the host's resolver.
    pub fn dns(&self) -> Ipv4Addr {
        DNS
    }

    fn running(mut slirp: Child) -> Self {
        // Left unread, a full pipe would stop all traffic.
        if let Some(stderr) = slirp.stderr.take() {
            tokio::spawn(async move {
                let mut lines = BufReader::new(stderr).split(b'\n');
                while let Ok(Some(line)) = lines.next_segment().await {
                    tracing::debug!("slirp4netns: {}", String::from_utf8_lossy(&line));
                }
            });
        }
        Self { _slirp: slirp }
    }

    pub(crate) async fn start(hub: &Namespace) -> Result<Self, Error> {
        let mut slirp = spawn(hub)?;
        let netlink = hub.netlink()?;
        let attach = async {
            while slirp.try_wait().map_err(cannot("watch slirp4netns"))?.is_none() {
                match netlink.join_bridge(PORT, lan::BRIDGE).await {
                    Err(error) if error.is(Errno::NODEV) => {}
                    joined => return joined.map(|()| Self::running(slirp)),
                }
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            let ended = slirp.wait_with_output().await.map_err(cannot("watch slirp4netns"))?;
            let output = String::from_utf8_lossy(&ended.stderr).trim().to_owned();
            Err(Error::SlirpEnded { output })
        };
        tokio::time::timeout(START_DEADLINE, attach)
            .await
            .map_err(|late| cannot("attach slirp4netns")(late.into()))?
    }
}

fn spawn(hub: &Namespace) -> Result<Child, Error> {
    Command::new("slirp4netns")
        .arg(format!("--cidr={}/{}", lan::address(0), lan::PREFIX_LEN))
        .args(["--disable-host-loopback", "--netns-type=path"])
        // slirp4netns ends when its input closes, and so with this process, however that dies.
        .arg("--exit-fd=0")
        .arg(format!("/proc/{}/fd/{}", std::process::id(), hub.as_fd().as_raw_fd()))
        .arg(PORT)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::MissingSlirp,
            _ => cannot("start slirp4netns")(error),
        })
}
