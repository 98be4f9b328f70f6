//! One command's output, to any number of clients, in bounded memory.
//!
//! The fastest client sets the command's pace, so a lone client loses nothing however slowly it
//! reads, and a stalled one delays nobody. A client that falls [`BACKLOG_CHUNKS`] behind the
//! fastest is ended with an error, never given a gap. With no client, output is dropped.

use forkyard_agent_protocol::envd::{Code, Exit, Output, ProcessEvent, RpcError};
use tokio::sync::{broadcast, watch};

/// How far the command may run ahead of its fastest client.
const WINDOW_CHUNKS: u64 = 4;
/// How far a client may fall behind the fastest, which is 8 MiB of full chunks.
const BACKLOG_CHUNKS: usize = 256;

type Event = Result<ProcessEvent, RpcError>;

#[derive(Default)]
struct Progress {
    published: u64,
    /// How many events the fastest client has taken.
    furthest: u64,
    clients: usize,
    finished: bool,
}

pub struct Fanout {
    events: broadcast::Sender<Event>,
    progress: watch::Sender<Progress>,
}

pub struct Subscription {
    events: broadcast::Receiver<Event>,
    progress: watch::Sender<Progress>,
    position: u64,
}

impl Fanout {
    pub fn new() -> Self {
        Self { events: broadcast::Sender::new(BACKLOG_CHUNKS), progress: watch::Sender::default() }
    }

    /// Follows the output from now on.
    pub fn subscribe(&self) -> Subscription {
        let position = self.progress.borrow().published;
        self.progress.send_modify(|progress| {
            progress.clients += 1;
            progress.furthest = position;
        });
        Subscription { events: self.events.subscribe(), progress: self.progress.clone(), position }
    }

    pub fn publish(&self, output: Output) {
        self.progress.send_modify(|progress| progress.published += 1);
        let _ = self.events.send(Ok(ProcessEvent::Data(output)));
    }

    pub fn finish(&self, outcome: Result<Exit, RpcError>) {
        self.progress.send_modify(|progress| progress.finished = true);
        let _ = self.events.send(outcome.map(ProcessEvent::End));
    }

    /// Waits until more output is wanted.
    pub async fn wait_until_wanted(&self) {
        self.until(|now| now.clients == 0 || now.published < now.furthest + WINDOW_CHUNKS).await;
    }

    pub async fn finished(&self) {
        self.until(|now| now.finished).await;
    }

    async fn until(&self, condition: impl FnMut(&Progress) -> bool) {
        let _ = self.progress.subscribe().wait_for(condition).await;
    }
}

impl Subscription {
    /// Nothing follows an `End` or an error. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> Event {
        let event = self.events.recv().await.map_err(|_| {
            let message = "this client fell too far behind another that reads the same command";
            RpcError::new(Code::ResourceExhausted, message)
        })?;
        self.position += 1;
        self.progress.send_modify(|now| now.furthest = now.furthest.max(self.position));
        event
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.progress.send_modify(|progress| progress.clients -= 1);
    }
}

#[cfg(test)]
mod tests {
    use forkyard_agent_protocol::envd::Base64;
    use futures::FutureExt;

    use super::*;

    fn chunk() -> Output {
        Output::Stdout(Base64("y\n".into()))
    }

    #[tokio::test]
    async fn a_lone_client_sets_the_pace_until_it_leaves() {
        let fanout = Fanout::new();
        let client = fanout.subscribe();
        (0..WINDOW_CHUNKS).for_each(|_| fanout.publish(chunk()));
        assert!(fanout.wait_until_wanted().now_or_never().is_none());
        drop(client);
        assert!(fanout.wait_until_wanted().now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_stalled_client_is_ended_and_delays_nobody() {
        let fanout = Fanout::new();
        let mut stalled = fanout.subscribe();
        let mut reading = fanout.subscribe();
        for _ in 0..=BACKLOG_CHUNKS {
            fanout.wait_until_wanted().await;
            fanout.publish(chunk());
            assert_eq!(reading.next().await, Ok(ProcessEvent::Data(chunk())));
        }
        assert_eq!(fanout.events.len(), BACKLOG_CHUNKS);
        assert_eq!(stalled.next().await.unwrap_err().code, Code::ResourceExhausted);
    }
}
