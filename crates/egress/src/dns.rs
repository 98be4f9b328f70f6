//! The guests' resolver.
//!
//! No message of a guest's is passed on. The worker asks its own question, and only about a name
//! that the policy lets the guest reach, so queries carry nothing out of a closed sandbox.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::{Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_resolver::proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_resolver::system_conf::read_system_conf;
use tokio::time::timeout;
use tokio_util::codec::LengthDelimitedCodec;

use crate::Error;
use crate::connection::Connection;
use crate::limits::take;
use crate::packet::Endpoints;
use crate::policy::plain_name;
use crate::session::{Session, Task};
use crate::stats::{self, Refusal};

pub const PORT: u16 = 53;

/// The kinds of record that are looked up; any other kind is said not to exist. Guests have no
/// IPv6, and an HTTPS record would have them hide the name that they ask a server for.
const SERVED: [RecordType; 9] = {
    use RecordType::*;
    [A, CAA, CNAME, MX, NS, PTR, SOA, SRV, TXT]
};
const MAX_QUERY_BYTES: usize = 1232;
const LOOK_UP_DEADLINE: Duration = Duration::from_secs(10);
const IDLE_OVER_TCP: Duration = Duration::from_secs(10);
const CACHED_ANSWERS: u64 = 4096;

/// The worker's DNS client. If there are no servers, it is `None` and every look-up fails.
pub struct Resolver(Option<TokioResolver>);

impl Resolver {
    pub fn new(servers: Option<&[SocketAddr]>) -> Result<Self, Error> {
        let describe = |server: &SocketAddr| {
            let mut config = NameServerConfig::udp_and_tcp(server.ip());
            config.connections.iter_mut().for_each(|it| it.port = server.port());
            config
        };
        let servers: Vec<_> = match servers {
            Some(servers) => servers.iter().map(describe).collect(),
            None => read_system_conf().map(|(it, _)| it.name_servers).unwrap_or_else(|error| {
                tracing::warn!(%error, "guests have no DNS: set `egress.resolvers`");
                Vec::new()
            }),
        };
        if servers.is_empty() {
            return Ok(Self(None));
        }
        // A guest must not see the host's search domains or hosts file.
        let config = ResolverConfig::from_name_servers(servers);
        let mut builder =
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let options = builder.options_mut();
        options.use_hosts_file = ResolveHosts::Never;
        options.cache_size = CACHED_ANSWERS;
        options.timeout = LOOK_UP_DEADLINE / 3;
        Ok(Self(Some(builder.build()?)))
    }

    async fn look_up(&self, name: &str, kind: RecordType) -> Result<Vec<Record>, ResponseCode> {
        let resolver = self.0.as_ref().ok_or(ResponseCode::ServFail)?;
        let name = Name::from_ascii(format!("{name}.")).map_err(|_| ResponseCode::FormErr)?;
        metrics::counter!(stats::QUERIES).increment(1);
        match timeout(LOOK_UP_DEADLINE, resolver.lookup(name, kind)).await {
            Ok(Ok(found)) => Ok(found.answers().to_vec()),
            Ok(Err(error)) if error.is_nx_domain() => Err(ResponseCode::NXDomain),
            Ok(Err(error)) if error.is_no_records_found() => Ok(Vec::new()),
            Ok(Err(_)) | Err(_) => Err(ResponseCode::ServFail),
        }
    }

    pub async fn addresses(&self, name: &str) -> Vec<Ipv4Addr> {
        let records = self.look_up(name, RecordType::A).await.unwrap_or_default();
        records.iter().filter_map(address_in).collect()
    }
}

fn address_in(record: &Record) -> Option<Ipv4Addr> {
    if let RData::A(address) = record.data { Some(address.0) } else { None }
}

pub fn serve_datagram(
    session: &Arc<Session>,
    endpoints: Endpoints,
    payload: &[u8],
) -> io::Result<Task> {
    let session = session.clone();
    let request = parse(payload)?;
    let admitted = take(&session.limits.queries, 1);
    // A look-up uses a socket, so it counts as a connection.
    let permit = admitted.and_then(|()| session.limits.permit());
    Ok(Box::pin(async move {
        let admitted = permit.as_ref().map(drop).map_err(|refusal| *refusal);
        let mut response = respond(&session, &request, admitted).await.to_vec();
        if let Ok(bytes) = &response
            && bytes.len() > usize::from(request.max_payload())
        {
            response = reply_to(&request).truncate().to_vec();
        }
        session.outlet.send(&endpoints.datagram(&response.unwrap_or_default()));
    }))
}

pub async fn serve_stream(session: &Session, guest: Connection) -> io::Result<()> {
    let mut guest = LengthDelimitedCodec::builder().length_field_type::<u16>().new_framed(guest);
    while let Ok(Some(request)) = timeout(IDLE_OVER_TCP, guest.next()).await {
        let admitted = take(&session.limits.queries, 1);
        let response = respond(session, &parse(&request?)?, admitted).await;
        guest.send(bytes::Bytes::from(response.to_vec().map_err(io::Error::other)?)).await?;
    }
    SinkExt::<bytes::Bytes>::close(&mut guest).await
}

fn parse(request: &[u8]) -> io::Result<Message> {
    let request = Some(request).filter(|request| request.len() <= MAX_QUERY_BYTES);
    let request = request.and_then(|request| Message::from_vec(request).ok());
    let request = request.filter(|it| it.metadata.message_type == MessageType::Query);
    request.ok_or(io::ErrorKind::InvalidData.into())
}

fn reply_to(request: &Message) -> Message {
    let mut response = Message::response(request.metadata.id, request.metadata.op_code);
    response.metadata = Metadata::response_from_request(&request.metadata);
    response.metadata.recursion_available = true;
    response.queries.extend(request.queries.first().cloned());
    response
}

async fn respond(session: &Session, request: &Message, admitted: Result<(), Refusal>) -> Message {
    let answers = match (&request.queries[..], request.metadata.op_code, admitted) {
        (_, _, Err(refusal)) => Err(refuse(refusal)),
        ([query], OpCode::Query, _) if query.query_class == DNSClass::IN => {
            answer(session, query).await
        }
        _ => Err(ResponseCode::NotImp),
    };
    let mut response = reply_to(request);
    match answers {
        Ok(answers) => response.answers = answers,
        Err(code) => response.metadata.response_code = code,
    }
    response
}

async fn answer(session: &Session, query: &Query) -> Result<Vec<Record>, ResponseCode> {
    let name = plain_name(&query.name.to_ascii()).filter(|name| session.policy().resolves(name));
    let name = name.ok_or_else(|| refuse(Refusal::Policy))?;
    if !SERVED.contains(&query.query_type) {
        return Ok(Vec::new());
    }
    // The host's resolver may know the operator's own network, so both reverse and forward answers
    // are filtered by the guard.
    let guard = &session.egress.guard;
    if let Ok(IpAddr::V4(about)) = query.name.parse_arpa_name().map(|range| range.addr())
        && !guard.permits(about)
    {
        return Err(ResponseCode::NXDomain);
    }
    let mut records = session.egress.resolver.look_up(&name, query.query_type).await?;
    records.retain(|record| address_in(record).is_none_or(|address| guard.permits(address)));
    for address in records.iter().filter_map(address_in) {
        session.answers.lock().put(address, ());
    }
    Ok(records)
}

fn refuse(refusal: Refusal) -> ResponseCode {
    refusal.count();
    ResponseCode::Refused
}
