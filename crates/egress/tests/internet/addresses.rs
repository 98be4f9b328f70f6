use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use forkyard_agent_protocol::egress::RESOLVER_IP;
use forkyard_agent_protocol::link::HOST_IP;
use forkyard_egress::Config;
use forkyard_net::Namespace;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::guest::eventually;
use crate::servers::{ECHO, NODE, OTHER, PRIVATE, SITE, udp};
use crate::world::{ALL, ask, echoes, is_refusal, is_reset, with_world};

const HOSTS_PUBLIC: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);

#[test]
fn by_default_a_guest_reaches_the_internet_from_its_workers_address() -> Result<()> {
    with_world(Config::default(), async |world| {
        assert!(world.reaches(SITE).await?);
        assert_eq!(world.log.count(&format!("{SITE}:7 from {}", world.worker_address)), 2);

        let sent: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
        let (mut from, mut to) = world.tcp(SITE, ECHO).await?.into_split();
        let mut echo = Vec::new();
        let send = async { to.write_all(&sent).await.and(to.shutdown().await) };
        tokio::try_join!(send, from.read_to_end(&mut echo))?;
        assert!(echo == sent);
        // A datagram of this size goes in fragments, both ways.
        assert!(ask(&world.udp(SITE, ECHO).await?, &sent[..9000]).await? == sent[..9000]);

        assert!(is_refusal(&world.tcp(SITE, 9).await.unwrap_err()));
        assert!(is_refusal(&ask(&world.udp(SITE, 9).await?, b"").await.unwrap_err()));
        Ok(())
    })
}

#[test]
fn a_ping_is_answered_where_the_policy_allows() -> Result<()> {
    with_world(Config::default(), async |world| {
        world.set(&[], &["203.0.113.20"])?;
        let ping = async |address: Ipv4Addr| {
            let socket = world.guest.namespace.run(|| {
                std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0")?;
                Socket::new(Domain::IPV4, Type::DGRAM, Some(Protocol::ICMPV4))
            })?;
            socket.set_nonblocking(true)?;
            let socket = tokio::net::UdpSocket::from_std(socket.into())?;
            socket.connect((address, 0)).await?;
            ask(&socket, b"\x08\0\0\0\0\0\0\x09hello").await
        };
        assert!(ping(SITE).await?.ends_with(b"\x09hello"));
        for address in [OTHER, PRIVATE, world.worker_address] {
            assert!(is_refusal(&ping(address).await.unwrap_err()), "{address}");
        }
        Ok(())
    })
}

#[test]
fn no_policy_opens_the_host_a_node_or_a_private_range() -> Result<()> {
    let config = Config { closed: vec![OTHER.into()], ..Config::default() };
    with_world(config, async |world| {
        let host = Namespace::current()?;
        host.netlink()?.add_address("lo", HOSTS_PUBLIC, 32).await?;
        std::fs::write("/proc/sys/net/ipv4/ip_nonlocal_bind", "1")?;
        let any = Ipv4Addr::UNSPECIFIED;
        let _services = (host.listen((any, ECHO).into())?, udp(&host, any, ECHO)?);
        assert!(world.reaches(NODE).await?);
        world.egress.set_nodes([NODE.to_string()]);

        world.set(&[ALL, "192.168.7.7", "198.51.100.0/24", "site.test"], &[])?;
        let ours = world.worker_address;
        for address in [HOSTS_PUBLIC, ours, HOST_IP, RESOLVER_IP, NODE, PRIVATE, OTHER] {
            assert!(!world.reaches(address).await?, "{address}");
            assert!(is_refusal(&world.tcp(address, 443).await.unwrap_err()), "{address}");
        }
        assert!(world.reaches(SITE).await?);
        // Only the site was reached, and the node's address before it became a node.
        assert_eq!(world.log.count(" from "), 4);
        Ok(())
    })
}

#[test]
fn an_operator_opens_a_range_but_not_the_host_in_it() -> Result<()> {
    let open = vec!["192.168.7.0/24".parse()?, "10.253.0.0/24".parse()?];
    with_world(Config { open, ..Config::default() }, async |world| {
        let _service = Namespace::current()?.listen((world.worker_address, ECHO).into())?;
        assert!(world.reaches(PRIVATE).await? && !world.reaches(world.worker_address).await?);
        assert_eq!(world.resolve("inside.site.test").await?, format!("NoError {PRIVATE}"));
        world.set(&[], &[ALL])?;
        assert!(!world.reaches(PRIVATE).await?);
        Ok(())
    })
}

#[test]
fn a_change_ends_what_it_forbids_and_nothing_else() -> Result<()> {
    with_world(Config::default(), async |world| {
        let mut kept = world.tcp(SITE, ECHO).await?;
        let mut cut = world.tcp(OTHER, ECHO).await?;
        let flow = world.udp(OTHER, ECHO).await?;
        assert!(echoes(&mut kept).await && echoes(&mut cut).await);
        ask(&flow, b"before").await?;

        world.set(&["203.0.113.10"], &["203.0.113.0/24"])?;
        assert!(is_reset(&mut cut).await && echoes(&mut kept).await);
        assert!(is_refusal(&ask(&flow, b"after").await.unwrap_err()));
        eventually("the reset", async || Ok(world.log.count("echo was reset") == 1)).await?;
        assert!(world.reaches(SITE).await? && world.reaches(NODE).await?);
        assert!(!world.reaches(OTHER).await?);

        world.set(&[], &[])?;
        assert_eq!(ask(&flow, b"again").await?, b"again");
        Ok(())
    })
}

#[test]
fn a_suspended_guest_sends_nothing_and_loses_nothing() -> Result<()> {
    with_world(Config::default(), async |world| {
        let mut open = world.tcp(SITE, ECHO).await?;
        let flow = world.udp(OTHER, ECHO).await?;
        assert!(echoes(&mut open).await);
        let before = world.log.count("");
        world.may_act.store(false, Ordering::Relaxed);
        let release = async {
            tokio::time::sleep(Duration::from_millis(300)).await;
            assert_eq!(world.log.count(""), before);
            world.may_act.store(true, Ordering::Relaxed);
        };
        let old = async { echoes(&mut open).await && world.may_act.load(Ordering::Relaxed) };
        let (old, new, datagram, name, ()) = tokio::join!(
            old,
            world.tcp(OTHER, ECHO),
            ask(&flow, b"held"),
            world.resolve("site.test"),
            release
        );
        assert!(old && echoes(&mut new?).await && datagram? == b"held");
        assert_eq!(name?, format!("NoError {SITE}"));
        Ok(())
    })
}

#[test]
fn without_a_worker_nothing_passes_and_the_next_takes_over() -> Result<()> {
    with_world(Config::default(), async |world| {
        let mut open = world.tcp(SITE, ECHO).await?;
        assert!(echoes(&mut open).await);
        world.serving = None;
        assert!(is_reset(&mut open).await);
        let meanwhile = tokio::time::timeout(Duration::from_millis(300), world.tcp(OTHER, ECHO));
        assert!(meanwhile.await.is_err());
        assert_eq!(world.log.count(&OTHER.to_string()), 0);
        world.serve().await;
        assert!(echoes(&mut world.tcp(OTHER, ECHO).await?).await);
        Ok(())
    })
}
