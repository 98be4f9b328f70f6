//! The host's side of its requests to a guest's agent: the handshake that makes a restored guest
//! its own machine, and the flush, freeze and thaw around a capture.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use forkyard_agent_protocol::handshake::{
    Feature, Identity, MAX_REPLY_BYTES, Reply, Request, VERSION,
};
use forkyard_agent_protocol::link::HANDSHAKE_PORT;
use forkyard_net::Dialer;
use futures::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::codec::{FramedRead, LinesCodec};

/// A guest's clock is behind by at most the time that its answer took. After an answer that is
/// slower than this, the clock is set again.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);
const CLOCK_CORRECTIONS: usize = 4;

/// A snapshot can contain replies to earlier requests. Up to this many are skipped.
const MAX_STRAY_REPLIES: usize = 8;

/// The timeout of the first attempt to connect. It doubles with each attempt, up to the maximum.
const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_millis(25);
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The errors of this client's calls complete "the guest's agent ...".
pub struct AgentClient {
    transport: Transport,
    /// The features in the agent's last reply. They are unknown until an adopted guest has
    /// answered.
    features: Option<Vec<Feature>>,
}

enum Transport {
    Serial(UnixStream),
    /// One connection for each request, under a VMM that has no serial device for the agent.
    Tcp(Dialer),
}

impl AgentClient {
    pub fn over(device: Option<UnixStream>, dialer: Dialer) -> Self {
        Self { transport: device.map_or(Transport::Tcp(dialer), Transport::Serial), features: None }
    }

    pub fn features(&self) -> &[Feature] {
        self.features.as_deref().unwrap_or_default()
    }

    /// Sets the guest's clock and thaws its processes. If there is an identity, the guest takes it
    /// on before the thaw.
    pub async fn greet(&mut self, identity: Option<Identity>) -> Result<(), String> {
        let mut took = self.ask(Request { identity, ..Request::default() }).await?;
        for _ in 0..CLOCK_CORRECTIONS {
            if took <= CLOCK_TOLERANCE {
                break;
            }
            took = self.ask(Request::default()).await?;
        }
        Ok(())
    }

    /// Has the guest write all that it has cached to its disk, and discard the disk's free blocks.
    /// See [`Request::release_memory`] for the argument.
    pub async fn flush(&mut self, release_memory: bool) -> Result<(), String> {
        self.ask(Request { flush: true, release_memory, ..Request::default() }).await.map(drop)
    }

    /// Whether the agent may support [`Self::freeze`], so that the request is worth a round trip.
    pub fn may_freeze(&self) -> bool {
        self.features.as_ref().is_none_or(|features| features.contains(&Feature::Freeze))
    }

    /// Keeps the guest's processes from running until it is next greeted, here or in a child.
    pub async fn freeze(&mut self) -> Result<(), String> {
        self.ask(Request { freeze: true, ..Request::default() }).await.map(drop)
    }

    /// Returns how long the answer took.
    async fn ask(&mut self, request: Request) -> Result<Duration, String> {
        let (features, took) = match &mut self.transport {
            Transport::Serial(line) => exchange(line, request).await?,
            Transport::Tcp(dialer) => exchange(dial(dialer).await, request).await?,
        };
        self.features = Some(features);
        Ok(took)
    }
}

/// Connects, and retries until the guest listens. While a guest boots, and for a moment after a
/// restore, packets are lost, and the kernel would wait a second before it sent another.
async fn dial(dialer: &Dialer) -> TcpStream {
    let mut connect_timeout = FIRST_CONNECT_TIMEOUT;
    loop {
        let connect = dialer.connect(HANDSHAKE_PORT);
        let until = Instant::now() + connect_timeout;
        if let Ok(Ok(line)) = timeout_at(until, connect).await {
            return line;
        }
        sleep_until(until).await;
        connect_timeout = MAX_CONNECT_TIMEOUT.min(2 * connect_timeout);
    }
}

/// Fills in the request's version, nonce and time. Returns the agent's features, and how long its
/// answer took.
async fn exchange(
    line: impl AsyncRead + AsyncWrite + Unpin,
    request: Request,
) -> Result<(Vec<Feature>, Duration), String> {
    let mut lines = FramedRead::new(line, LinesCodec::new_with_max_length(MAX_REPLY_BYTES));
    let started = Instant::now();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let nonce = rand::random();
    let unix_nanos = now.as_nanos() as u64;
    let request = Request { version: VERSION, nonce, unix_nanos, ..request };
    let mut line = serde_json::to_vec(&request).map_err(|e| format!("cannot be asked: {e}"))?;
    line.push(b'\n');
    lines.get_mut().write_all(&line).await.map_err(|e| format!("cannot be reached: {e}"))?;
    for _ in 0..=MAX_STRAY_REPLIES {
        let line = lines.next().await.ok_or("hung up")?;
        let line = line.map_err(|error| format!("answered wrongly: {error}"))?;
        match serde_json::from_str::<Reply>(&line).ok().filter(|reply| reply.nonce == nonce) {
            Some(Reply { error: None, features, .. }) => return Ok((features, started.elapsed())),
            Some(Reply { error: Some(error), .. }) => {
                return Err(format!("refused: {error:?}"));
            }
            None => {}
        }
    }
    Err("did not answer what it was asked".into())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, BufReader};

    use super::*;

    /// Plays a guest that answers the first request with whatever `answer` makes of its nonce.
    async fn introduce_to(answer: fn(u64) -> String) -> Result<AgentClient, String> {
        let (host, guest) = UnixStream::pair().unwrap();
        tokio::spawn(async move {
            let mut guest = BufReader::new(guest);
            let mut line = String::new();
            while guest.read_line(&mut line).await.is_ok_and(|length| length > 0) {
                let request: Request = serde_json::from_str(&std::mem::take(&mut line)).unwrap();
                _ = guest.write_all(answer(request.nonce).as_bytes()).await;
            }
        });
        let identity = Identity {
            sandbox_id: String::new(),
            template: String::new(),
            entropy: Default::default(),
            env: Default::default(),
            authority: None,
            mounts: Vec::new(),
        };
        let mut line = AgentClient { transport: Transport::Serial(host), features: None };
        assert!(line.may_freeze(), "an agent that has not answered yet may be a new one");
        line.greet(Some(identity)).await.map(|()| line)
    }

    fn reply(nonce: u64) -> String {
        format!("{{\"version\":1,\"nonce\":{nonce},\"error\":null}}\n")
    }

    #[tokio::test]
    async fn a_reply_left_in_the_snapshot_is_passed_over() {
        assert_eq!(introduce_to(|nonce| reply(!nonce) + &reply(nonce)).await.err(), None);
    }

    #[tokio::test]
    async fn only_an_agent_that_reports_the_feature_is_asked_to_freeze() {
        assert!(!introduce_to(reply).await.unwrap().may_freeze());
        let current = |nonce| serde_json::to_string(&Reply::to(nonce, None)).unwrap() + "\n";
        assert!(introduce_to(current).await.unwrap().may_freeze());
    }

    #[tokio::test]
    async fn a_guest_that_floods_or_lies_is_refused() {
        let long = introduce_to(|_| "x".repeat(1 << 20)).await.err().unwrap();
        assert!(long.starts_with("answered wrongly"), "{long}");
        let stray = introduce_to(|nonce| reply(!nonce).repeat(100)).await.err().unwrap();
        assert_eq!(stray, "did not answer what it was asked");
    }
}
