#[path = "support/guest.rs"]
mod guest;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;

use anyhow::Result;
use forkyard_agent_protocol::link::{GUEST_IP, GUEST_MAC, HOST_MAC};
use forkyard_net::{Namespace, Outlet, Slots};
use guest::{Guest, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const ANY: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
/// From the range kept for documentation. A slot leads nowhere, so nothing gets there.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

fn udp(namespace: &Namespace, ip: Ipv4Addr, port: u16) -> Result<UdpSocket> {
    Ok(namespace.run(|| UdpSocket::bind((ip, port)))?)
}

fn devices(namespace: &Namespace) -> Result<Vec<String>> {
    let counters = namespace.run(|| std::fs::read_to_string("/proc/thread-self/net/dev"))?;
    Ok(counters.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().into())).collect())
}

async fn next_packet(outlet: &Outlet) -> Result<Vec<u8>> {
    let mut packet = [0; Outlet::MTU];
    let length = outlet.receive(&mut packet).await?;
    Ok(packet[..length].to_vec())
}

#[tokio::test]
async fn the_first_frame_of_a_new_slot_is_the_first_packet_sent() -> Result<()> {
    let slots = Slots::default();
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
    let slots = Slots::default();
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
async fn a_slot_has_no_link_but_its_outlet_and_a_forged_source_does_not_reach_that() -> Result<()> {
    let mut slot = Slots::default().make().await?;
    let guest = Guest::behind(&slot).await?;
    let outlet = slot.outlet().await;
    let mut inside = devices(slot.namespace())?;
    // Some kernels put tunnel devices in every namespace.
    let everywhere = devices(&Namespace::create().await?)?;
    inside.retain(|device| !everywhere.contains(device));
    assert_eq!(inside, ["tap0", "out0"]);

    let forged = Ipv4Addr::new(192, 0, 2, 2);
    guest.namespace.netlink()?.add_address("lo", forged, 32).await?;
    udp(&guest.namespace, forged, 0)?.send_to(b"forged", (ELSEWHERE, 9))?;
    udp(&guest.namespace, GUEST_IP, 0)?.send_to(b"honest", (ELSEWHERE, 9))?;
    assert!(next_packet(&outlet).await?.ends_with(b"honest"));
    Ok(())
}

#[tokio::test]
async fn a_connection_waits_for_its_first_segment_to_come_back_under_a_later_worker_too()
-> Result<()> {
    let mut slot = Slots::default().make().await?;
    let guest = Guest::behind(&slot).await?;
    for port in [80, 81] {
        // The second time, it is opened anew.
        let outlet = slot.outlet().await;
        let mut connecting = std::pin::pin!(guest.namespace.connect((ELSEWHERE, port).into()));
        tokio::select! {
            early = &mut connecting => panic!("{early:?}"),
            segment = next_packet(&outlet) => outlet.send(&segment?),
        }
        let (mut inside, mut outside) = tokio::try_join!(connecting, outlet.accept())?;
        assert_eq!(outside.local_addr()?, (ELSEWHERE, port).into());
        outside.write_u8(7).await?;
        assert_eq!(inside.read_u8().await?, 7);
    }
    Ok(())
}

#[tokio::test]
async fn a_dropped_slot_fails_its_dialers_and_loses_its_tap_despite_open_connections() -> Result<()>
{
    let slots = Slots::default();
    let slot = slots.make().await?;
    let dialer = slot.dialer();
    let inside =
        Namespace::from(std::fs::File::from(slot.namespace().as_fd().try_clone_to_owned()?));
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
    eventually("the TAP goes", async || Ok(!devices(&inside)?.contains(&"tap0".into()))).await
}

#[tokio::test]
async fn a_child_starts_inside_the_slot_and_this_thread_stays_out() -> Result<()> {
    let own = || std::fs::read_link("/proc/thread-self/ns/net");
    let before = own()?;
    let slots = Slots::default();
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
        let slots = Slots::default();
        let made = futures::future::try_join_all((0..48).map(|_| slots.make())).await?;
        assert!(devices(made[47].namespace())?.contains(&"tap0".into()));
        Ok(())
    })
}
