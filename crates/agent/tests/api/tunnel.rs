use std::io::ErrorKind;

use forkyard_agent_protocol::tunnel::PROTOCOL;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::agent::Agent;

/// Both ends of a tunnel. `early` is sent with the request.
async fn open(agent: &Agent, early: &str) -> (TcpStream, TcpStream) {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = server.local_addr().unwrap().port();
    let mut client = TcpStream::connect(agent.address).await.unwrap();
    let request = format!(
        "GET /tunnel?port={port} HTTP/1.1\r\nconnection: upgrade\r\nupgrade: {PROTOCOL}\r\n\r\n{early}"
    );
    client.write_all(request.as_bytes()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await.unwrap().into());
    }
    assert!(head.starts_with("HTTP/1.1 101"), "{head}");
    (client, server.accept().await.unwrap().0)
}

async fn rest(stream: &mut TcpStream) -> Result<String, ErrorKind> {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.map(|_| text).map_err(|error| error.kind())
}

#[tokio::test]
async fn each_direction_ends_on_its_own() {
    let agent = Agent::start();
    let (mut client, mut server) = open(&agent, "early, ").await;
    client.write_all(b"late").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(rest(&mut server).await.unwrap(), "early, late");
    server.write_all(b"answer").await.unwrap();
    drop(server);
    assert_eq!(rest(&mut client).await.unwrap(), "answer");
}

#[tokio::test]
async fn an_answer_arrives_though_its_server_hung_up_on_the_request() {
    let agent = Agent::start();
    let (mut client, mut server) = open(&agent, "").await;
    server.write_all(b"too large").await.unwrap();
    drop(server);
    client.write_all(&vec![0; 16 << 20]).await.unwrap();
    assert_eq!(rest(&mut client).await.unwrap(), "too large");
}

#[tokio::test]
async fn a_fork_ends_the_tunnels_that_it_inherits() {
    let agent = Agent::start();
    let (mut client, mut server) = open(&agent, "").await;
    agent.abort_connections().await;
    assert_eq!(rest(&mut client).await, Err(ErrorKind::ConnectionReset));
    assert_eq!(rest(&mut server).await.unwrap(), "");
}

#[tokio::test]
async fn a_tunnel_that_cannot_open_says_why() {
    let agent = Agent::start();
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = closed.local_addr().unwrap().port().into();
    for (port, protocol, status, words) in [
        (port, PROTOCOL, 502, "port is not open"),
        (port, "websocket", 400, PROTOCOL),
        (65536_u32, PROTOCOL, 400, "1 to 65535"),
    ] {
        let request = agent.get(&format!("/tunnel?port={port}")).header("upgrade", protocol);
        let response = request.header("connection", "upgrade").send().await.unwrap();
        assert_eq!(response.status(), status);
        assert!(response.text().await.unwrap().contains(words));
    }
}
