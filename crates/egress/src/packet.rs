//! The few kinds of packet that the worker reads and writes. The slot's kernel does the rest.

use std::net::SocketAddrV4;

use etherparse::defrag::IpDefragBuf;
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    Icmpv4Slice, Icmpv4Type, IpHeaders, IpNumber, Ipv4Header, Ipv4Slice, PacketBuilder,
    PacketBuilderStep, TcpSlice, UdpSlice,
};
use forkyard_agent_protocol::link::GUEST_IP;

const TTL: u8 = 64;

/// Identifies one connection or flow of a guest's. For pings, `guest_port` is the echo's identifier
/// and the remote port is 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Endpoints {
    pub guest_port: u16,
    pub remote: SocketAddrV4,
}

#[derive(Debug, PartialEq)]
pub enum Packet<'a> {
    /// The first segment of a TCP connection.
    Syn {
        endpoints: Endpoints,
        sequence: u32,
    },
    Datagram {
        endpoints: Endpoints,
        payload: &'a [u8],
    },
}

/// Parses a guest's packets. It reassembles at most one datagram at a time, since the slot's kernel
/// gathers fragments and sends them on together.
#[derive(Default)]
pub struct Reader(Option<IpDefragBuf>);

impl Reader {
    pub fn read<'a>(&'a mut self, packet: &'a [u8]) -> Option<Packet<'a>> {
        let ip = Ipv4Slice::from_slice(packet).ok()?;
        let header = ip.header();
        let mut payload = ip.payload().payload;
        if header.source_addr() != GUEST_IP {
            return None;
        }
        if header.is_fragmenting_payload() {
            if header.fragments_offset().value() == 0 {
                self.0 = Some(IpDefragBuf::new(header.protocol(), Vec::new(), Vec::new()));
            }
            let whole = self.0.as_mut().filter(|_| header.protocol() != IpNumber::TCP)?;
            whole.add(header.fragments_offset(), header.more_fragments(), payload).ok()?;
            if !whole.is_complete() {
                return None;
            }
            payload = whole.data();
        }
        let endpoints = |guest_port, port| Endpoints {
            guest_port,
            remote: SocketAddrV4::new(header.destination_addr(), port),
        };
        match header.protocol() {
            IpNumber::TCP => {
                let tcp = TcpSlice::from_slice(payload).ok()?;
                let endpoints = endpoints(tcp.source_port(), tcp.destination_port());
                let opens = tcp.syn() && !(tcp.ack() || tcp.rst() || tcp.fin());
                opens.then(|| Packet::Syn { endpoints, sequence: tcp.sequence_number() })
            }
            IpNumber::UDP => {
                let udp = UdpSlice::from_slice(payload).ok()?;
                let endpoints = endpoints(udp.source_port(), udp.destination_port());
                (!endpoints.is_ping())
                    .then(|| Packet::Datagram { endpoints, payload: udp.payload() })
            }
            IpNumber::ICMP => match Icmpv4Slice::from_slice(payload).ok()?.icmp_type() {
                Icmpv4Type::EchoRequest(echo) => {
                    Some(Packet::Datagram { endpoints: endpoints(echo.id, 0), payload })
                }
                _ => None,
            },
            _ => None,
        }
    }
}

impl Endpoints {
    pub fn is_ping(self) -> bool {
        self.remote.port() == 0
    }

    /// The packet that refuses a connection.
    pub fn reset(self, sequence: u32) -> Vec<u8> {
        let tcp = self.inbound().tcp(self.remote.port(), self.guest_port, 0, 0);
        let mut packet = Vec::new();
        _ = tcp.rst().ack(sequence.wrapping_add(1)).write(&mut packet, &[]);
        packet
    }

    /// The packet that brings an answer to the guest. If the payload is too long, the packet is
    /// left incomplete, and is therefore dropped.
    pub fn datagram(self, payload: &[u8]) -> Vec<u8> {
        let ip = self.inbound();
        let mut packet = Vec::new();
        if !self.is_ping() {
            _ = ip.udp(self.remote.port(), self.guest_port).write(&mut packet, payload);
        } else if let Ok(reply) = Icmpv4Slice::from_slice(payload)
            && let Icmpv4Type::EchoReply(echo) = reply.icmp_type()
        {
            _ = ip.icmpv4_echo_reply(self.guest_port, echo.seq).write(&mut packet, reply.payload());
        }
        packet
    }

    /// The packet that refuses a datagram.
    pub fn unreachable(self) -> Vec<u8> {
        let mut quoted = Vec::new();
        let mut packet = Vec::new();
        let sent = PacketBuilder::ipv4(GUEST_IP.octets(), self.remote.ip().octets(), TTL);
        _ = match self.is_ping() {
            true => sent.icmpv4_echo_request(self.guest_port, 0).write(&mut quoted, &[]),
            false => sent.udp(self.guest_port, self.remote.port()).write(&mut quoted, &[]),
        };
        let closed = Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port);
        _ = self.inbound().icmpv4(closed).write(&mut packet, &quoted);
        packet
    }

    /// Begins a packet to the guest. The slot's kernel cuts it into fragments if need be.
    fn inbound(self) -> PacketBuilderStep<IpHeaders> {
        let header = Ipv4Header {
            source: self.remote.ip().octets(),
            destination: GUEST_IP.octets(),
            time_to_live: TTL,
            identification: rand::random(),
            dont_fragment: false,
            ..Ipv4Header::default()
        };
        PacketBuilder::ip(IpHeaders::Ipv4(header, Default::default()))
    }
}

#[test]
fn only_a_whole_packet_from_the_guests_own_address_is_read() {
    let from = |source: [u8; 4]| {
        let mut packet = Vec::new();
        let tcp = PacketBuilder::ipv4(source, [192, 0, 2, 1], TTL).tcp(5000, 80, 7, 0);
        tcp.syn().write(&mut packet, &[]).unwrap();
        packet
    };
    let mut reader = Reader::default();
    let packet = from(GUEST_IP.octets());
    let endpoints = Endpoints { guest_port: 5000, remote: "192.0.2.1:80".parse().unwrap() };
    assert_eq!(reader.read(&packet), Some(Packet::Syn { endpoints, sequence: 7 }));
    assert_eq!(reader.read(&from([10, 255, 255, 1])), None);
    assert!((0..packet.len()).all(|cut| reader.read(&packet[..cut]).is_none()));
}
