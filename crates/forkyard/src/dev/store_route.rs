//! How workers reach the store from inside their namespaces.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use forkyard_store::Location;
use url::{Host, Url};

use super::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreRoute {
    /// A folder needs no network.
    Files,
    /// Each worker has the server at the same loopback address as the host does.
    Relay(SocketAddr),
    Uplink,
}

impl StoreRoute {
    pub fn to(store: &Location, offline: bool) -> Result<Self, Error> {
        if store.is_folder() {
            return Ok(Self::Files);
        }
        match store.endpoint().as_ref().and_then(on_loopback) {
            Some(address) => Ok(Self::Relay(address)),
            None if offline => Err(Error::OfflineStore(store.to_string())),
            None => Ok(Self::Uplink),
        }
    }
}

pub fn on_loopback(endpoint: &Url) -> Option<SocketAddr> {
    let ip: IpAddr = match endpoint.host()? {
        Host::Domain("localhost") => Ipv4Addr::LOCALHOST.into(),
        Host::Domain(_) => return None,
        Host::Ipv4(ip) => ip.into(),
        Host::Ipv6(ip) => ip.into(),
    };
    ip.is_loopback().then_some((ip, endpoint.port_or_known_default()?).into())
}

#[test]
fn only_a_store_on_this_machine_works_offline() {
    let route = |endpoint: &str, offline| {
        let store = format!("s3://bucket?endpoint={endpoint}&region=r").parse().unwrap();
        StoreRoute::to(&store, offline).ok()
    };
    let relay = |address: &str| Some(StoreRoute::Relay(address.parse().unwrap()));
    assert_eq!(route("http://LocalHost:3900", true), relay("127.0.0.1:3900"));
    assert_eq!(route("http://127.0.0.2", false), relay("127.0.0.2:80"));
    assert_eq!(route("https://store.test", true), None);
    assert_eq!(route("https://store.test", false), Some(StoreRoute::Uplink));
}
