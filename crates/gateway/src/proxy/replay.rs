//! A request's body, kept so that it can be sent again if a worker turns the request away.
//!
//! A small body is buffered whole. Any other is left unread until the worker asks for it with `100
//! Continue`, so that an upload of any size can be sent again with none of it stored.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use futures::{TryStreamExt, stream};
use http::header::EXPECT;
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::api_error::ApiError;

const MAX_BUFFERED_BYTES: usize = 64 << 10;

pub enum ReplayableBody {
    Buffered(Bytes),
    /// The slot is empty once an attempt has begun to send the body.
    Unread(Arc<Mutex<Option<Body>>>),
}

/// Decides whether one attempt may read an unread body. A gate that is dropped unopened leaves the
/// body to the next attempt.
pub struct Gate(watch::Sender<Option<bool>>);

impl ReplayableBody {
    pub async fn of(body: Body) -> Result<Self, ApiError> {
        match body.size_hint().exact() {
            Some(length) if length <= MAX_BUFFERED_BYTES as u64 => {
                Ok(Self::Buffered(read(body, MAX_BUFFERED_BYTES).await?))
            }
            _ => Ok(Self::Unread(Arc::new(Mutex::new(Some(body))))),
        }
    }

    /// Reads and returns the whole body, which is buffered from here on.
    pub async fn buffer(&mut self, max_bytes: usize) -> Result<Bytes, ApiError> {
        let bytes = match self {
            Self::Buffered(bytes) => bytes.clone(),
            Self::Unread(body) => {
                let body = body.lock().take().unwrap_or_default();
                read(body, max_bytes).await?
            }
        };
        *self = Self::Buffered(bytes.clone());
        Ok(bytes)
    }

    /// Whether another attempt would have all of the body. The last attempt's gate must have been
    /// dropped.
    pub fn is_whole(&mut self) -> bool {
        let Self::Unread(slot) = self else { return true };
        // The body moves to a new slot, in case the last gate had opened and its attempt is only
        // now about to read.
        let body = slot.lock().take();
        let whole = body.is_some();
        *slot = Arc::new(Mutex::new(body));
        whole
    }

    pub fn attach(&self, request: &mut Request) -> Gate {
        let (gate, mut verdict) = watch::channel(None);
        match self {
            Self::Buffered(bytes) => *request.body_mut() = bytes.clone().into(),
            Self::Unread(slot) => {
                let slot = slot.clone();
                let opener = gate.clone();
                request.headers_mut().insert(EXPECT, HeaderValue::from_static("100-continue"));
                hyper::ext::on_informational(request, move |response| {
                    if response.status() == StatusCode::CONTINUE {
                        decide(&opener, true);
                    }
                });
                let body = stream::once(async move {
                    let open =
                        verdict.wait_for(Option::is_some).await.is_ok_and(|v| *v == Some(true));
                    let body = open.then(|| slot.lock().take()).flatten();
                    body.map(Body::into_data_stream)
                        .ok_or_else(|| axum::Error::new("the request was turned away"))
                });
                *request.body_mut() = Body::from_stream(body.try_flatten());
            }
        }
        Gate(gate)
    }
}

impl Gate {
    /// Releases the body to a guest that has begun to answer without asking for it.
    pub fn open(self) {
        decide(&self.0, true);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        decide(&self.0, false);
    }
}

fn decide(gate: &watch::Sender<Option<bool>>, open: bool) {
    gate.send_modify(|verdict| _ = verdict.get_or_insert(open));
}

async fn read(body: Body, max_bytes: usize) -> Result<Bytes, ApiError> {
    axum::body::to_bytes(body, max_bytes).await.map_err(|error| {
        ApiError::bad_request(format_args!(
            "cannot read a body of at most {max_bytes} bytes: {error}"
        ))
    })
}
