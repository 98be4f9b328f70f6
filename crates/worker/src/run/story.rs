//! What a run adds to its sandbox's story: that it is ready, its console, its commands, and its
//! waits for memory.
//!
//! Lines gather in memory, in chapters, until the [writer](super::story_writer) has stored them.
//! The buffer is bounded, so a guest that prints too much loses lines and nothing else.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forkyard_catalog::RunOrder;
use forkyard_model::limits::{
    COMMANDS_AN_HOUR, CONSOLE_LINES_AN_HOUR, MAX_LINE_BYTES, MEMORY_WAITS_AN_HOUR,
    STORY_SEGMENT_SPAN,
};
use forkyard_model::story::{Kind, Line};
use forkyard_model::{Epoch, RequestId, SandboxId, UnixMillis, WorkerName};
use forkyard_store::StorySegment;
use parking_lot::Mutex;

const LINES_PER_SEGMENT: usize = 500;
/// The most chapters that one run buffers. Beyond this, the oldest is lost even if it is not
/// stored.
const MAX_SEGMENTS: usize = 8;
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Story(Arc<Mutex<StoryBuffer>>);

struct StoryBuffer {
    /// The fields that all of the run's lines share, and the counter that numbers them.
    next_line: Line,
    segments: VecDeque<Draft>,
    /// When each kind's hour began, and how many lines it has had in it.
    counts: BTreeMap<Kind, (UnixMillis, u32)>,
    /// The console's last line, which has not ended.
    unfinished: Vec<u8>,
    /// Whether the guest is waiting for memory.
    is_waiting: bool,
    /// The line of that wait, unless the run has had too many in this hour.
    wait: Option<Line>,
}

struct Draft {
    name: StorySegment,
    lines: Vec<Line>,
    stored: usize,
}

impl Story {
    pub(super) fn new(sandbox: SandboxId, worker: WorkerName, epoch: Epoch) -> Self {
        let next_line = Line {
            at: UnixMillis(0),
            number: 0,
            sandbox,
            parent: None,
            worker,
            epoch,
            request: None,
            kind: Kind::Other,
            text: String::new(),
            owner: None,
            took_ms: None,
            exit_code: None,
            spent: None,
        };
        let buffer = StoryBuffer {
            next_line,
            segments: VecDeque::new(),
            counts: BTreeMap::new(),
            unfinished: Vec::new(),
            is_waiting: false,
            wait: None,
        };
        Self(Arc::new(Mutex::new(buffer)))
    }

    pub fn apply_order(&self, order: &RunOrder) {
        self.0.lock().next_line.parent.clone_from(&order.parent);
    }

    pub fn ready(&self, request: Option<RequestId>, text: String, took: Duration) {
        let mut buffer = self.0.lock();
        let line = buffer.next(Kind::Ready, &text);
        buffer.add(Line { request, took_ms: Some(took.as_millis() as u64), ..line });
    }

    pub fn console(&self, bytes: &[u8]) {
        let mut buffer = self.0.lock();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let room = MAX_LINE_BYTES.saturating_sub(buffer.unfinished.len());
            buffer.unfinished.extend(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut buffer.unfinished);
                let text = String::from_utf8_lossy(line.trim_ascii_end());
                if !text.is_empty() {
                    buffer.add_within(CONSOLE_LINES_AN_HOUR, Kind::Console, &text, None);
                }
            }
        }
    }

    /// Adds a command's line, and returns it for [`Story::command_ended`]. Returns `None` if the
    /// run has had too many commands in this hour.
    pub fn command(&self, text: &str, at: SystemTime, request: Option<RequestId>) -> Option<Line> {
        self.0.lock().add_within(COMMANDS_AN_HOUR, Kind::Command, text, Some((at.into(), request)))
    }

    pub fn command_ended(&self, line: Line, took: Duration, exit_code: Option<i32>) {
        self.0.lock().add(Line { took_ms: Some(took.as_millis() as u64), exit_code, ..line });
    }

    /// Notes why the guest is waiting for memory now, if it is. Like a command, a wait has one
    /// line, which is completed when the wait ends.
    pub fn memory_wait(&self, reason: Option<&str>) {
        let mut buffer = self.0.lock();
        let was_waiting = std::mem::replace(&mut buffer.is_waiting, reason.is_some());
        if let Some(reason) = reason {
            if !was_waiting {
                buffer.wait =
                    buffer.add_within(MEMORY_WAITS_AN_HOUR, Kind::MemoryWait, reason, None);
            }
        } else if let Some(line) = buffer.wait.take() {
            let took = UnixMillis::from(SystemTime::now()).since(line.at);
            buffer.add(Line { took_ms: Some(took.as_millis() as u64), ..line });
        }
    }

    /// The chapters that have lines which the store lacks, each with all its lines.
    pub(super) fn unstored(&self) -> Vec<(StorySegment, Vec<Line>)> {
        let buffer = self.0.lock();
        let drafts = buffer.segments.iter().filter(|draft| draft.stored < draft.lines.len());
        drafts.map(|draft| (draft.name, draft.lines.clone())).collect()
    }

    /// Notes that the store has the first `count` lines of a chapter.
    pub(super) fn stored(&self, name: StorySegment, count: usize) {
        let segments = &mut self.0.lock().segments;
        segments.iter_mut().filter(|it| it.name == name).for_each(|it| it.stored = count);
        while segments.len() > 1 && segments[0].stored == segments[0].lines.len() {
            segments.pop_front();
        }
    }
}

impl StoryBuffer {
    fn next(&mut self, kind: Kind, text: &str) -> Line {
        self.next_line.number += 1;
        let text = text[..text.floor_char_boundary(MAX_LINE_BYTES)].to_owned();
        Line { at: SystemTime::now().into(), kind, text, ..self.next_line.clone() }
    }

    /// Adds a line unless its kind has reached `limit` in this hour. The first line past the limit
    /// is replaced by a notice.
    fn add_within(
        &mut self,
        limit: u32,
        kind: Kind,
        text: &str,
        asked: Option<(UnixMillis, Option<RequestId>)>,
    ) -> Option<Line> {
        let now = UnixMillis::from(SystemTime::now());
        let (since, count) = self.counts.entry(kind).or_default();
        if now.since(*since) >= HOUR {
            *since = now;
            *count = 0;
        }
        *count = count.saturating_add(1);
        if *count > limit {
            if *count == limit + 1 {
                let notice = format!("(over {limit} lines in an hour; the rest are left out)");
                let notice = self.next(kind, &notice);
                self.add(notice);
            }
            return None;
        }
        let (at, request) = asked.unwrap_or((now, None));
        let line = Line { at, request, ..self.next(kind, text) };
        self.add(line.clone());
        Some(line)
    }

    fn add(&mut self, line: Line) {
        let has_room = |draft: &Draft| {
            let StorySegment { begins, .. } = draft.name;
            draft.lines.len() < LINES_PER_SEGMENT
                && (begins..begins + STORY_SEGMENT_SPAN).contains(&line.at)
        };
        // The line for a command's end has the time of its start, so it may belong in an earlier
        // chapter.
        match self.segments.iter_mut().rfind(|draft| has_room(draft)) {
            Some(draft) => draft.lines.push(line),
            None => {
                let name = StorySegment { begins: line.at, mark: rand::random() };
                self.segments.drain(..(self.segments.len() + 1).saturating_sub(MAX_SEGMENTS));
                self.segments.push_back(Draft { name, lines: vec![line], stored: 0 });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(story: &Story) -> Vec<String> {
        story.unstored().into_iter().flat_map(|(_, lines)| lines).map(|line| line.text).collect()
    }

    #[test]
    fn a_wait_for_memory_is_one_line_that_gets_its_duration_at_the_end() {
        let sandbox = SandboxId::from_entropy(Default::default());
        let story = Story::new(sandbox, "w".parse().unwrap(), Epoch::FIRST);
        for reason in [None, Some("first"), Some("first"), None, None, Some("second")] {
            story.memory_wait(reason);
        }
        let mut lines = story.unstored().into_iter().flat_map(|(_, lines)| lines).collect();
        forkyard_model::story::collate(&mut lines);
        let told: Vec<_> = lines.iter().map(|it| (&*it.text, it.took_ms.is_some())).collect();
        assert_eq!(told, [("first", true), ("second", false)]);
    }

    #[test]
    fn a_console_is_cut_into_bounded_lines_and_a_flood_ends_in_a_notice() {
        let sandbox = SandboxId::from_entropy(Default::default());
        let story = Story::new(sandbox, "w".parse().unwrap(), Epoch::FIRST);
        story.console(b"one\r\n\r\ntw");
        story.console(b"o\xff\n");
        story.console(&[b'x'; 100_000]);
        story.console(b"\n");
        assert_eq!(texts(&story), ["one", "two\u{fffd}", &"x".repeat(MAX_LINE_BYTES)]);

        story.console(&b"flood\n".repeat(100_000));
        let all = texts(&story);
        assert_eq!(all.len(), CONSOLE_LINES_AN_HOUR as usize + 1);
        assert!(all.last().unwrap().contains("left out"));

        story.unstored().into_iter().for_each(|(name, lines)| story.stored(name, lines.len()));
        assert_eq!((texts(&story).len(), story.0.lock().segments.len()), (0, 1));
    }
}
