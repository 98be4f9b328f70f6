use std::fs;

use forkyard_agent_protocol::egress::RESOLVER_IP;
use forkyard_agent_protocol::link::{GUEST_IP, GUEST_MAC, HOST_IP, HOST_MAC, PREFIX_LEN};
use forkyard_sys::guest::Interface;
use forkyard_sys::{IoContext, SystemError};

use super::devices::await_probe;

const RESOLV_CONF: &str = "/etc/resolv.conf";

pub fn bring_up_network() -> Result<(), SystemError> {
    // A disk that has booted before keeps its owner's choice of resolver. A full disk must still
    // boot.
    if fs::read(RESOLV_CONF).unwrap_or_default().is_empty() {
        _ = fs::write(RESOLV_CONF, format!("nameserver {RESOLVER_IP}\n"));
    }
    Interface::named("lo").and_then(|lo| lo.bring_up()).context("bring up lo")?;

    await_probe(|| fs::metadata("/sys/class/net/eth0")).context("find eth0")?;
    // Router solicitations would wake an idle guest, on a link that has no IPv6.
    fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1").context("turn off IPv6 on eth0")?;
    let eth0 = Interface::named("eth0").context("open eth0")?;
    eth0.set_mac(GUEST_MAC).context("set eth0's MAC")?;
    eth0.set_address(GUEST_IP, PREFIX_LEN).context("set eth0's address")?;
    eth0.bring_up().context("bring up eth0")?;
    eth0.add_default_route(HOST_IP).context("add the default route")?;
    eth0.pin_neighbour(HOST_IP, HOST_MAC).context("pin the host's MAC")
}
