//! The host's side of the handshake that makes a restored guest its own machine.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use forkyard_guest::handshake::{Identity, MAX_REPLY_BYTES, Reply, Request, VERSION};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::codec::{FramedRead, LinesCodec};

/// A guest's clock is behind by at most the time that its answer took. Past this, it is set again.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);
const CLOCK_CORRECTIONS: usize = 4;

/// Replies to other requests, which a snapshot can hold, are passed over up to this number.
const MAX_STRAY_REPLIES: usize = 8;

/// Its errors complete "the guest's agent ...".
pub struct AgentLine(FramedRead<UnixStream, LinesCodec>);

impl AgentLine {
    pub fn new(line: UnixStream) -> Self {
        Self(FramedRead::new(line, LinesCodec::new_with_max_length(MAX_REPLY_BYTES)))
    }

    /// Sets the guest's clock and, with an identity, makes it a new machine.
    pub async fn greet(&mut self, identity: Option<Identity>) -> Result<(), String> {
        let mut took = self.ask(identity, false).await?;
        for _ in 0..CLOCK_CORRECTIONS {
            if took <= CLOCK_TOLERANCE {
                break;
            }
            took = self.ask(None, false).await?;
        }
        Ok(())
    }

    /// Has the guest write all that it has cached to its disk.
    pub async fn flush(&mut self) -> Result<(), String> {
        self.ask(None, true).await.map(drop)
    }

    async fn ask(&mut self, identity: Option<Identity>, flush: bool) -> Result<Duration, String> {
        let started = Instant::now();
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let (nonce, unix_nanos) = (rand::random(), now.as_nanos() as u64);
        let request = Request { version: VERSION, nonce, unix_nanos, identity, flush };
        let mut line = serde_json::to_vec(&request).map_err(|e| format!("cannot be asked: {e}"))?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line).await.map_err(|e| format!("cannot be reached: {e}"))?;
        for _ in 0..=MAX_STRAY_REPLIES {
            let line = self.0.next().await.ok_or("hung up")?;
            let line = line.map_err(|error| format!("answered wrongly: {error}"))?;
            match serde_json::from_str::<Reply>(&line).ok().filter(|reply| reply.nonce == nonce) {
                Some(Reply { error: None, .. }) => return Ok(started.elapsed()),
                Some(Reply { error: Some(error), .. }) => {
                    return Err(format!("refused: {error:?}"));
                }
                None => {}
            }
        }
        Err("did not answer what it was asked".into())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, BufReader};

    use super::*;

    /// Plays a guest that answers the first request with whatever `answer` makes of its nonce.
    async fn introduce_to(answer: fn(u64) -> String) -> Result<(), String> {
        let (host, guest) = UnixStream::pair().unwrap();
        tokio::spawn(async move {
            let mut guest = BufReader::new(guest);
            let mut line = String::new();
            while guest.read_line(&mut line).await.is_ok_and(|length| length > 0) {
                let request: Request = serde_json::from_str(&std::mem::take(&mut line)).unwrap();
                _ = guest.write_all(answer(request.nonce).as_bytes()).await;
            }
        });
        let (sandbox_id, template, entropy, env, authority) = Default::default();
        AgentLine::new(host)
            .greet(Some(Identity { sandbox_id, template, entropy, env, authority }))
            .await
    }

    fn reply(nonce: u64) -> String {
        format!("{{\"version\":1,\"nonce\":{nonce},\"error\":null}}\n")
    }

    #[tokio::test]
    async fn a_reply_left_in_the_snapshot_is_passed_over() {
        assert_eq!(introduce_to(|nonce| reply(!nonce) + &reply(nonce)).await, Ok(()));
    }

    #[tokio::test]
    async fn a_guest_that_floods_or_lies_is_refused() {
        let long = introduce_to(|_| "x".repeat(1 << 20)).await.unwrap_err();
        assert!(long.starts_with("answered wrongly"), "{long}");
        let stray = introduce_to(|nonce| reply(!nonce).repeat(100)).await.unwrap_err();
        assert_eq!(stray, "did not answer what it was asked");
    }
}
