//! The network of one run.
//!
//! ```text
//! guest ── tap0 [ the slot's namespace ] out0 ── a descriptor in the worker
//! ```
//!
//! No device leads from a slot to another namespace, so its guest and its VMM can talk only to the
//! sockets that the worker has inside it. A slot is never reused, so no queued frame or connection
//! passes from one guest to the next.
//!
//! Nothing of a slot is in the host's namespace. After a crash it lasts as long as its VMM, and the
//! next worker adopts it through that.

mod dialer;
mod divert;
mod outlet;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

pub use dialer::Dialer;
use forkyard_agent_protocol::link;
pub use outlet::Outlet;
use rtnetlink::LinkUnspec;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, cannot};
use crate::namespace::on_blocking_thread;
use crate::netlink::refused;
use crate::{Namespace, Netlink};

pub(crate) const TAP: &str = "tap0";

/// Making a slot occupies one blocking thread while it waits for others, so a large enough burst
/// would take the whole pool and never finish. The kernel does the work under one lock anyway.
const MADE_AT_ONCE: usize = 4;

/// A slot's settings under `net/ipv4`, where a new namespace inherits much from the host.
const SETTINGS: [(&str, &str); 10] = [
    ("ip_forward", "1"),
    ("conf/default/forwarding", "1"),
    // A guest cannot forge its source. The stricter of `all` and a device's own setting applies.
    ("conf/default/rp_filter", "1"),
    ("conf/all/rp_filter", "0"),
    ("conf/default/src_valid_mark", "0"),
    ("conf/all/src_valid_mark", "0"),
    ("conf/default/accept_redirects", "0"),
    ("conf/all/accept_redirects", "0"),
    ("conf/default/route_localnet", "0"),
    ("conf/all/route_localnet", "0"),
];

/// Makes the slots of one worker.
#[derive(Clone, Debug)]
pub struct Slots {
    permits: Arc<Semaphore>,
}

impl Default for Slots {
    fn default() -> Self {
        Self { permits: Arc::new(Semaphore::new(MADE_AT_ONCE)) }
    }
}

impl Slots {
    /// Makes a slot that can carry traffic at once. A failed or cancelled call leaves nothing
    /// behind.
    pub async fn make(&self) -> Result<Slot, Error> {
        let _permit = self.permits.acquire().await.expect("the semaphore is never closed");
        let namespace = Arc::new(Namespace::create().await?);
        for (setting, value) in SETTINGS {
            namespace.set(&format!("ipv4/{setting}"), value).await?;
        }
        namespace.disable_ipv6("default").await?;

        let mut slot = on_blocking_thread(move || Slot::in_namespace(namespace))
            .await
            .map_err(cannot("create a TAP device with /dev/net/tun"))?;
        let inside = slot.namespace.netlink()?;
        link_to_guest(&inside).await?;
        slot.outlet = Some(Outlet::build(&slot.namespace, &inside).await?);
        Ok(slot)
    }
}

/// The TAP has had its carrier since its descriptor was opened, so it works the moment it is up.
async fn link_to_guest(inside: &Netlink) -> Result<(), Error> {
    let tap = LinkUnspec::new_with_name(TAP).address(link::HOST_MAC.to_vec()).up().build();
    inside.handle().link().set(tap).execute().await.map_err(refused(format!("bring {TAP} up")))?;
    inside.add_address(TAP, link::HOST_IP, link::PREFIX_LEN).await?;
    let neighbour =
        inside.handle().neighbours().add(inside.index(TAP).await?, link::GUEST_IP.into());
    let pinned = neighbour.link_layer_address(&link::GUEST_MAC).execute().await;
    pinned.map_err(refused("pin the guest's MAC address".to_owned()))
}

/// One run's network. Dropping it takes its devices away in the background.
#[derive(Debug)]
pub struct Slot {
    namespace: Arc<Namespace>,
    /// The TAP, until it is given to a VMM. An adopted slot has none, because only its VMM has the
    /// TAP open.
    tap: Option<OwnedFd>,
    outlet: Option<Outlet>,
    ended: CancellationToken,
    runtime: tokio::runtime::Handle,
}

impl Slot {
    fn in_namespace(namespace: Arc<Namespace>) -> std::io::Result<Self> {
        let tap = Some(namespace.run(|| forkyard_sys::tap::create(TAP))?);
        Ok(Self::over(namespace, tap))
    }

    /// The slot that an earlier start of the worker made in `namespace`.
    pub fn adopt(namespace: Namespace) -> Self {
        Self::over(namespace.into(), None)
    }

    fn over(namespace: Arc<Namespace>, tap: Option<OwnedFd>) -> Self {
        let runtime = tokio::runtime::Handle::current();
        Self { namespace, tap, outlet: None, ended: CancellationToken::new(), runtime }
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The TAP for the VMM. It does not block, and its frames start with a virtio-net header.
    pub fn tap(&self) -> BorrowedFd<'_> {
        self.tap.as_ref().expect("only a new slot is given to a VMM").as_fd()
    }

    /// Gives up the TAP, so that the VMM has the only copy.
    pub fn take_tap(&mut self) -> OwnedFd {
        self.tap.take().expect("only a new slot is given to a VMM")
    }

    /// Listens at the host's end of the guest's link, where only the guest can connect.
    pub fn listen(&self, port: u16) -> std::io::Result<tokio::net::TcpListener> {
        self.namespace.listen((link::HOST_IP, port).into())
    }

    pub fn dialer(&self) -> Dialer {
        Dialer::new(Arc::downgrade(&self.namespace), self.ended.clone())
    }

    /// The slot's outlet, of which there is one at a time. A new slot's is ready. Otherwise this
    /// retries until one can be opened, since a guest with no egress is better than a lost guest.
    pub fn outlet(&mut self) -> impl Future<Output = Outlet> + use<> {
        let ready = self.outlet.take();
        let namespace = self.namespace.clone();
        async move {
            match ready {
                Some(outlet) => outlet,
                None => Outlet::reopen(&namespace).await,
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.ended.cancel();
        let namespace = self.namespace.clone();
        let tap = self.tap.take();
        // The last close of a TAP waits for the kernel to remove the device.
        self.runtime.spawn_blocking(move || drop(tap));
        // A closed connection would keep the namespace alive for minutes, retransmitting to a guest
        // that has gone.
        self.runtime.spawn(async move { namespace.set("ipv4/tcp_orphan_retries", "1").await });
    }
}
