//! The newest story lines of all sandboxes, in this node's memory.
//!
//! Only the applying of log entries adds lines, so every node has the same lines under the same
//! numbers, back to when that node started. The leader serves them live, and `story_archive` copies
//! them to the store. A line that is not stored yet is lost if the next leader was started, or was
//! sent Raft's snapshot, after the line's entry.

use std::collections::VecDeque;
use std::time::Duration;

use forkyard_catalog::first_line_of;
use forkyard_model::limits::MAX_RECENT_LINES;
use forkyard_model::story::{Line, Owner};
use forkyard_model::{Revision, SandboxId, UnixMillis};
use forkyard_rpc::control::StoryUpdate;
use tokio::sync::watch;

/// For this long after a run has ended, its worker may have lines that are not stored.
const RECENT_STORY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RecentStories(watch::Sender<RecentLines>);

#[derive(Default)]
pub struct RecentLines {
    lines: VecDeque<Line>,
    /// No line from this number on is missing. The field is `None` until an entry is applied.
    whole_from: Option<u64>,
    /// The first number that the next entry may have.
    next: u64,
    /// The lines up to this number are known to be in the store.
    stored: u64,
}

impl RecentStories {
    pub fn record(&self, revision: Revision, lines: Vec<Line>) {
        self.0.send_if_modified(|recent| {
            let has_new_lines = !lines.is_empty();
            recent.whole_from.get_or_insert(first_line_of(revision));
            recent.next = first_line_of(Revision(revision.0 + 1));
            recent.lines.extend(lines);
            let excess = recent.lines.len().saturating_sub(MAX_RECENT_LINES);
            if let Some(dropped) = recent.lines.drain(..excess).next_back() {
                recent.whole_from = recent.whole_from.max(Some(dropped.number + 1));
            }
            has_new_lines
        });
    }

    /// Records a gap: the catalog has been replaced, past entries that this node will never apply.
    pub fn skip(&self) {
        self.0.send_modify(|recent| recent.whole_from = None);
    }

    /// Records that the lines up to `number` are in the store, and wakes no reader.
    pub fn mark_stored(&self, number: u64) {
        self.0.send_if_modified(|recent| {
            recent.stored = number;
            false
        });
    }

    pub fn watch(&self) -> watch::Receiver<RecentLines> {
        self.0.subscribe()
    }

    pub fn recent_story(&self, id: &SandboxId, now: UnixMillis) -> Vec<Line> {
        let recent = self.0.borrow();
        let is_recent =
            |line: &&Line| line.number > recent.stored || now.since(line.at) < RECENT_STORY;
        let newest_first = recent.lines.iter().rev().take_while(is_recent);
        newest_first.filter(|line| line.sandbox == *id).cloned().collect()
    }
}

impl RecentLines {
    pub fn last(&self) -> u64 {
        self.lines.back().map_or(0, |line| line.number)
    }

    /// Returns at most `limit` of the lines after `number`, for one owner or, with `None`, for all.
    pub fn after(&self, number: u64, owner: Option<&Owner>, limit: usize) -> StoryUpdate {
        // The number comes from another region, such as the one that this region was restored from.
        if self.whole_from.is_some() && number >= self.next {
            return StoryUpdate { lines: Vec::new(), reached: self.next - 1, has_gap: true };
        }
        let newer = self.lines.range(self.lines.partition_point(|it| it.number <= number)..);
        let wanted = newer.filter(|line| owner.is_none() || line.owner.as_ref() == owner);
        let lines: Vec<_> = wanted.take(limit).cloned().collect();
        let before_whole = self.whole_from.unwrap_or(0).saturating_sub(1);
        let has_gap = (1..before_whole).contains(&number);
        let reached = match lines.last() {
            Some(last) if lines.len() == limit => last.number,
            // The reader is told of a gap once.
            _ => self.last().max(number).max(before_whole),
        };
        StoryUpdate { lines, reached, has_gap }
    }
}

#[cfg(test)]
mod tests {
    use forkyard_model::Epoch;
    use forkyard_model::story::Kind;

    use super::*;

    fn owner(first_event: u64) -> Owner {
        Owner { team: Default::default(), first_event }
    }

    fn record(stories: &RecentStories, revision: u64, count: usize, first_event: u64) {
        let line = |index| Line {
            at: UnixMillis(0),
            number: first_line_of(Revision(revision)) + index as u64,
            sandbox: SandboxId::from_entropy(Default::default()),
            parent: None,
            worker: "w".parse().unwrap(),
            epoch: Epoch::FIRST,
            request: None,
            kind: Kind::Created,
            text: String::new(),
            owner: Some(owner(first_event)),
            took_ms: None,
            exit_code: None,
            spent: None,
        };
        stories.record(Revision(revision), (0..count).map(line).collect());
    }

    #[test]
    fn a_reader_gets_its_own_lines_in_pages_and_is_told_once_of_those_it_missed() {
        let stories = RecentStories::default();
        record(&stories, 1, 3, 0);
        // An earlier team of the same name is another team.
        record(&stories, 2, 2, 7);
        let read = |after, limit| {
            let found = stories.0.borrow().after(after, Some(&owner(0)), limit);
            (found.lines.len(), found.reached, found.has_gap)
        };
        assert_eq!(read(0, 2), (2, 1_000_001, false));
        assert_eq!(read(1_000_001, 2), (1, 2_000_001, false));

        record(&stories, 3, MAX_RECENT_LINES + 1, 0);
        assert_eq!(read(2_000_001, 1), (1, 3_000_001, true));
        assert_eq!(read(3_000_001, 1), (1, 3_000_002, false));
        assert_eq!(read(u64::MAX, 1), (0, 3_999_999, true));
    }
}
