//! A gateway's decisions about the runs that it starts.
//!
//! This crate is pure: it has no I/O, clock or randomness. The gateway drives its state machines
//! with real calls and timers, and the simulation drives them with a faulty network.

mod call_error;
mod discard;
mod start;

pub use call_error::CallError;
pub use discard::Discard;
pub use start::messages::{Action, Event, StartError, WorkerAnswer};
pub use start::reasons::why_ended;
pub use start::{START_WITHIN, Start, Visibility};
