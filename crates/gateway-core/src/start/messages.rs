//! What passes between a [`Start`](super::Start) and its driver. `E` is the driver's
//! [`CallError`](crate::CallError).

use std::time::Duration;

use forkyard_catalog::{EndReason, Located};
use forkyard_model::{Placement, SandboxId, WorkerName};

use crate::Discard;

/// What the driver is to do next. Each is about the run that `Start::run` returns.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<E> {
    /// Ask the worker to answer when the run is ready or never will be. Leads to [`Event::Worker`].
    AskWorker,
    /// Read the sandbox from control. Leads to [`Event::Located`].
    ReadSandbox,
    /// Ask control to put the run on another worker. Leads to [`Event::Located`].
    PlaceAgain { placement: Placement, cause: String },
    /// Ask control to end the sandbox, whatever its epoch. Leads to [`Event::Ended`].
    EndSandbox(EndReason),
    /// Ask control to take back the run, by its epoch. Leads to [`Event::Ended`].
    EndRun(EndReason),
    /// Tell control that the run was never seen ready, so that neither a timeout nor the loss of the
    /// run costs the sandbox the state that it has in the store. Leads to [`Event::Marked`].
    MarkUnconfirmed,
    /// Sleep. Leads to [`Event::Done`], as do the next six.
    Wait(Duration),
    /// Keep asking for that mark in the background, for as long as a [`Discard`] would.
    MarkLater,
    /// Ask control to take the mark off. If that fails, the next request to join asks again.
    ConfirmRun,
    /// Log and count a start that is being given up for this reason.
    ReportFailure(String),
    /// Drive this discard in the background.
    DiscardLater(Discard),
    /// Tell the gateway's cache where the sandbox is now.
    CacheLocation(Box<Located>),
    /// Tell the gateway's cache that the sandbox has ended.
    CacheEnd(EndReason),
    /// Answer the request, which finishes the start. `Ok` means that the run is ready or, for a
    /// request that joined, that the sandbox is pausing or paused instead.
    Answer(Result<(), StartError<E>>),
}

/// How the last [`Action`] turned out.
#[derive(Debug)]
pub enum Event<E> {
    Worker(WorkerAnswer),
    Located(Result<Box<Located>, E>),
    Ended(Result<(), E>),
    /// Whether control has marked the run, which it cannot do at format level 1.
    Marked(Result<bool, E>),
    Done,
    /// The time that `Start::deadline` gave has come, and the driver has abandoned the action.
    DeadlinePassed,
}

#[derive(Debug, Clone)]
pub enum WorkerAnswer {
    Ready,
    Failed(String),
    /// The run is not in the worker's assignment.
    Gone,
    /// The call failed. It was `refused` if the worker's host said that nothing listens there, in
    /// which case the worker serves no other gateway either.
    NoAnswer {
        cause: String,
        refused: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum StartError<E> {
    NotStarted {
        id: SandboxId,
        reason: String,
    },
    /// The run's state is unknown, and the run has been left as it is.
    Unreachable {
        id: SandboxId,
        worker: WorkerName,
        cause: String,
    },
    /// The sandbox could not be read, and the run has been left as it is.
    Control(E),
}
