//! Bounds the memory that a gateway uses for guests' answers.
//!
//! Most answers pass through in pieces. But a command's result, a listing and a log are gathered
//! whole, and a guest decides how large each is, and how many are unfinished at once.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use forkyard_model::SandboxId;
use http::header::CONTENT_TYPE;
use parking_lot::Mutex;
use serde::Serialize;

use super::Answer;
use crate::api_error::ApiError;

/// The largest result of a command fits in this, although JSON can make it six times its output.
const MAX_FOR_A_SANDBOX: usize = 128 << 20;
const MAX_FOR_ALL: usize = 512 << 20;
/// A sandbox may have this much whatever the others have.
const GUARANTEED: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct MemoryBudget(Arc<Mutex<BytesInUse>>);

#[derive(Default)]
struct BytesInUse {
    in_all: usize,
    /// No entry is zero.
    by_sandbox: HashMap<SandboxId, usize>,
}

/// The bytes that one answer has reserved. Dropping the reservation gives them back.
pub struct Reservation {
    budget: MemoryBudget,
    sandbox: SandboxId,
    bytes: usize,
}

impl MemoryBudget {
    pub fn reserve(&self, sandbox: &SandboxId) -> Reservation {
        Reservation { budget: self.clone(), sandbox: sandbox.clone(), bytes: 0 }
    }
}

impl Reservation {
    /// A refusal has the status 400, since the SDKs would run a command again after a 429.
    pub fn resize(&mut self, bytes: usize) -> Answer<()> {
        let mut in_use = self.budget.0.lock();
        let for_sandbox = in_use.by_sandbox.get(&self.sandbox).unwrap_or(&0) - self.bytes + bytes;
        let in_all = in_use.in_all - self.bytes + bytes;
        if bytes > self.bytes
            && (for_sandbox > MAX_FOR_A_SANDBOX || for_sandbox > GUARANTEED && in_all > MAX_FOR_ALL)
        {
            return Err(ApiError::bad_request(format_args!(
                "the gateway holds as much as it may of the answers of sandbox {}; stream large \
                 output, or ask for less at once",
                self.sandbox
            )));
        }
        in_use.in_all = in_all;
        self.bytes = bytes;
        match for_sandbox {
            0 => in_use.by_sandbox.remove(&self.sandbox),
            _ => in_use.by_sandbox.insert(self.sandbox.clone(), for_sandbox),
        };
        Ok(())
    }

    /// The reservation lasts until the client has taken the answer.
    pub fn answer(mut self, content_type: &'static str, mut body: Vec<u8>) -> Answer<Response> {
        body.shrink_to_fit();
        self.resize(body.len())?;
        let body = Bytes::from_owner(Unsent { body, _share: self });
        Ok(([(CONTENT_TYPE, content_type)], body).into_response())
    }

    pub fn json(self, value: impl Serialize) -> Answer<Response> {
        self.answer(
            "application/json",
            serde_json::to_vec(&value).map_err(super::failure::malformed)?,
        )
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        _ = self.resize(0);
    }
}

struct Unsent {
    body: Vec<u8>,
    _share: Reservation,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

#[test]
fn sandboxes_that_take_all_there_is_leave_others_their_small_answers() {
    let budget = MemoryBudget::default();
    let take = |sandbox: &str, bytes| {
        let mut reservation = budget.reserve(&sandbox.parse().unwrap());
        reservation.resize(bytes).map(|()| reservation).ok()
    };
    let first = take("a", MAX_FOR_A_SANDBOX).unwrap();
    assert!(take("a", 1).is_none());
    let others = ["b", "c", "d"].map(|sandbox| take(sandbox, MAX_FOR_A_SANDBOX).unwrap());
    assert!(take("e", GUARANTEED + 1).is_none() && take("e", GUARANTEED).is_some());

    let unsent = first.json("answer").unwrap();
    drop(others);
    assert_eq!(budget.0.lock().in_all, 8);
    drop(unsent);
    assert!(budget.0.lock().by_sandbox.is_empty());
}
