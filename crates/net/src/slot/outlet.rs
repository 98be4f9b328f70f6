//! The point at which a worker receives all that a guest sends to the outside. With no worker, that
//! traffic goes nowhere.
//!
//! The slot's default route is a TUN device. Of a TCP connection only the first segment goes there.
//! If the worker writes that back, the slot's kernel makes the connection to the worker's listener,
//! under the address that the guest asked for. So a guest's `connect` waits for the worker's verdict,
//! and the kernel does all the rest of TCP.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::packet_route::rule::RuleAction;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, TcpStream};

use super::divert;
use crate::error::{Error, cannot};
use crate::namespace::{BACKLOG, on_blocking_thread};
use crate::netlink::refused;
use crate::{Namespace, Netlink};

const TUN: &str = "out0";
/// A privileged port, which a VMM cannot take while its worker is away.
const LISTENER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1);
/// The mark of a diverted packet, and the routing table in which every address is the slot's own.
const DIVERTED: u32 = 1;
/// This buffer is enough for so short a link. Otherwise each connection's would grow to megabytes.
const RECEIVE_BUFFER_BYTES: u32 = 128 << 10;
const REOPEN_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Outlet {
    /// This is `None` only while the outlet is being dropped.
    tun: Option<AsyncFd<OwnedFd>>,
    listener: TcpListener,
    runtime: tokio::runtime::Handle,
}

impl Outlet {
    /// No packet that [`Outlet::receive`] gives is longer.
    pub const MTU: usize = 1500;

    pub(crate) async fn build(namespace: &Arc<Namespace>, inside: &Netlink) -> Result<Self, Error> {
        let outlet = Self::open(namespace).await?;
        // What the worker writes back has the guest's address, whose route is another device.
        namespace.set(&format!("ipv4/conf/{TUN}/rp_filter"), "0").await?;
        inside.set_up(TUN).await?;

        let by = |device| RouteMessageBuilder::<Ipv4Addr>::new().output_interface(device);
        let out = by(inside.index(TUN).await?).scope(RouteScope::Link);
        let here = by(inside.index("lo").await?).scope(RouteScope::Host).kind(RouteType::Local);
        for route in [out, here.table_id(DIVERTED)] {
            let added = inside.handle().route().add(route.build()).execute().await;
            added.map_err(refused("add a slot's routes".to_owned()))?;
        }
        let rule = inside.handle().rule().add().v4().fw_mark(DIVERTED).table_id(DIVERTED);
        let added = rule.action(RuleAction::ToTable).execute().await;
        added.map_err(refused("add a slot's routing rule".to_owned()))?;

        let namespace = namespace.clone();
        on_blocking_thread(move || namespace.run(|| divert::install(LISTENER, DIVERTED)))
            .await
            .map_err(cannot(
                "add a slot's rules, which need the modules nf_tables and nft_tproxy",
            ))?;
        Ok(outlet)
    }

    pub(crate) async fn reopen(namespace: &Arc<Namespace>) -> Self {
        loop {
            match Self::open(namespace).await {
                Ok(outlet) => return outlet,
                Err(error) => tracing::warn!(?error, "a guest has no way out for now"),
            }
            tokio::time::sleep(REOPEN_EVERY).await;
        }
    }

    async fn open(namespace: &Arc<Namespace>) -> Result<Self, Error> {
        let namespace = namespace.clone();
        let open = move || {
            let socket = namespace.socket_for(LISTENER.into())?;
            SockRef::from(&socket).set_ip_transparent_v4(true)?;
            socket.set_reuseaddr(true)?;
            socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
            socket.bind(SocketAddr::V4(LISTENER))?;
            let listener = socket.listen(BACKLOG)?;
            let tun = namespace.run(|| forkyard_sys::tap::attach_tun(TUN))?;
            let tun = forkyard_sys::guest::register(tun, Interest::READABLE)?;
            Ok(Self { tun: Some(tun), listener, runtime: tokio::runtime::Handle::current() })
        };
        on_blocking_thread(open).await.map_err(cannot("open a slot's outlet"))
    }

    fn tun(&self) -> &AsyncFd<OwnedFd> {
        self.tun.as_ref().expect("it has not been dropped")
    }

    /// The next IPv4 packet for the outside. Fragments come whole and in order. Safe to cancel.
    pub async fn receive(&self, packet: &mut [u8; Self::MTU]) -> io::Result<usize> {
        let read = |tun: &OwnedFd| Ok(rustix::io::read(tun, &mut packet[..])?);
        self.tun().async_io(Interest::READABLE, read).await
    }

    /// Gives the slot an IPv4 packet: one for the guest, or the first segment of a connection that
    /// is to be accepted. Like any packet, it may be lost.
    pub fn send(&self, packet: &[u8]) {
        _ = rustix::io::write(self.tun().get_ref(), packet);
    }

    /// A connection whose local address is the one that the guest asked for. The VMM can connect
    /// too, so take only those that are expected. Safe to cancel.
    pub async fn accept(&self) -> io::Result<TcpStream> {
        Ok(self.listener.accept().await?.0)
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        let tun = self.tun.take();
        // Closing the TUN takes the kernel's lock on network devices.
        self.runtime.spawn_blocking(move || drop(tun));
    }
}
