//! Requests to one namespace's devices, addresses and routes.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use futures::TryStreamExt;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage, State};
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::Namespace;
use crate::error::{Error, cannot};

const CARRIER_DEADLINE: Duration = Duration::from_secs(30);

/// A netlink connection. It takes up a blocking thread and keeps its namespace alive, so keep it
/// only for the work at hand.
pub struct Netlink {
    handle: Handle,
    _open: DropGuard,
}

impl Netlink {
    pub(crate) fn open(namespace: &Namespace) -> io::Result<Self> {
        let (connection, handle, _) = namespace.run(rtnetlink::new_connection)?;
        let closed = CancellationToken::new();
        let open = closed.clone().drop_guard();
        // The kernel carries out a request inside `send`, even on a socket that does not block.
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || {
            runtime.block_on(closed.run_until_cancelled(connection))
        });
        Ok(Self { handle, _open: open })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    async fn link(&self, name: &str) -> Result<LinkMessage, Error> {
        let found = self.handle.link().get().match_name(name).execute().try_next().await;
        found
            .and_then(|link| link.ok_or(rtnetlink::Error::RequestFailed))
            .map_err(refused(format!("find the device {name}")))
    }

    pub async fn index(&self, name: &str) -> Result<u32, Error> {
        Ok(self.link(name).await?.header.index)
    }

    pub async fn set_up(&self, name: &str) -> Result<(), Error> {
        let request = self.handle.link().set(LinkUnspec::new_with_name(name).up().build());
        request.execute().await.map_err(refused(format!("bring {name} up")))
    }

    pub async fn add_address(&self, name: &str, ip: Ipv4Addr, prefix_len: u8) -> Result<(), Error> {
        let request = self.handle.address().add(self.index(name).await?, ip.into(), prefix_len);
        request.execute().await.map_err(refused(format!("give {name} the address {ip}")))
    }

    /// The IPv4 addresses of all the namespace's devices.
    pub async fn addresses(&self) -> Result<Vec<Ipv4Addr>, Error> {
        let all = self.handle.address().get().execute().try_collect::<Vec<_>>().await;
        let all = all.map_err(refused("list this machine's addresses".to_owned()))?;
        let local = |attribute| match attribute {
            AddressAttribute::Local(IpAddr::V4(address)) => Some(address),
            _ => None,
        };
        Ok(all.into_iter().flat_map(|address| address.attributes).filter_map(local).collect())
    }

    pub async fn set_default_route(&self, gateway: Ipv4Addr) -> Result<(), Error> {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().gateway(gateway).build();
        let request = self.handle.route().add(route).replace();
        request.execute().await.map_err(refused(format!("add a default route by {gateway}")))
    }

    pub(crate) async fn join_bridge(&self, name: &str, bridge: &str) -> Result<(), Error> {
        let port = LinkUnspec::new_with_name(name).controller(self.index(bridge).await?).up();
        let request = self.handle.link().set(port.build());
        request.execute().await.map_err(refused(format!("add {name} to {bridge}")))
    }

    /// The kernel acts on a new carrier in the background, and drops frames until it has. A lost
    /// first ARP request or SYN would cost a second.
    pub(crate) async fn wait_for_carrier(&self, name: &str) -> Result<(), Error> {
        let wait = async {
            while !self.link(name).await?.attributes.contains(&LinkAttribute::OperState(State::Up))
            {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        tokio::time::timeout(CARRIER_DEADLINE, wait)
            .await
            .map_err(|late| cannot(format!("get a carrier on {name}"))(late.into()))?
    }
}

pub(crate) fn refused(action: String) -> impl FnOnce(rtnetlink::Error) -> Error {
    move |error| {
        cannot(action)(match error {
            rtnetlink::Error::NetlinkError(message) => message.to_io(),
            other => io::Error::other(other),
        })
    }
}
