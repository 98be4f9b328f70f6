//! A slot's two nftables rules. They are the same for every guest, and contain no policy.
//!
//! ```text
//! iifname tap0  tcp flags & (syn | ack) == syn  return
//! meta l4proto tcp  ip daddr != { HOST_IP, GUEST_IP }  tproxy to LISTENER  meta mark set MARK
//! ```
//!
//! So a segment of no known connection goes to the listener, and the kernel resets it.

use std::io;
use std::net::SocketAddrV4;

use forkyard_agent_protocol::link::{GUEST_IP, HOST_IP};
use netlink_packet_netfilter::nftables::{
    Bitwise, ChainAttribute, ChainMessage, Cmp, DataAttribute, Expressions, Hook, Immediate,
    InetHookNumber, Meta, MetaKey, NfTablesMessage, Operator, Payload, Register, RuleAttribute,
    RuleMessage, TableAttribute, TableMessage, Verdict, VerdictAttribute,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use rustix::net::RecvFlags;

use crate::slot::TAP;

const TABLE: &str = "slot";
const CHAIN: &str = "divert";

// From the kernel's nfnetlink.h and nf_tables.h.
const NFTABLES_SUBSYSTEM: u16 = 10;
const IP_HEADER: u32 = 1;
const TRANSPORT_HEADER: u32 = 2;
const TPROXY_FAMILY: u16 = 1;
const TPROXY_ADDRESS: u16 = 2;
const TPROXY_PORT: u16 = 3;

const DESTINATION_OFFSET: u32 = 16;
const FLAGS_OFFSET: u32 = 13;
const TCP: u8 = 6;
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// Adds the rules to the calling thread's namespace, in one transaction.
pub fn install(listener: SocketAddrV4, mark: u32) -> io::Result<()> {
    let first_segment = vec![
        meta(MetaKey::Iifname),
        compare(Operator::Equal, format!("{TAP}\0").as_bytes()),
        payload(TRANSPORT_HEADER, FLAGS_OFFSET, 1),
        mask(SYN | ACK),
        compare(Operator::Equal, &[SYN]),
        load(
            Register::Verdict,
            DataAttribute::Verdict(vec![VerdictAttribute::Code(Verdict::Return)]),
        ),
    ];
    let the_rest = vec![
        meta(MetaKey::L4Proto),
        compare(Operator::Equal, &[TCP]),
        payload(IP_HEADER, DESTINATION_OFFSET, 4),
        compare(Operator::NotEqual, &HOST_IP.octets()),
        compare(Operator::NotEqual, &GUEST_IP.octets()),
        load(Register::Reg1, value(&listener.ip().octets())),
        load(Register::Reg2, value(&listener.port().to_be_bytes())),
        tproxy(Register::Reg1, Register::Reg2),
        load(Register::Reg1, value(&mark.to_ne_bytes())),
        Expressions::Meta(vec![Meta::Key(MetaKey::Mark), Meta::SourceRegister(Register::Reg1)]),
    ];
    let table = TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] };
    let hook = vec![Hook::Number(InetHookNumber::PreRouting.into()), Hook::Priority(0)];
    let attributes = vec![
        ChainAttribute::Table(TABLE.into()),
        ChainAttribute::Name(CHAIN.into()),
        ChainAttribute::Hook(hook),
    ];
    commit([
        NfTablesMessage::NewTable(table),
        NfTablesMessage::NewChain(ChainMessage { attributes }),
        rule(first_segment),
        rule(the_rest),
    ])
}

fn rule(steps: Vec<Expressions>) -> NfTablesMessage {
    let attributes = vec![
        RuleAttribute::Table(TABLE.into()),
        RuleAttribute::Chain(CHAIN.into()),
        RuleAttribute::Expressions(steps.into_iter().map(Into::into).collect()),
    ];
    NfTablesMessage::NewRule(RuleMessage { attributes })
}

fn value(bytes: &[u8]) -> DataAttribute {
    DataAttribute::Value(bytes.to_vec())
}

fn load(register: Register, data: DataAttribute) -> Expressions {
    Expressions::Immediate(vec![Immediate::DestinationRegister(register), Immediate::Data(data)])
}

fn meta(key: MetaKey) -> Expressions {
    Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(Register::Reg1)])
}

fn payload(header: u32, offset: u32, length: u32) -> Expressions {
    Expressions::Payload(vec![
        Payload::DestinationRegister(Register::Reg1),
        Payload::Base(header),
        Payload::Offset(offset),
        Payload::Len(length),
    ])
}

fn mask(bits: u8) -> Expressions {
    Expressions::Bitwise(vec![
        Bitwise::SourceRegister(Register::Reg1),
        Bitwise::DestinationRegister(Register::Reg1),
        Bitwise::Length(1),
        Bitwise::Mask(value(&[bits])),
        Bitwise::Xor(value(&[0])),
    ])
}

fn compare(how: Operator, with: &[u8]) -> Expressions {
    Expressions::Cmp(vec![
        Cmp::SourceRegister(Register::Reg1),
        Cmp::Op(how),
        Cmp::Data(value(with)),
    ])
}

fn tproxy(address: Register, port: Register) -> Expressions {
    let attributes: [(u16, u32); 3] = [
        (TPROXY_FAMILY, u8::from(NetfilterProtoFamily::IPv4).into()),
        (TPROXY_ADDRESS, address.into()),
        (TPROXY_PORT, port.into()),
    ];
    let attributes = attributes.map(|(kind, it)| DefaultNla::new(kind, it.to_be_bytes().into()));
    Expressions::Other { expression_type: "tproxy".into(), attributes: attributes.into() }
}

fn commit<const N: usize>(changes: [NfTablesMessage; N]) -> io::Result<()> {
    let mut batch = Vec::new();
    let mut push = |message: NetfilterMessage, flags| {
        let mut message = NetlinkMessage::from(message);
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        let start = batch.len();
        batch.resize(start + message.buffer_len(), 0);
        message.serialize(&mut batch[start..]);
    };
    let of_batch = || NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, NFTABLES_SUBSYSTEM);
    push(NetfilterMessage::new(of_batch(), ControlMessage::BatchBegin), 0);
    for change in changes {
        let header = NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0);
        let place = if let NfTablesMessage::NewRule(_) = change { NLM_F_APPEND } else { 0 };
        push(NetfilterMessage::new(header, change), NLM_F_CREATE | NLM_F_ACK | place);
    }
    push(NetfilterMessage::new(of_batch(), ControlMessage::BatchEnd), 0);

    // The kernel has answered by the time that `send` returns.
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&batch, 0)?;
    for _ in 0..N {
        let mut answer = vec![0; batch.len() * 2];
        let (length, _) = rustix::net::recv(&socket, &mut answer[..], RecvFlags::DONTWAIT)?;
        let answer = NetlinkMessage::<NetfilterMessage>::deserialize(&answer[..length]);
        if let NetlinkPayload::Error(error) = answer.map_err(io::Error::other)?.payload
            && error.code.is_some()
        {
            return Err(error.to_io());
        }
    }
    Ok(())
}
