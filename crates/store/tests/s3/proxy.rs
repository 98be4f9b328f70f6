//! A proxy in front of Garage, which injects faults into the requests that a test picks.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Status(u16),
    /// Closes the connection when Garage has acted, and before it is heard.
    Hangup,
    Stall,
    /// Sends half of the body, and then nothing.
    StallInBody,
    /// Sends half of the body, and closes the connection.
    Cut,
    /// Sends half of the body, under a `Content-Length` to match.
    Short,
    FlipBit,
}

/// Each fault is used on the next request whose first line starts with its text.
type Plan = Arc<Mutex<VecDeque<(&'static str, Fault)>>>;

pub struct Proxy {
    pub endpoint: String,
    plan: Plan,
}

impl Proxy {
    pub async fn start(garage: &str) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let endpoint = format!("http://{}", listener.local_addr()?);
        let garage = garage.trim_start_matches("http://").to_owned();
        let plan = Plan::default();
        let proxy = Self { endpoint, plan: plan.clone() };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, garage.clone(), plan.clone()));
            }
        });
        Ok(proxy)
    }

    pub fn inject(&self, request: &'static str, faults: &[Fault]) {
        self.plan.lock().extend(faults.iter().map(|&fault| (request, fault)));
    }

    pub fn unused_faults(&self) -> usize {
        self.plan.lock().len()
    }
}

/// Relays the one request of a connection.
async fn relay(client: TcpStream, garage: String, plan: Plan) -> Result<()> {
    let mut client = BufReader::new(client);
    let head = read_head(&mut client).await?;
    let mut body = vec![0; content_length(&head).unwrap_or(0)];
    client.read_exact(&mut body).await?;
    let fault = {
        let mut plan = plan.lock();
        let next = plan.iter().position(|(request, _)| head.starts_with(request));
        next.and_then(|at| plan.remove(at)).map(|(_, fault)| fault)
    };
    match fault {
        Some(Fault::Status(status)) => {
            // The AWS SDK asks again after `SlowDown`, whatever its status.
            let code = if status == 403 { "AccessDenied" } else { "SlowDown" };
            let body = format!("<Error><Code>{code}</Code></Error>");
            let head = format!("HTTP/1.1 {status} No\r\ncontent-length: {}\r\n", body.len());
            let answer = format!("{head}connection: close\r\n\r\n{body}");
            return Ok(client.write_all(answer.as_bytes()).await?);
        }
        Some(Fault::Stall) => return std::future::pending().await,
        _ => {}
    }

    let mut server = BufReader::new(TcpStream::connect(garage).await?);
    server.write_all(format!("{head}connection: close\r\n\r\n").as_bytes()).await?;
    server.write_all(&body).await?;
    let mut head = read_head(&mut server).await?;
    let mut body = Vec::new();
    server.read_to_end(&mut body).await?;
    let whole = body.len();
    let half = body.len() / 2;
    match fault {
        Some(Fault::Hangup) => return Ok(()),
        Some(Fault::Cut | Fault::StallInBody) => body.truncate(half),
        Some(Fault::Short) => {
            body.truncate(half);
            head = head.replace(&format!("length: {whole}\r"), &format!("length: {half}\r"));
        }
        Some(Fault::FlipBit) => *body.get_mut(half).context("no body")? ^= 1,
        _ => {}
    }
    client.write_all(&[head.as_bytes(), b"\r\n", &body].concat()).await?;
    if fault == Some(Fault::StallInBody) {
        std::future::pending::<()>().await;
    }
    Ok(())
}

/// Reads an HTTP head, and leaves out the empty line that ends it.
async fn read_head(from: &mut BufReader<TcpStream>) -> Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(from.read_line(&mut head).await? > 0, "the connection was closed");
    }
    head.truncate(head.len() - 2);
    Ok(head)
}

fn content_length(head: &str) -> Option<usize> {
    head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
}
