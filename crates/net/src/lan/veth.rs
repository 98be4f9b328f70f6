//! A veth pair from a new namespace to the one outside it.

use std::os::fd::{AsFd, AsRawFd};

use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{LinkUnspec, LinkVeth};

use crate::netlink::refused;
use crate::{Error, Namespace, Netlink};

/// The inner end's name.
pub const INNER: &str = "eth0";

/// The kernel may take a second to notice the carrier of a veth whose ends have the same index,
/// so the inner end takes one that the outer will not have.
const INNER_INDEX: u32 = 1 << 30;

/// Makes the pair, with both ends down. It fails with `EEXIST` if `outer_name` is taken.
pub async fn add(inside: &Netlink, outside: &Namespace, outer_name: &str) -> Result<(), Error> {
    let outer = LinkUnspec::new_with_name(outer_name).setns_by_fd(outside.as_fd().as_raw_fd());
    let pair = LinkVeth::new(INNER, outer_name)
        .index(INNER_INDEX)
        .set_info_data(InfoData::Veth(InfoVeth::Peer(outer.build())));
    let request = inside.handle().link().add(pair.build());
    request.execute().await.map_err(refused(format!("create the veth pair {outer_name}")))
}
