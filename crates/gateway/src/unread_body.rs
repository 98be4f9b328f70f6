//! Drains the body of a request that was refused before its body was read.
//!
//! If the body is left unread, hyper closes the connection after an answer that promised to keep it
//! open, and the client's next request fails for no reason that the client can see.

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

/// Reads and discards the rest of the body, so that a client which is still sending gets to see the
/// answer. If the rest is too long or too slow, the answer says that the connection closes.
pub async fn drain(request: Request, next: Next) -> Response {
    // A client that sent `Expect` sends no body until the gateway reads from it.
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

/// A body that is sent back to [`drain`] if it is dropped before its end.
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
