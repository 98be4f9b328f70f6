//! Counts the requests that a connection has under way.
//!
//! A request counts until the last piece of its answer has left the server's buffers, so a client
//! that reads slowly is not taken for one that is idle.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use bytes::{Buf, Bytes};
use hyper::body::{Frame, SizeHint};
use tokio::sync::watch;
use tokio::time::timeout;

#[derive(Default)]
pub struct Activity(watch::Sender<Requests>);

#[derive(Default)]
struct Requests {
    under_way: usize,
    has_had_one: bool,
}

/// One request and its answer.
pub struct Exchange(watch::Sender<Requests>);

/// An answer's body, or a piece of it, which keeps its request counted.
pub struct Counted<T>(T, Arc<Exchange>);

impl Activity {
    pub fn begin(&self) -> Exchange {
        self.0.send_modify(|requests| {
            requests.under_way += 1;
            requests.has_had_one = true;
        });
        Exchange(self.0.clone())
    }

    /// Resolves once no request has been under way for `first`, or for `next` if there has been one.
    pub async fn idle_for(&self, first: Duration, next: Duration) {
        let mut requests = self.0.subscribe();
        loop {
            let idle = requests.wait_for(|requests| requests.under_way == 0);
            let idle_timeout = if idle.await.is_ok_and(|it| it.has_had_one) { next } else { first };
            if timeout(idle_timeout, requests.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl Exchange {
    pub fn until_sent(self, body: Body) -> Counted<Body> {
        Counted(body, Arc::new(self))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.0.send_modify(|requests| requests.under_way -= 1);
    }
}

impl hyper::body::Body for Counted<Body> {
    type Data = Counted<Bytes>;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Self::Data>, axum::Error>>> {
        let polled = Pin::new(&mut self.0).poll_frame(context);
        polled.map_ok(|frame| frame.map_data(|piece| Counted(piece, self.1.clone())))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Buf for Counted<Bytes> {
    fn remaining(&self) -> usize {
        self.0.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.0.chunk()
    }

    fn advance(&mut self, bytes: usize) {
        self.0.advance(bytes);
    }
}
