//! One hop of an upgraded connection, on its way from a client to a guest.

use std::io;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto::upgrade::downcast;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long the callee may be silent after the caller has finished sending. A caller that has gone
/// looks like one that has only finished. Without this limit, a guest that says nothing more would
/// keep its connection, and so its sandbox in use, for ever.
const HALF_CLOSED_SILENCE: Duration = Duration::from_secs(300);
const BUFFER_BYTES: usize = 16 << 10;

/// Carries bytes both ways until both directions have ended. If one fails or `cut` comes first, the
/// caller is reset, or under TLS closed with no `close_notify`, so that it cannot take half a
/// stream for the whole. Each piece of the answer waits for `gate`. `caller` must come from
/// hyper-util's server.
pub async fn splice<F: Future<Output = ()>>(
    caller: OnUpgrade,
    callee: OnUpgrade,
    gate: impl Fn() -> F,
    cut: impl Future<Output = ()>,
) {
    let Ok((caller, callee)) = tokio::try_join!(caller, callee) else { return };
    let callee = TokioIo::new(callee);
    match downcast::<TokioIo<TcpStream>>(caller) {
        Ok(plain) => {
            let early = plain.read_buf;
            let mut caller = plain.io.into_inner();
            let (from_caller, to_caller) = caller.split();
            if !ends_cleanly(carry(early.chain(from_caller), to_caller, callee, gate), cut).await {
                _ = caller.set_zero_linger();
            }
        }
        Err(tls) => {
            let (from_caller, to_caller) = tokio::io::split(TokioIo::new(tls));
            ends_cleanly(carry(from_caller, to_caller, callee, gate), cut).await;
        }
    }
}

async fn ends_cleanly(
    carried: impl Future<Output = io::Result<()>>,
    cut: impl Future<Output = ()>,
) -> bool {
    tokio::select! {
        carried = carried => carried.is_ok(),
        () = cut => false,
    }
}

async fn carry<F: Future<Output = ()>>(
    mut from_caller: impl AsyncRead + Unpin,
    mut to_caller: impl AsyncWrite + Unpin,
    callee: impl AsyncRead + AsyncWrite,
    gate: impl Fn() -> F,
) -> io::Result<()> {
    let (mut from_callee, mut to_callee) = tokio::io::split(callee);
    let (sending, mut sent) = tokio::sync::watch::channel(());
    let request = async {
        tokio::io::copy(&mut from_caller, &mut to_callee).await?;
        drop(sending);
        to_callee.shutdown().await
    };
    let answer = async {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let length = tokio::select! {
                length = from_callee.read(&mut buffer) => length?,
                _ = sent.changed() => {
                    timeout(HALF_CLOSED_SILENCE, from_callee.read(&mut buffer)).await??
                }
            };
            gate().await;
            if length == 0 {
                return to_caller.shutdown().await;
            }
            to_caller.write_all(&buffer[..length]).await?;
            to_caller.flush().await?;
        }
    };
    tokio::try_join!(request, answer).map(drop)
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_ends_a_connection_only_once_its_caller_has_finished() {
        let (mut client, caller) = tokio::io::duplex(8);
        let (callee, mut guest) = tokio::io::duplex(8);
        let (from_caller, to_caller) = tokio::io::split(caller);
        let carried = tokio::spawn(carry(from_caller, to_caller, callee, || async {}));
        sleep(HALF_CLOSED_SILENCE * 2).await;
        client.shutdown().await.unwrap();
        assert_eq!(guest.read(&mut [0]).await.unwrap(), 0);
        for byte in 0..3 {
            sleep(HALF_CLOSED_SILENCE / 2).await;
            guest.write_u8(byte).await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), byte);
        }
        assert_eq!(carried.await.unwrap().unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
