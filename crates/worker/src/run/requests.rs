//! All that others can ask of a run's owner: a capture, a pause, or the run's end.
//!
//! A capture that was queued before the stop is still taken, so that a fork survives its parent
//! being killed right after.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forkyard_model::SnapshotId;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::machine::CaptureOptions;
use crate::snapshot::Snapshot;

pub const SOURCE_ENDED: &str = "the sandbox ended before it could be captured";

pub struct CaptureRequest {
    pub snapshot: Arc<Snapshot>,
    pub options: CaptureOptions,
}

impl CaptureRequest {
    fn refuse(self) {
        self.snapshot.resolve(Err(SOURCE_ENDED.into()));
    }
}

pub fn channel() -> (RequestSender, RequestReceiver) {
    let (capture_sender, captures) = mpsc::unbounded_channel();
    let (pause_sender, pause) = watch::channel(None);
    let sender = RequestSender {
        captures: capture_sender,
        has_queued_capture: AtomicBool::new(false),
        pause: pause_sender,
        stop: CancellationToken::new(),
        abort_start: CancellationToken::new(),
    };
    let receiver = RequestReceiver {
        captures,
        pause,
        stop: sender.stop.clone(),
        abort_start: sender.abort_start.clone(),
    };
    (sender, receiver)
}

pub struct RequestSender {
    /// The queue has at most one request for each pending snapshot in the assignment.
    captures: mpsc::UnboundedSender<CaptureRequest>,
    has_queued_capture: AtomicBool,
    pause: watch::Sender<Option<SnapshotId>>,
    stop: CancellationToken,
    abort_start: CancellationToken,
}

impl RequestSender {
    pub fn queue_capture(&self, request: CaptureRequest) {
        self.has_queued_capture.store(true, Ordering::Relaxed);
        if let Err(mpsc::error::SendError(request)) = self.captures.send(request) {
            request.refuse();
        }
    }

    /// Says which snapshot's capture is a pause, if any. A change calls the earlier pause off.
    pub fn set_pause(&self, pause: Option<SnapshotId>) {
        self.pause.send_if_modified(|known| std::mem::replace(known, pause) != pause);
    }

    pub fn stop(&self) {
        if !self.has_queued_capture.load(Ordering::Relaxed) {
            self.abort_start.cancel();
        }
        self.stop.cancel();
    }
}

pub struct RequestReceiver {
    captures: mpsc::UnboundedReceiver<CaptureRequest>,
    pause: watch::Receiver<Option<SnapshotId>>,
    /// Cancelled when the run's order has left the assignment.
    pub stop: CancellationToken,
    /// Cancelled with `stop`, unless a capture has been queued, for which the run must still start.
    pub abort_start: CancellationToken,
}

impl RequestReceiver {
    /// Waits for the next capture. Returns `None` once the run is stopped and the queue is empty.
    /// Safe to cancel: a request leaves the queue only in the poll that returns it.
    pub async fn next_capture(&mut self) -> Option<CaptureRequest> {
        tokio::select! {
            biased;
            Some(request) = self.captures.recv() => Some(request),
            // A capture may have been queued between the two checks.
            () = self.stop.cancelled() => self.captures.try_recv().ok(),
        }
    }

    /// Whether the run is stopped, and no capture is left to take.
    pub fn is_finished(&self) -> bool {
        self.stop.is_cancelled() && self.captures.is_empty()
    }

    pub fn is_pause(&self, snapshot: SnapshotId) -> bool {
        *self.pause.borrow() == Some(snapshot)
    }

    /// Waits until control calls `pause` off, or else stops the run. Returns true for the first.
    pub async fn is_called_off(&mut self, pause: SnapshotId) -> bool {
        let called_off = self.pause.wait_for(|ordered| *ordered != Some(pause));
        let called_off = self.stop.run_until_cancelled(async { called_off.await.is_ok() }).await;
        let called_off = called_off == Some(true);
        if called_off {
            tracing::info!("the pause was called off");
        }
        called_off
    }

    /// Fails the captures that are queued, and any that is requested later.
    pub async fn refuse_captures(&mut self) {
        self.captures.close();
        while let Some(request) = self.captures.recv().await {
            request.refuse();
        }
    }
}
