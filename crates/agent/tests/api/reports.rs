use std::net::TcpListener;

use forkyard_agent_protocol::metrics::Metrics;
use forkyard_agent_protocol::ports::Port;

use crate::agent::Agent;

#[tokio::test]
async fn the_log_has_what_was_and_a_follower_gets_what_comes() {
    let agent = Agent::start();
    agent.run("echo oops >&2; exit 3").await;
    let expected =
        ["Start /bin/bash -c echo oops >&2; exit 3", "Stderr oops\n", "End exit status 3"];
    assert_eq!(agent.log().await, expected);

    let mut follower = agent.get("/logs?follow=true").send().await.unwrap();
    agent.run("mkfifo gate; (read -r <gate; echo $((6 * 7))) &").await;
    agent.run("echo >gate").await;
    let mut seen = String::new();
    while !seen.contains(r#""text":"42\n""#) {
        seen += str::from_utf8(&follower.chunk().await.unwrap().unwrap()).unwrap();
    }
    assert!(seen.contains("exit status 3"));
    assert_eq!(agent.get("/logs?follow=maybe").send().await.unwrap().status(), 400);
}

#[tokio::test]
async fn a_port_that_listens_is_listed_and_one_that_only_connects_is_not() {
    let agent = Agent::start();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let ports: Vec<Port> = agent.get("/ports").send().await.unwrap().json().await.unwrap();
    let listed = [listener.local_addr(), client.local_addr()]
        .map(|address| ports.contains(&Port { port: address.unwrap().port() }));
    assert_eq!(listed, [true, false]);
}

#[tokio::test]
async fn metrics_are_within_their_totals() {
    let agent = Agent::start();
    let used: Metrics = agent.get("/metrics").send().await.unwrap().json().await.unwrap();
    assert!(used.cpu_count > 0 && (0.0..=100.0).contains(&used.cpu_used_pct), "{used:?}");
    assert!((1 << 20..used.mem_total).contains(&used.mem_used), "{used:?}");
    assert!(used.disk_total > 0 && used.disk_used <= used.disk_total, "{used:?}");
}
