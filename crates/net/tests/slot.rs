mod stage;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;

use anyhow::Result;
use forkyard_guest::link::{GUEST_IP, GUEST_MAC, HOST_IP, HOST_MAC};
use forkyard_net::{Namespace, Slot, Slots};
use stage::{Guest, eventually, link_count, worker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const ANY: Ipv4Addr = Ipv4Addr::UNSPECIFIED;

fn udp(namespace: &Namespace, ip: Ipv4Addr, port: u16) -> Result<UdpSocket> {
    Ok(namespace.run(|| UdpSocket::bind((ip, port)))?)
}

/// The slot's and the worker's address on their veth pair, as the default route shows them.
fn veth_addresses(slot: &Slot) -> Result<(Ipv4Addr, Ipv4Addr)> {
    let socket = udp(slot.namespace(), ANY, 0)?;
    socket.connect("192.0.2.1:9")?;
    let IpAddr::V4(ip) = socket.local_addr()?.ip() else { anyhow::bail!("not IPv4") };
    Ok((ip, Ipv4Addr::from_bits(ip.to_bits() ^ 1)))
}

fn packets_received(namespace: &Namespace) -> Result<u64> {
    let counters = namespace.run(|| std::fs::read_to_string("/proc/thread-self/net/dev"))?;
    let devices = counters.lines().skip(2);
    devices.map(|line| Ok(line.split_whitespace().nth(2).unwrap_or_default().parse::<u64>()?)).sum()
}

#[tokio::test]
async fn the_first_frame_of_a_new_slot_is_the_first_packet_sent() -> Result<()> {
    let (_worker, slots) = worker().await?;
    for _ in 0..10 {
        let slot = slots.make().await?;
        udp(slot.namespace(), ANY, 0)?.send_to(b"hello", (GUEST_IP, 9))?;

        let mut frame = [0; 2048];
        let length = rustix::io::read(slot.tap(), &mut frame)?;
        let ethernet = &frame[10..length];
        assert_eq!(ethernet[..12], [GUEST_MAC, HOST_MAC].concat());
        assert!(ethernet.ends_with(b"hello"));
    }
    Ok(())
}

#[tokio::test]
async fn each_dialer_reaches_its_own_guest() -> Result<()> {
    let (_worker, slots) = worker().await?;
    let mut runs = Vec::new();
    for _ in 0..3 {
        let slot = slots.make().await?;
        let guest = Guest::behind(&slot).await?;
        let listener = guest.namespace.listen((GUEST_IP, 80).into())?;
        runs.push((slot, guest, listener));
    }
    for (number, (slot, _, listener)) in (0..).zip(&runs) {
        let mut stream = slot.dialer().connect(80).await?;
        assert!(stream.nodelay()?);
        listener.accept().await?.0.write_u8(number).await?;
        assert_eq!(stream.read_u8().await?, number);
        let closed = slot.dialer().connect(81).await.unwrap_err();
        assert_eq!(closed.kind(), ErrorKind::ConnectionRefused);
    }
    Ok(())
}

#[tokio::test]
async fn a_guest_gets_no_packet_to_the_worker() -> Result<()> {
    let (worker, slots) = worker().await?;
    let slot = slots.make().await?;
    let guest = Guest::behind(&slot).await?;
    let (_, worker_ip) = veth_addresses(&slot)?;
    let listener = worker.listen((worker_ip, 80).into())?;

    udp(&guest.namespace, GUEST_IP, 0)?.send_to(b"direct", (worker_ip, 9))?;
    // The slot would answer a closed port with an ICMP error, sent to the forged source.
    guest.namespace.netlink()?.add_address("lo", worker_ip, 32).await?;
    udp(&guest.namespace, worker_ip, 0)?.send_to(b"forged", (HOST_IP, 9))?;
    // Frames keep their order, so the slot has dealt with both once a later one is answered.
    assert_eq!(slot.dialer().connect(9).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_eq!(packets_received(&worker)?, 0);

    // The way there works, for the slot itself.
    let stream = slot.namespace().connect(SocketAddr::from((worker_ip, 80))).await?;
    assert_eq!(listener.accept().await?.1, stream.local_addr()?);
    assert!(packets_received(&worker)? > 0);
    Ok(())
}

#[tokio::test]
async fn a_new_worker_steps_over_the_slots_of_the_last() -> Result<()> {
    let (worker, old) = worker().await?;
    let stale = futures::future::try_join_all((0..8).map(|_| old.make())).await?;
    let new = worker.run(|| Ok(Slots::new()))??;
    let fresh = futures::future::try_join_all((0..8).map(|_| new.make())).await?;
    let addresses = stale.iter().chain(&fresh).map(veth_addresses);
    assert_eq!(addresses.collect::<Result<BTreeSet<_>>>()?.len(), 16);
    Ok(())
}

#[tokio::test]
async fn a_sweep_spares_the_slots_that_are_adopted_and_those_of_another_worker() -> Result<()> {
    let (worker, slots) = worker().await?;
    let (ours, theirs) = (slots.clone().marked(2), slots.marked(4));
    let kept = [ours.make().await?, theirs.make().await?];
    let baseline = link_count(&worker).await?;
    let _stale = futures::future::try_join_all((0..3).map(|_| ours.make())).await?;
    assert_eq!(ours.sweep(&[kept[0].number()].into()).await?.await?, 3);
    assert_eq!(link_count(&worker).await?, baseline);
    kept.iter().try_for_each(|slot| veth_addresses(slot).map(drop))
}

#[tokio::test]
async fn a_dropped_slot_fails_its_dialers_and_goes_despite_open_connections() -> Result<()> {
    let (worker, slots) = worker().await?;
    let baseline = link_count(&worker).await?;
    let slot = slots.make().await?;
    let dialer = slot.dialer();
    let guest = Guest::behind(&slot).await?;
    let _listener = guest.namespace.listen((GUEST_IP, 80).into())?;
    let _open = dialer.connect(80).await?;
    drop(guest);

    let mut waiting = std::pin::pin!(dialer.connect(80));
    assert!(futures::poll!(&mut waiting).is_pending());
    drop(slot);
    assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::NotConnected);
    assert_eq!(dialer.connect(80).await.unwrap_err().kind(), ErrorKind::NotConnected);
    dialer.ended().await;
    eventually("the veth goes", async || Ok(link_count(&worker).await? == baseline)).await
}

#[tokio::test]
async fn a_child_starts_inside_the_slot_and_this_thread_stays_out() -> Result<()> {
    let own = || std::fs::read_link("/proc/thread-self/ns/net");
    let before = own()?;
    let (_worker, slots) = worker().await?;
    let slot = slots.make().await?;

    let mut child = std::process::Command::new("cat");
    forkyard_sys::namespace::enter_on_spawn(&mut child, slot.namespace().as_fd())?;
    let devices = String::from_utf8(child.arg("/proc/net/dev").output()?.stdout)?;
    assert!(devices.contains("tap0:"), "{devices}");

    let panicking = || slot.namespace().run::<()>(|| panic!("inside"));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err());
    assert_eq!(own()?, before);
    Ok(())
}

#[test]
fn a_burst_larger_than_the_blocking_pool_is_served() -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(16).build()?.block_on(async {
        let (worker, slots) = worker().await?;
        let baseline = link_count(&worker).await?;
        let _made = futures::future::try_join_all((0..48).map(|_| slots.make())).await?;
        assert_eq!(link_count(&worker).await?, baseline + 48);
        Ok(())
    })
}
