//! `GET /logs?follow=true|false`: what commands have recently done, one [`Line`] of JSON a line.

use serde::{Deserialize, Serialize};

pub const PATH: &str = "/logs";
pub const CONTENT_TYPE: &str = "application/x-ndjson";

/// No line that an honest agent sends is longer, as JSON.
pub const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// The time, in the form of RFC 3339.
    pub time: String,
    pub pid: u32,
    pub stream: Stream,
    /// The command, a piece of its output with any newlines in it, or how it ended.
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Start,
    Stdout,
    Stderr,
    End,
}
