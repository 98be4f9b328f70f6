//! Bounds the interim answers, such as `100 Continue`, that a guest may send before one real
//! answer.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::extract::Request;
use tokio_util::sync::CancellationToken;

const MAX_INTERIM_ANSWERS: usize = 16;

/// Completes when the guest has sent too many interim answers to `request`. They are read and
/// dropped, so without this a guest could send them at full speed for ever.
pub fn too_many_interim_answers(request: &mut Request) -> impl Future<Output = ()> + use<> {
    let count = AtomicUsize::new(0);
    let passed = CancellationToken::new();
    let notice = passed.clone().cancelled_owned();
    hyper::ext::on_informational(request, move |_| {
        if count.fetch_add(1, Ordering::Relaxed) >= MAX_INTERIM_ANSWERS {
            passed.cancel();
        }
    });
    notice
}
