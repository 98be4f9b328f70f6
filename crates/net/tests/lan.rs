use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use forkyard_net::{Lan, Namespace, relay};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// From the range kept for documentation. Only namespaces without a way out are sent to it.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// Serves one client: reads to the end, and only then answers, in reverse.
fn reverser(namespace: &Namespace, ip: Ipv4Addr) -> Result<SocketAddr> {
    let listener = namespace.listen((ip, 0).into())?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await?;
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).await?;
        bytes.reverse();
        stream.write_all(&bytes).await
    });
    Ok(address)
}

async fn assert_reverses(mut stream: TcpStream) -> Result<()> {
    let sent: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    stream.write_all(&sent).await?;
    stream.shutdown().await?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).await?;
    assert!(answer.iter().eq(sent.iter().rev()));
    Ok(())
}

fn relay_from(from: &Namespace, into: &Arc<Namespace>, to: SocketAddr) -> Result<SocketAddr> {
    let listener = from.listen((LOOPBACK, 0).into())?;
    let address = listener.local_addr()?;
    tokio::spawn(relay(listener, into.clone(), to));
    Ok(address)
}

#[tokio::test]
async fn hosts_reach_each_other_and_have_no_way_out() -> Result<()> {
    let lan = Lan::new().await?;
    let first = lan.add_host().await?;
    for _ in 0..5 {
        let next = lan.add_host().await?;
        assert_ne!(next.address(), first.address());
        let server = reverser(first.namespace(), first.address())?;
        assert_reverses(next.namespace().connect(server).await?).await?;
        let out = next.namespace().connect((ELSEWHERE, 80).into()).await.unwrap_err();
        assert_eq!(out.kind(), ErrorKind::NetworkUnreachable);
    }
    Ok(())
}

#[tokio::test]
async fn a_relay_carries_half_closed_connections_both_ways() -> Result<()> {
    let outside = Arc::new(Namespace::current()?);
    let node = Lan::new().await?.add_host().await?;

    let api = reverser(node.namespace(), node.address())?;
    let api = relay_from(&outside, node.namespace(), api)?;
    assert_reverses(TcpStream::connect(api).await?).await?;

    let store = relay_from(node.namespace(), &outside, reverser(&outside, LOOPBACK)?)?;
    assert_reverses(node.namespace().connect(store).await?).await
}

#[tokio::test]
async fn a_relay_to_a_closed_port_resets_the_client() -> Result<()> {
    let node = Arc::new(Namespace::create().await?);
    let front = relay_from(&Namespace::current()?, &node, (LOOPBACK, 9).into())?;
    let read = async { TcpStream::connect(front).await?.read_u8().await };
    assert_eq!(read.await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    Ok(())
}

#[test]
fn an_uplink_leads_to_the_machine_but_not_to_its_loopback() -> Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let machine = runtime()?.block_on(Namespace::create())?;
    let test = async {
        machine.netlink()?.add_address("lo", ELSEWHERE, 32).await?;
        let lan = Lan::new().await?;
        let before = lan.add_host().await?;
        let uplink = lan.uplink().await?;
        let after = lan.add_host().await?;
        for host in [&before, &after] {
            let server = reverser(&machine, ELSEWHERE)?;
            assert_reverses(host.namespace().connect(server).await?).await?;
        }

        // slirp4netns can stand its gateway's address for the machine's loopback.
        let gateway = Ipv4Addr::from_bits(uplink.dns().to_bits() - 1);
        let private = reverser(&machine, LOOPBACK)?;
        assert!(after.namespace().connect((gateway, private.port()).into()).await.is_err());
        Ok(())
    };
    machine.run(|| Ok(runtime()?.block_on(test)))?
}
