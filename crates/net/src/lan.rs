//! A private network for the nodes of a development region: 10.253.0.0/24, on a bridge.
//!
//! The bridge is in a hub namespace of its own, so the host's devices, routes and firewall are
//! untouched. The `Lan` and each `Host` keep the hub alive. An address is given out only once.

mod relay;
mod uplink;
mod veth;

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};

pub use relay::relay;
use rtnetlink::LinkBridge;
use tokio::sync::Mutex;
pub use uplink::Uplink;

use crate::netlink::refused;
use crate::{Error, Namespace};

pub(crate) const BRIDGE: &str = "lan";
pub(crate) const PREFIX_LEN: u8 = 24;
/// Lower addresses are the uplink's.
const FIRST_HOST: u8 = 16;
const MAX_HOSTS: u8 = u8::MAX - FIRST_HOST;

pub(crate) const fn address(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 253, 0, last)
}

#[derive(Debug)]
pub struct Lan {
    hub: Arc<Namespace>,
    members: Mutex<Members>,
}

#[derive(Debug, Default)]
struct Members {
    /// The hosts' namespaces, in the order of their addresses.
    hosts: Vec<Weak<Namespace>>,
    has_uplink: bool,
}

/// A namespace with one address on a [`Lan`].
#[derive(Clone, Debug)]
pub struct Host {
    namespace: Arc<Namespace>,
    address: Ipv4Addr,
    _hub: Arc<Namespace>,
}

impl Host {
    pub fn namespace(&self) -> &Arc<Namespace> {
        &self.namespace
    }

    pub fn address(&self) -> Ipv4Addr {
        self.address
    }
}

impl Lan {
    pub async fn new() -> Result<Self, Error> {
        let hub = Arc::new(Namespace::create().await?);
        hub.disable_ipv6("default").await?;
        // A new bridge runs no spanning tree, so its ports forward as soon as they have a carrier.
        let netlink = hub.netlink()?;
        let request = netlink.handle().link().add(LinkBridge::new(BRIDGE).up().build());
        request.execute().await.map_err(refused(format!("create the bridge {BRIDGE}")))?;
        Ok(Self { hub, members: Mutex::default() })
    }

    /// Adds a host, which reaches the other hosts at once, and nothing else unless there is an
    /// uplink.
    pub async fn add_host(&self) -> Result<Host, Error> {
        let mut members = self.members.lock().await;
        let number = u8::try_from(members.hosts.len()).ok().filter(|number| *number < MAX_HOSTS);
        let number = number.ok_or(Error::Exhausted {
            what: "addresses of the region's network",
            limit: MAX_HOSTS.into(),
        })?;
        let port = format!("port{number}");
        let address = address(FIRST_HOST + number);
        let namespace = Arc::new(Namespace::create().await?);
        members.hosts.push(Arc::downgrade(&namespace));

        namespace.disable_ipv6("default").await?;
        // Without this setting, root may not open the sockets that carry guests' pings.
        namespace.set("ipv4/ping_group_range", "0 0").await?;
        let inside = namespace.netlink()?;
        let hub = self.hub.netlink()?;
        veth::add(&inside, &self.hub, &port).await?;
        hub.join_bridge(&port, BRIDGE).await?;
        inside.add_address(veth::INNER, address, PREFIX_LEN).await?;
        inside.set_up(veth::INNER).await?;
        if members.has_uplink {
            inside.set_default_route(uplink::GATEWAY).await?;
        }
        hub.wait_for_carrier(&port).await?;
        Ok(Host { namespace, address, _hub: self.hub.clone() })
    }

    /// Gives every host, present and future, a default route to all that the calling thread can
    /// reach except its loopback, for as long as the result is kept. Call it once.
    pub async fn uplink(&self) -> Result<Uplink, Error> {
        let mut members = self.members.lock().await;
        let uplink = Uplink::start(&self.hub).await?;
        for host in members.hosts.iter().filter_map(Weak::upgrade) {
            host.netlink()?.set_default_route(uplink::GATEWAY).await?;
        }
        members.has_uplink = true;
        Ok(uplink)
    }
}
