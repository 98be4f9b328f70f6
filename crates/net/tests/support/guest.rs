//! A guest, played by a namespace of the test's own.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use forkyard_agent_protocol::link;
use forkyard_net::{Namespace, Slot};
use rtnetlink::LinkUnspec;
use tokio::net::unix::pipe;
use tokio_util::task::AbortOnDropHandle;

/// A network stack behind a second TAP, with frames copied between the two as a VMM would.
pub struct Guest {
    pub namespace: Namespace,
    _wires: [AbortOnDropHandle<Result<()>>; 2],
}

impl Guest {
    pub async fn behind(slot: &Slot) -> Result<Self> {
        let namespace = Namespace::create().await?;
        let tap = namespace.run(|| forkyard_sys::tap::create("eth0"))?;
        let netlink = namespace.netlink()?;
        let device = LinkUnspec::new_with_name("eth0").address(link::GUEST_MAC.to_vec()).up();
        netlink.handle().link().set(device.build()).execute().await?;
        netlink.add_address("eth0", link::GUEST_IP, link::PREFIX_LEN).await?;
        netlink.set_default_route(link::HOST_IP).await?;
        let wires = [wire(tap.as_fd(), slot.tap())?, wire(slot.tap(), tap.as_fd())?];
        Ok(Self { namespace, _wires: wires })
    }
}

fn wire(from: BorrowedFd, to: BorrowedFd) -> Result<AbortOnDropHandle<Result<()>>> {
    let from = pipe::Receiver::from_owned_fd_unchecked(from.try_clone_to_owned()?)?;
    let to = to.try_clone_to_owned()?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        let mut frame = [0; 2048];
        loop {
            from.readable().await?;
            match from.try_read(&mut frame) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                length => rustix::io::write(&to, &frame[..length?])?,
            };
        }
    })))
}

pub async fn eventually(what: &str, condition: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let wait = async {
        while !condition().await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    anyhow::Context::context(
        tokio::time::timeout(Duration::from_secs(60), wait).await,
        what.to_owned(),
    )?
}
