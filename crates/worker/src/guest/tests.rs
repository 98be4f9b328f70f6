//! The test plays the guest, byte by byte, on loopback.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::*;

const SWITCHING: &str = "HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n";

#[derive(Clone)]
struct Loopback(SocketAddr, CancellationToken);

impl Dial for Loopback {
    async fn agent(&self) -> io::Result<TcpStream> {
        TcpStream::connect(self.0).await
    }

    async fn ended(&self) {
        self.1.cancelled().await;
    }
}

struct Harness {
    guest: Arc<GuestClient<Loopback>>,
    agent: TcpListener,
    end: CancellationToken,
}

impl Harness {
    /// The client is limited to one connection to a port.
    async fn new() -> Self {
        let agent = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let end = CancellationToken::new();
        let dialer = Loopback(agent.local_addr().unwrap(), end.clone());
        Self { guest: GuestClient::with_port_limit(dialer, 1).into(), agent, end }
    }

    fn send(&self, port: u16) -> JoinHandle<Result<StatusCode, &'static str>> {
        let request = Request::get("/page").header(PORT_HEADER, port).body(Body::empty()).unwrap();
        let guest = self.guest.clone();
        tokio::spawn(async move { guest.send(request).await.map(|response| response.status()) })
    }

    async fn accept(&self) -> TcpStream {
        self.agent.accept().await.unwrap().0
    }
}

/// Reads a head that starts with `expected`, and answers it.
async fn exchange(peer: &mut TcpStream, expected: &str, answer: &str) {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(peer.read_u8().await.unwrap().into());
    }
    assert!(head.starts_with(expected) && !head.contains(PORT_HEADER), "{head}");
    peer.write_all(answer.as_bytes()).await.unwrap();
}

#[tokio::test]
async fn a_port_is_reached_through_a_tunnel_that_is_used_again() {
    let harness = Harness::new().await;
    let first = harness.send(80);
    let mut peer = harness.accept().await;
    exchange(&mut peer, "GET /tunnel?port=80 ", SWITCHING).await;
    exchange(&mut peer, "GET /page ", "HTTP/1.1 204 Done\r\n\r\n").await;
    assert_eq!(first.await.unwrap(), Ok(StatusCode::NO_CONTENT));
    tokio::task::yield_now().await;

    let second = harness.send(80);
    exchange(&mut peer, "GET /page ", "HTTP/1.1 204 Done\r\n\r\n").await;
    assert_eq!(second.await.unwrap(), Ok(StatusCode::NO_CONTENT));
}

#[tokio::test]
async fn a_closed_port_is_refused_and_takes_no_room() {
    let harness = Harness::new().await;
    for _ in 0..2 {
        let sent = harness.send(80);
        let closed = "HTTP/1.1 502 Closed\r\ncontent-length: 2\r\n\r\n{}";
        exchange(&mut harness.accept().await, "GET /tunnel", closed).await;
        assert_eq!(sent.await.unwrap(), Err(REFUSAL_PORT_CLOSED));
    }
}

#[tokio::test]
async fn ports_that_are_full_leave_room_for_the_agent() {
    let harness = Harness::new().await;
    let _waiting = harness.send(80);
    let _peer = harness.accept().await;
    assert_eq!(harness.send(81).await.unwrap(), Err(REFUSAL_BUSY));
    let command = harness.send(AGENT_PORT);
    exchange(&mut harness.accept().await, "GET /page ", "HTTP/1.1 204 Done\r\n\r\n").await;
    assert_eq!(command.await.unwrap(), Ok(StatusCode::NO_CONTENT));
}

#[tokio::test]
async fn only_a_request_that_the_guest_has_not_seen_is_told_no_run() {
    let harness = Harness::new().await;
    let seen = harness.send(AGENT_PORT);
    let mut peer = harness.accept().await;
    exchange(&mut peer, "GET /page ", "").await;
    harness.end.cancel();
    assert_eq!(seen.await.unwrap(), Err(REFUSAL_NO_ANSWER));
    assert_eq!(harness.send(AGENT_PORT).await.unwrap(), Err(REFUSAL_NO_RUN));
}

#[tokio::test]
async fn what_a_muted_guest_says_is_heard_only_if_it_goes_on() {
    for goes_on in [true, false] {
        let harness = Harness::new().await;
        let sent = harness.send(AGENT_PORT);
        let mut peer = harness.accept().await;
        harness.guest.mute(true);
        exchange(&mut peer, "GET /page ", "HTTP/1.1 204 Done\r\nconnection: close\r\n\r\n").await;
        // The worker hangs up once it has read the answer.
        assert_eq!(peer.read(&mut [0]).await.unwrap(), 0);
        if goes_on {
            harness.guest.mute(false)
        } else {
            harness.end.cancel()
        }
        let expected = if goes_on { Ok(StatusCode::NO_CONTENT) } else { Err(REFUSAL_NO_ANSWER) };
        assert_eq!(sent.await.unwrap(), expected);
    }
}

#[tokio::test]
async fn an_upgrade_carries_bytes_until_the_run_ends() {
    let harness = Harness::new().await;
    let front = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let guest = harness.guest.clone();
    let mut client = TcpStream::connect(front.local_addr().unwrap()).await.unwrap();
    let app = axum::Router::new().fallback(async move |request: Request| guest.send(request).await);
    tokio::spawn(axum::serve(front, app).into_future());

    client.write_all(b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n").await.unwrap();
    let mut peer = harness.accept().await;
    exchange(&mut peer, "GET / ", SWITCHING).await;
    exchange(&mut client, "HTTP/1.1 101", "ping\r\n\r\n").await;
    exchange(&mut peer, "ping", "pong\r\n\r\n").await;
    exchange(&mut client, "pong", "").await;
    harness.end.cancel();
    assert_eq!(client.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[tokio::test]
async fn an_upload_that_was_answered_and_never_read_ends_with_its_run() {
    let harness = Harness::new().await;
    let (reading, dropped) = tokio::sync::oneshot::channel::<()>();
    let endless = stream::repeat_with(move || {
        let _reading = &reading;
        io::Result::Ok(Bytes::from_static(&[0; 1 << 16]))
    });
    let request = Request::post("/files").body(Body::from_stream(endless)).unwrap();
    let (response, _peer) = tokio::join!(harness.guest.send(request), async {
        let mut peer = harness.accept().await;
        exchange(&mut peer, "POST /files ", "HTTP/1.1 204 Done\r\n\r\n").await;
        peer
    });
    drop(response.unwrap());
    harness.end.cancel();
    tokio::time::timeout(Duration::from_secs(60), dropped).await.unwrap().unwrap_err();
}

#[tokio::test]
async fn a_body_that_the_end_of_its_run_cuts_short_is_an_error() {
    let whole = fail_if_ended(Body::from("all").into_data_stream(), std::future::pending());
    assert_eq!(whole.try_collect::<Vec<_>>().await.unwrap(), ["all"]);

    let endless = stream::pending();
    let cut = fail_if_ended(endless, async {}).try_collect::<Vec<_>>().await;
    assert_eq!(cut.unwrap_err().to_string(), "the run ended");
}
