//! The loop that serves one guest's traffic.
//!
//! A single future does all of the work, and spawns nothing. So one check before each poll can stop
//! every byte, dropping the future ends every connection, and a guest can keep at most one thread
//! busy.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use forkyard_net::Outlet;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, sleep_until};

use crate::packet::{Packet, Reader};
use crate::session::{Session, Task};
use crate::{datagrams, streams};

const RECHECK_AFTER: Duration = Duration::from_millis(50);
/// The wait after a failed accept, which would otherwise spin while the process is out of
/// descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(200);

pub async fn serve(session: Session, may_act: impl Fn() -> bool) {
    let mut running = pin!(run(Arc::new(session)));
    let mut step = |context: &mut std::task::Context| match may_act() {
        true => running.as_mut().poll(context).map(|()| true),
        false => Poll::Ready(false),
    };
    while !poll_fn(&mut step).await {
        sleep(RECHECK_AFTER).await;
    }
}

async fn run(session: Arc<Session>) {
    let mut work = FuturesUnordered::<Task>::new();
    let mut packet = [0; Outlet::MTU];
    let mut reader = Reader::default();
    let mut read_at = None;
    let mut accept_at = None;
    loop {
        tokio::select! {
            Some(()) = work.next() => {}
            accepted = after(accept_at, session.outlet.accept()) => {
                accept_at = accepted.is_err().then(|| Instant::now() + ACCEPT_BACKOFF);
                accepted.into_iter().for_each(|stream| streams::hand_over(&session, stream));
            }
            length = after(read_at, session.outlet.receive(&mut packet)) => {
                let packet = match length {
                    Ok(length) => &packet[..length],
                    Err(error) => return tracing::error!(%error, "the guest's way out is lost"),
                };
                let wait = session.limits.packets.consume_duration(1);
                read_at = (!wait.is_zero()).then(|| Instant::now() + wait);
                work.extend(match reader.read(packet) {
                    Some(Packet::Syn { endpoints, sequence }) => {
                        streams::open(&session, endpoints, sequence, packet)
                    }
                    Some(Packet::Datagram { endpoints, payload }) => {
                        datagrams::send(&session, endpoints, payload)
                    }
                    None => None,
                });
            }
        }
    }
}

async fn after<T>(moment: Option<Instant>, work: impl Future<Output = T>) -> T {
    if let Some(moment) = moment {
        sleep_until(moment).await;
    }
    work.await
}
