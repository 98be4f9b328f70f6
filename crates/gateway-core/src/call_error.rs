//! What the state machines need to know about a failed call to control.

use std::fmt::Display;

use forkyard_catalog::Rejection;

/// The error of a driver's client of control. Its text may become part of a client's answer.
pub trait CallError: Display {
    /// Why control refused the request, if it did. A refused request has changed nothing.
    fn rejection(&self) -> Option<&Rejection>;

    /// Whether no leader answered, so that the request may or may not have had its effect.
    fn is_unavailable(&self) -> bool;
}
