//! Deals with a body that its request was refused without.
//!
//! Left alone, hyper closes the connection after an answer that promises to keep it, and the
//! client's next request fails for no reason that it can see.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use futures::{TryStreamExt, future};
use http::HeaderValue;
use http::header::{CONNECTION, EXPECT};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Frame, SizeHint};
use tokio::sync::oneshot;
use tokio::time::timeout;

const MAX_DRAINED_BYTES: usize = 16 << 20;
const DRAIN_WITHIN: Duration = Duration::from_secs(1);

/// Reads a modest remainder away, so that a client which is still sending gets to see the answer.
/// Past that, the answer says that the connection ends.
pub async fn drain(request: Request, next: Next) -> Response {
    // Such a client sends nothing until it is read from.
    let waits = request.headers().contains_key(EXPECT);
    let (owner, mut returned) = oneshot::channel();
    let request = request.map(|body| Body::new(ReturnedOnDrop { body, owner: Some(owner) }));
    let mut response = next.run(request).await;
    if let Ok(rest) = returned.try_recv() {
        let rest = Limited::new(rest, MAX_DRAINED_BYTES).into_data_stream();
        let drained = timeout(DRAIN_WITHIN, rest.try_for_each(|_| future::ok(())));
        if waits || !matches!(drained.await, Ok(Ok(()))) {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
    }
    response
}

/// Goes back to its owner if it is dropped before its end.
struct ReturnedOnDrop {
    body: Body,
    owner: Option<oneshot::Sender<Body>>,
}

impl HttpBody for ReturnedOnDrop {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.owner.take_if(|_| frame.is_none());
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for ReturnedOnDrop {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take().filter(|_| !self.body.is_end_stream()) {
            _ = owner.send(std::mem::take(&mut self.body));
        }
    }
}
