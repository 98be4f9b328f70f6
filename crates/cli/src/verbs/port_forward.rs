//! `port-forward`.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use forkyard_agent_protocol::envd;
use forkyard_model::SandboxId;
use futures::future::try_join_all;
use serde_json::json;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::client::guest::Guest;
use crate::options::Shared;
use crate::terminal::print_error;

/// Each connection takes two descriptors, of the 1,024 that a process often has. Further
/// connections wait.
const MAX_CONNECTIONS: usize = 256;
const BUFFER_BYTES: usize = 64 << 10;
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct PortForward {
    /// The sandbox to reach
    id: SandboxId,
    /// A port in the sandbox, or LOCAL:PORT. A local port of 0 takes any that is free
    #[arg(required = true, value_name = "[LOCAL:]PORT")]
    ports: Vec<Mapping>,
    /// The address to listen on. Whoever can reach it can reach the sandbox's port
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct Mapping {
    local: u16,
    remote: u16,
}

impl FromStr for Mapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        let local = if local.is_empty() { Ok(0) } else { local.parse() };
        match (local, remote.parse::<NonZeroU16>()) {
            (Ok(local), Ok(remote)) => Ok(Self { local, remote: remote.get() }),
            _ => Err("expected a port from 1 to 65535, or LOCAL:PORT such as 8080:80"),
        }
    }
}

impl PortForward {
    /// Forwards until it is interrupted, also through pauses and rollbacks.
    pub async fn run(self) -> Result<()> {
        let guest = self.shared.api()?.open(&self.id, envd::DEFAULT_USER).await?;
        let mut listeners = Vec::new();
        for &Mapping { local, remote } in &self.ports {
            let address = SocketAddr::new(self.address, local);
            let listener = TcpListener::bind(address).await.with_context(|| {
                format!("cannot listen on {address} (0:{remote} takes any free port)")
            })?;
            listeners.push((listener, remote));
        }
        for (listener, port) in &listeners {
            let address = listener.local_addr()?;
            let line = || format!("{address} -> {port}\n");
            self.shared.report(&json!({"address": address, "port": port}), line)?;
        }
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let serving =
            listeners.iter().map(|(listener, port)| serve(listener, *port, &guest, &room));
        try_join_all(serving).await.map(drop)
    }
}

async fn serve(
    listener: &TcpListener,
    port: u16,
    guest: &Guest,
    room: &Arc<Semaphore>,
) -> Result<()> {
    loop {
        let mut client = match listener.accept().await {
            Ok((client, _)) => client,
            Err(error) => {
                print_error(&format!("cannot accept a connection for port {port}: {error}"));
                tokio::time::sleep(ACCEPT_AGAIN_AFTER).await;
                continue;
            }
        };
        let turn = room.clone().acquire_owned().await?;
        let guest = guest.clone();
        tokio::spawn(async move {
            if !carry(&mut client, &guest, port).await {
                // The connection is reset, so that the client does not take a broken stream for a
                // complete one.
                _ = client.set_zero_linger();
            }
            drop(turn);
        });
    }
}

/// Returns true if both directions came to an orderly end. Either direction goes on after the other
/// has ended.
async fn carry(client: &mut TcpStream, guest: &Guest, port: u16) -> bool {
    _ = client.set_nodelay(true);
    match guest.tunnel(port).await {
        Ok(mut tunnel) => {
            let copy =
                copy_bidirectional_with_sizes(client, &mut tunnel, BUFFER_BYTES, BUFFER_BYTES);
            copy.await.is_ok()
        }
        Err(error) => {
            print_error(&format!("cannot reach port {port}: {error:#}"));
            false
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_is_one_port_or_two() {
        for (text, local, remote) in [("80", 80, 80), ("8080:80\r", 8080, 80), (":80", 0, 80)] {
            assert_eq!(text.parse(), Ok(Mapping { local, remote }));
        }
        for text in ["", "0", "80:0", "80:", "65536", "a:80", "1:2:3"] {
            assert!(text.parse::<Mapping>().is_err(), "{text}");
        }
    }
}
