//! A TCP relay that limits bandwidth and adds latency, since not every kernel can delay packets.
//!
//! All connections share the rate, and each direction has its own.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

const PIECE_BYTES: usize = 128 << 10;
/// The most pieces that one connection may have in flight. It is more than enough to fill the link.
const MAX_PIECES: usize = 256;
/// How far ahead of the wire a sender may be. It covers a timer's lateness.
const QUEUE: Duration = Duration::from_millis(5);

struct Direction {
    bytes_a_second: f64,
    delay: Duration,
    /// When the last byte that this direction has accepted will have been sent.
    free_at: Mutex<Instant>,
}

pub async fn run(to_port: u16, megabits: u32, round_trip_ms: u64) -> Result<()> {
    let round_trip = Duration::from_millis(round_trip_ms);
    let directions = Arc::new([(); 2].map(|()| Direction {
        bytes_a_second: f64::from(megabits) * 1e6 / 8.0,
        delay: round_trip / 2,
        free_at: Mutex::new(Instant::now()),
    }));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    println!("{}", listener.local_addr()?.port());
    loop {
        let mut client = listener.accept().await?.0;
        let directions = directions.clone();
        tokio::spawn(async move {
            // This delay stands for TCP's handshake.
            sleep(round_trip).await;
            let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, to_port)).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            let (from_client, to_client) = client.split();
            let (from_server, to_server) = server.split();
            let [up, down] = &*directions;
            tokio::try_join!(up.carry(from_client, to_server), down.carry(from_server, to_client))
        });
    }
}

impl Direction {
    async fn carry(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Result<()> {
        let (sent, mut arriving) = mpsc::channel(MAX_PIECES);
        let send = async move {
            loop {
                let mut piece = Vec::with_capacity(PIECE_BYTES);
                if from.read_buf(&mut piece).await? == 0 {
                    return anyhow::Ok(());
                }
                let left = self.reserve(piece.len());
                sent.send((left + self.delay, piece)).await?;
                wait_until(left - QUEUE).await;
            }
        };
        let deliver = async {
            while let Some((arrival, piece)) = arriving.recv().await {
                wait_until(arrival).await;
                to.write_all(&piece).await?;
            }
            Ok(to.shutdown().await?)
        };
        tokio::try_join!(send, deliver).map(drop)
    }

    fn reserve(&self, bytes: usize) -> Instant {
        let mut free_at = self.free_at.lock();
        let sending = Duration::from_secs_f64(bytes as f64 / self.bytes_a_second);
        *free_at = Instant::now().max(*free_at) + sending;
        *free_at
    }
}

/// Skips the timer for a moment that has passed, since the timer would still wait for its next
/// tick.
async fn wait_until(moment: Instant) {
    if moment > Instant::now() {
        sleep_until(moment).await;
    }
}
