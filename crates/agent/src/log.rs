//! What commands have recently done, in a ring of bounded size.
//!
//! The agent owns the ring, and a snapshot carries it. Writers never wait: the oldest entries make
//! room, and a reader that has fallen behind them goes on from what is left.

use std::collections::VecDeque;
use std::time::SystemTime;

use forkyard_agent_protocol::logs::{Line, Stream};
use tokio::sync::watch;

const MAX_BYTES: usize = 1 << 20;
/// The longest text of an entry. Escaped as JSON, it is within the protocol's limit on a line.
const MAX_TEXT_BYTES: usize = 8 << 10;

#[derive(Clone, Default)]
pub struct Log(watch::Sender<Ring>);

#[derive(Default)]
struct Ring {
    entries: VecDeque<Entry>,
    /// How many entries have left the ring.
    dropped: u64,
    bytes: usize,
}

/// An entry is made into text only if it is read, since most never are.
struct Entry {
    time: SystemTime,
    pid: u32,
    stream: Stream,
    text: Box<[u8]>,
}

impl Entry {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.len()
    }
}

impl Log {
    /// Records one event, cut to the length of an entry.
    pub fn note(&self, pid: u32, stream: Stream, text: &str) {
        self.push(pid, stream, &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT_BYTES)]);
    }

    pub fn recorder(&self, pid: u32, stream: Stream) -> Recorder {
        Recorder { log: self.clone(), pid, stream, unfinished: Vec::new() }
    }

    /// Reads from the oldest entry on.
    pub fn reader(&self) -> Reader {
        Reader { ring: self.0.subscribe(), position: 0 }
    }

    pub fn clear(&self) {
        self.0.send_modify(|ring| *ring = Ring { dropped: ring.end(), ..Ring::default() });
    }

    fn push(&self, pid: u32, stream: Stream, text: &[u8]) {
        let entry = Entry { time: SystemTime::now(), pid, stream, text: text.into() };
        self.0.send_modify(|ring| {
            ring.bytes += entry.bytes();
            ring.entries.push_back(entry);
            while ring.bytes > MAX_BYTES
                && let Some(oldest) = ring.entries.pop_front()
            {
                ring.bytes -= oldest.bytes();
                ring.dropped += 1;
            }
        });
    }
}

impl Ring {
    fn end(&self) -> u64 {
        self.dropped + self.entries.len() as u64
    }
}

/// Records one stream of output, never splitting a character between entries.
pub struct Recorder {
    log: Log,
    pid: u32,
    stream: Stream,
    unfinished: Vec<u8>,
}

impl Recorder {
    pub fn record(&mut self, chunk: &[u8]) {
        let joined;
        let mut rest = chunk;
        if !self.unfinished.is_empty() {
            joined = [&self.unfinished, chunk].concat();
            rest = &joined;
        }
        loop {
            let whole = whole_characters(&rest[..rest.len().min(MAX_TEXT_BYTES)]);
            if whole.is_empty() {
                self.unfinished = rest.into();
                return;
            }
            self.log.push(self.pid, self.stream, whole);
            rest = &rest[whole.len()..];
        }
    }
}

/// Leaves out a character that has begun and not ended.
fn whole_characters(bytes: &[u8]) -> &[u8] {
    let is_unfinished = |&start: &usize| {
        str::from_utf8(&bytes[start..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    let cut = (bytes.len().saturating_sub(3)..bytes.len()).find(is_unfinished);
    &bytes[..cut.unwrap_or(bytes.len())]
}

pub struct Reader {
    ring: watch::Receiver<Ring>,
    position: u64,
}

impl Reader {
    /// The position after the newest entry.
    pub fn end(&self) -> u64 {
        self.ring.borrow().end()
    }

    /// The next entry, unless it is at or after `limit`. It waits for one that is yet to come.
    pub async fn next_before(&mut self, limit: u64) -> Option<Line> {
        let index = |ring: &Ring| self.position.max(ring.dropped);
        let ring = self.ring.wait_for(|ring| index(ring) >= limit || index(ring) < ring.end());
        let ring = ring.await.ok()?;
        let index = Some(index(&ring)).filter(|&index| index < limit)?;
        let Entry { time, pid, stream, text } = &ring.entries[(index - ring.dropped) as usize];
        self.position = index + 1;
        Some(Line {
            time: humantime::format_rfc3339_millis(*time).to_string(),
            pid: *pid,
            stream: *stream,
            text: String::from_utf8_lossy(text).into_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use forkyard_agent_protocol::logs::MAX_LINE_BYTES;

    use super::*;

    async fn lines(mut reader: Reader) -> Vec<Line> {
        let end = reader.end();
        let mut lines = Vec::new();
        while let Some(line) = reader.next_before(end).await {
            lines.push(line);
        }
        lines
    }

    #[tokio::test]
    async fn no_character_is_split_however_the_output_is_cut() {
        let text = "aé€🦀".repeat(2000);
        for chunk_bytes in [1, 3, 7, 32 << 10] {
            let log = Log::default();
            let mut recorder = log.recorder(1, Stream::Stdout);
            text.as_bytes().chunks(chunk_bytes).for_each(|chunk| recorder.record(chunk));
            let read: String = lines(log.reader()).await.into_iter().map(|l| l.text).collect();
            assert!(read == text, "{chunk_bytes}");
        }
    }

    #[tokio::test]
    async fn the_ring_and_its_lines_are_bounded_and_a_slow_reader_gets_the_newest() {
        let log = Log::default();
        let slow = log.reader();
        log.recorder(1, Stream::Stdout).record(&vec![0; 3 * MAX_BYTES]);
        log.note(1, Stream::End, "last");
        let lines = lines(slow).await;
        let bytes: usize = lines.iter().map(|line| line.text.len()).sum();
        assert!(MAX_BYTES / 2 < bytes && bytes <= MAX_BYTES);
        assert!(serde_json::to_vec(&lines[0]).unwrap().len() < MAX_LINE_BYTES);
        assert_eq!(lines.last().unwrap().text, "last");
    }
}
