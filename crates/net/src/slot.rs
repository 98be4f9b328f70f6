//! The network of one run.
//!
//! ```text
//! guest ── tap0 [ the slot's namespace ] eth0 ── fy<N> [ the worker's namespace ]
//! ```
//!
//! The slot forwards nothing, so its guest talks only to sockets made inside it. A slot is never
//! reused, so no queued frame or connection passes from one guest to the next.
//!
//! The kernel's device names are the only record of what is in use: whoever makes `fy<N>` owns the
//! Nth /31, and both are free again when the device goes. After a crash a slot lasts as long as
//! its VMM or its last socket. The next worker adopts it, or steps over its name and sweeps it away.
//! Workers that share a namespace tell their devices apart by the devices' group.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use forkyard_guest::link;
use rtnetlink::LinkUnspec;
use rustix::io::Errno;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::error::{Error, cannot};
use crate::namespace::off_runtime;
use crate::netlink::refused;
use crate::{Dialer, Namespace, Netlink, veth};

pub(crate) const TAP: &str = "tap0";

/// The veth pairs' /31s fill 10.254.0.0/16.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 254, 0, 0);
const MAX_SLOTS: u32 = 1 << 15;

const PREFIX: &str = "fy";

/// A worker's group of devices is far from the small numbers that people choose, and is even. The
/// next is for those that it is deleting.
const GROUPS: u32 = 1 << 30;

/// Making a slot holds one blocking thread while it waits for others, so a large enough burst
/// would take the whole pool and never finish. The kernel does the work under one lock anyway.
const MADE_AT_ONCE: usize = 4;

/// A new namespace inherits these from the host, which may well be a router.
const ISOLATION: [(&str, &str); 4] = [
    ("forwarding", "0"),
    // Or a guest could forge a source address, and have the slot send its reply to the worker.
    ("rp_filter", "1"),
    ("accept_redirects", "0"),
    ("route_localnet", "0"),
];

/// Makes the slots of one worker.
#[derive(Clone, Debug)]
pub struct Slots {
    worker: Arc<Namespace>,
    group: u32,
    next_number: Arc<AtomicU32>,
    turns: Arc<Semaphore>,
}

impl Slots {
    /// Slots that lead to the calling thread's namespace.
    pub fn new() -> Result<Self, Error> {
        Ok(Self {
            worker: Arc::new(Namespace::current()?),
            group: GROUPS,
            next_number: Arc::default(),
            turns: Arc::new(Semaphore::new(MADE_AT_ONCE)),
        })
    }

    /// `mark` must be the same at each start of a worker, and differ between workers.
    pub fn marked(self, mark: u32) -> Self {
        Self { group: GROUPS | ((mark % GROUPS) & !1), ..self }
    }

    /// Finds the devices that earlier starts left, but for those of the slots in `adopted`, and
    /// returns the work of deleting them. Call it before any slot is made.
    pub async fn sweep(
        &self,
        adopted: &HashSet<u32>,
    ) -> Result<impl Future<Output = Result<usize, Error>> + use<>, Error> {
        let (outside, doomed) = (self.worker.netlink()?, self.group + 1);
        let mut stale = Vec::new();
        for (name, index, group) in outside.devices().await? {
            let number = name.strip_prefix(PREFIX).and_then(|number| number.parse().ok());
            let Some(number) = number.filter(|number| *number < MAX_SLOTS) else { continue };
            self.next_number.fetch_max(number + 1, Ordering::Relaxed);
            if [0, self.group, doomed].contains(&group) && !adopted.contains(&number) {
                stale.push(index);
            }
        }
        Ok(async move { outside.delete_together(&stale, doomed).await.map(|()| stale.len()) })
    }

    /// A slot that carries traffic at once. A failed or cancelled call leaves nothing behind.
    pub async fn make(&self) -> Result<Slot, Error> {
        let _turn = self.turns.acquire().await.expect("the semaphore is never closed");
        let namespace = Arc::new(Namespace::create().await?);
        for (setting, value) in ISOLATION {
            for devices in ["all", "default"] {
                namespace.set(&format!("ipv4/conf/{devices}/{setting}"), value).await?;
            }
        }
        namespace.disable_ipv6("default").await?;

        let mut slot = off_runtime(move || Slot::in_namespace(namespace))
            .await
            .map_err(cannot("create a TAP device with /dev/net/tun"))?;
        let inside = slot.namespace.netlink()?;
        link_to_guest(&inside).await?;
        slot.number = self.link_to_worker(&inside).await?;
        Ok(slot)
    }

    async fn link_to_worker(&self, inside: &Netlink) -> Result<u32, Error> {
        let (name, number) = self.claim_veth(inside).await?;
        let worker_ip = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + 2 * number);
        let slot_ip = Ipv4Addr::from_bits(worker_ip.to_bits() + 1);

        let outside = self.worker.netlink()?;
        self.worker.disable_ipv6(&name).await?;
        outside.add_address(&name, worker_ip, 31).await?;
        outside.set_up(&name).await?;
        inside.add_address(veth::INNER, slot_ip, 31).await?;
        inside.set_up(veth::INNER).await?;
        inside.set_default_route(worker_ip).await?;
        outside.wait_for_carrier(&name).await.map(|()| number)
    }

    async fn claim_veth(&self, inside: &Netlink) -> Result<(String, u32), Error> {
        for _ in 0..MAX_SLOTS {
            let number = self.next_number.fetch_add(1, Ordering::Relaxed) % MAX_SLOTS;
            let name = format!("{PREFIX}{number}");
            match veth::add_in_group(inside, &self.worker, &name, self.group).await {
                Err(error) if error.is(Errno::EXIST) => {}
                added => return added.map(|()| (name, number)),
            }
        }
        Err(Error::Exhausted { what: "network slots", limit: MAX_SLOTS })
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
    number: u32,
    /// An adopted slot's is held by its VMM alone.
    tap: Option<OwnedFd>,
    ended: CancellationToken,
    runtime: tokio::runtime::Handle,
}

impl Slot {
    fn in_namespace(namespace: Arc<Namespace>) -> std::io::Result<Self> {
        let tap = Some(namespace.run(|| forkyard_sys::tap::create(TAP))?);
        Ok(Self::over(namespace, 0, tap))
    }

    /// The slot that an earlier start of the worker made in `namespace`.
    pub fn adopt(namespace: Namespace, number: u32) -> Self {
        Self::over(namespace.into(), number, None)
    }

    fn over(namespace: Arc<Namespace>, number: u32, tap: Option<OwnedFd>) -> Self {
        let runtime = tokio::runtime::Handle::current();
        Self { namespace, number, tap, ended: CancellationToken::new(), runtime }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// For the VMM. It does not block, and its frames start with a virtio-net header.
    pub fn tap(&self) -> BorrowedFd<'_> {
        self.tap.as_ref().expect("only a new slot is given to a VMM").as_fd()
    }

    pub fn dialer(&self) -> Dialer {
        Dialer::new(Arc::downgrade(&self.namespace), self.ended.clone())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.ended.cancel();
        let (namespace, tap) = (self.namespace.clone(), self.tap.take());
        // The last close of a TAP waits for the kernel to remove the device.
        self.runtime.spawn_blocking(move || drop(tap));
        self.runtime.spawn(async move {
            if let Err(error) = unplug(&namespace).await {
                tracing::warn!(?error, "a slot's veth pair stays until its last socket closes");
            }
        });
    }
}

/// The namespace itself outlives the slot while a connection to its guest is still open.
async fn unplug(namespace: &Arc<Namespace>) -> Result<(), Error> {
    // A closed connection would hold it for minutes, saying goodbye to a guest that is gone.
    namespace.set("ipv4/tcp_orphan_retries", "1").await?;
    match namespace.netlink()?.delete(veth::INNER).await {
        // The slot was only half made.
        Err(error) if error.is(Errno::NODEV) => Ok(()),
        deleted => deleted,
    }
}
