//! A build's log. It is stored in blobs, with one [`Line`] of JSON on each line, so that any
//! gateway can read it.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use forkyard_model::{Blob, UnixMillis};
use forkyard_store::Store;
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// The limit on commands' output. Past it, only the last lines before a failure are kept.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const MAX_LINE_BYTES: usize = 4096;
const LAST_LINES: usize = 30;

/// One line of the log. This is a stored format, so fields may only be added.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    pub at: UnixMillis,
    pub text: String,
    pub step: Option<String>,
    pub is_error: bool,
}

#[derive(Default)]
pub struct Log(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each line in JSON, with its newline.
    lines: Vec<Vec<u8>>,
    step: Option<String>,
    unfinished: Vec<u8>,
    output_bytes: usize,
    overflow: VecDeque<String>,
}

/// How often a build of this age stores its log. The interval grows with the age, which keeps the
/// longest build under 1,500 pieces.
pub fn store_every(age: Duration) -> Duration {
    (age / 50).clamp(Duration::from_millis(500), Duration::from_secs(15))
}

impl Log {
    pub fn begin(&self, step: &str, heading: &str) {
        self.append(
            |state| {
                state.step = Some(step.to_owned());
                state.overflow = VecDeque::new();
            },
            heading,
            false,
        );
    }

    pub fn info(&self, text: &str) {
        self.append(|_| {}, text, false);
    }

    pub fn fail(&self, why: &str) {
        self.append(
            |state| {
                std::mem::take(&mut state.overflow).into_iter().for_each(|it| state.push(it, false))
            },
            why,
            true,
        );
    }

    fn append(&self, first: impl FnOnce(&mut State), text: &str, is_error: bool) {
        let mut state = self.0.lock();
        state.finish_line();
        first(&mut state);
        state.push(text.chars().take(MAX_LINE_BYTES).collect(), is_error);
    }

    /// Appends a guest's output. A carriage return, as in a progress bar, ends a line too.
    pub fn output(&self, bytes: &[u8]) {
        let mut state = self.0.lock();
        for &byte in bytes {
            if !matches!(byte, b'\n' | b'\r') {
                state.unfinished.push(byte);
            }
            if matches!(byte, b'\n' | b'\r') || state.unfinished.len() == MAX_LINE_BYTES {
                state.finish_line();
            }
        }
    }

    /// Returns the lines after the first `skipped`, and their count.
    pub fn since(&self, skipped: u32) -> (Vec<u8>, u32) {
        let lines = &self.0.lock().lines[skipped as usize..];
        (lines.concat(), lines.len() as u32)
    }
}

impl State {
    fn finish_line(&mut self) {
        let text = String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned();
        if text.is_empty() {
            return;
        }
        if self.output_bytes > MAX_OUTPUT_BYTES {
            self.overflow.drain(..self.overflow.len().saturating_sub(LAST_LINES - 1));
            self.overflow.push_back(text);
        } else {
            self.push(text, false);
            self.output_bytes += self.lines.last().map_or(0, Vec::len);
            if self.output_bytes > MAX_OUTPUT_BYTES {
                self.push("The log is full, so further output is left out".into(), false);
            }
        }
    }

    fn push(&mut self, text: String, is_error: bool) {
        let line = Line { at: SystemTime::now().into(), text, step: self.step.clone(), is_error };
        self.lines.extend(serde_json::to_vec(&line).map(|json| [&json[..], b"\n"].concat()));
    }
}

/// Reads at most `limit` lines after the first `skipped`. Only the pieces that contain those lines
/// are fetched.
pub async fn read(
    store: &Store,
    pieces: &[(Blob, u32)],
    mut skipped: usize,
    limit: usize,
) -> Result<Vec<Line>, forkyard_store::Error> {
    let mut found = Vec::new();
    for &(blob, count) in pieces {
        if skipped < count as usize && found.len() < limit {
            let piece = store.read_blob(blob, 0..blob.bytes).map_ok(Vec::from).try_concat().await?;
            let lines = piece.split(|byte| *byte == b'\n').skip(skipped).take(limit - found.len());
            found.extend(lines.filter_map(|line| serde_json::from_slice::<Line>(line).ok()));
        }
        skipped = skipped.saturating_sub(count as usize);
    }
    Ok(found)
}

#[test]
fn a_flood_is_left_out_but_for_its_end() {
    let log = Log::default();
    log.begin("1", "RUN yes");
    log.output(&[b"y\n".repeat(200_000), b"a\r\n\nthe ca".to_vec()].concat());
    log.output(b"use");
    log.fail("it failed");
    let (text, _) = log.since(0);
    assert!(text.len() < MAX_OUTPUT_BYTES + 4096);
    let last = text.split(|byte| *byte == b'\n').rev().skip(1).take(3);
    let last: Vec<_> = last.map(|it| serde_json::from_slice::<Line>(it).unwrap().text).collect();
    assert_eq!(last, ["it failed", "the cause", "a"]);
    let stored = r#"{"at":1,"text":"t","step":"2","is_error":true}"#;
    assert_eq!(
        serde_json::to_string(&serde_json::from_str::<Line>(stored).unwrap()).unwrap(),
        stored
    );
}
