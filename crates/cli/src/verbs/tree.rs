//! `tree`.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use anyhow::Result;
use forkyard_api_types::Tree as Family;
use forkyard_api_types::{TreeSandbox, TreeSnapshot};
use forkyard_model::SandboxId;

use crate::options::Shared;
use crate::terminal::note;
use crate::terminal::table::{NOTHING, bytes, optional, table, until};

const HEADINGS: [&str; 5] = ["NAME", "STATE", "WORKER", "ALONE", "NOTE"];
/// A lineage may be thousands deep. Past this, rows name their parent and are indented no further.
const MAX_INDENT: usize = 12;

#[derive(clap::Args)]
pub struct Tree {
    /// Show only this sandbox and its descendants
    id: Option<SandboxId>,
    #[command(flatten)]
    shared: Shared,
}

/// A sandbox or a snapshot.
struct Node<'a> {
    parent: Option<&'a str>,
    cells: [String; HEADINGS.len()],
}

impl Tree {
    pub async fn run(self) -> Result<()> {
        let family = self.shared.api()?.tree(self.id.as_ref()).await?;
        self.shared.report(&family, || draw(&family.fields, SystemTime::now()))?;
        if family.fields.truncated {
            note("there are too many sandboxes to show; name one to see its descendants");
        }
        Ok(())
    }
}

fn draw(family: &Family, now: SystemTime) -> String {
    let (mut nodes, child_indexes) = arrange(family, now);
    let mut rows = Vec::new();
    // Each entry has a node, its depth, the lines that lead to it, and whether it is the last of
    // its siblings.
    let mut stack: Vec<_> =
        child_indexes[&None].iter().rev().map(|&root| (root, 0, "".into(), true)).collect();
    while let Some((index, depth, lines, is_last)) = stack.pop() {
        let Node { parent, cells } = &mut nodes[index];
        let mut cells = std::mem::take(cells);
        let (branch, onward) = match depth {
            0 => ("", ""),
            1..=MAX_INDENT if is_last => ("└─ ", "   "),
            1..=MAX_INDENT => ("├─ ", "│  "),
            _ => {
                let place = format!("under {}, {depth} deep", parent.unwrap_or_default());
                cells[4] = [&place, ", ", &cells[4]].concat().trim_end_matches(", ").into();
                ("┄  ", "")
            }
        };
        cells[0] = format!("{lines}{branch}{}", cells[0]);
        rows.push(cells);
        let lines: String = lines + onward;
        let children = child_indexes.get(&Some(index)).into_iter().flatten().rev().enumerate();
        stack.extend(children.map(|(from_end, &i)| (i, depth + 1, lines.clone(), from_end == 0)));
    }
    table(HEADINGS, rows)
}

/// The indexes of the nodes right below each node. The roots are below `None`.
type ChildIndexes = HashMap<Option<usize>, Vec<usize>>;

fn arrange(family: &Family, now: SystemTime) -> (Vec<Node<'_>>, ChildIndexes) {
    let names: HashMap<_, _> =
        family.snapshots.iter().map(|snapshot| (&snapshot.snapshot_id, name(snapshot))).collect();
    let checkpoints: HashSet<_> = family.sandboxes.iter().flat_map(|s| &s.checkpoints).collect();
    let places: HashMap<_, _> =
        family.sandboxes.iter().enumerate().map(|(index, one)| (&*one.sandbox_id, index)).collect();

    let sandboxes = family.sandboxes.iter().map(|one| sandbox(one, &names));
    let snapshots = family.snapshots.iter().map(|one| snapshot(one, &checkpoints, now));
    let nodes: Vec<_> = sandboxes.chain(snapshots).collect();
    let mut child_indexes = ChildIndexes::from([(None, Vec::new())]);
    // A sandbox's snapshots are shown before its children.
    for index in (family.sandboxes.len()..nodes.len()).chain(0..family.sandboxes.len()) {
        // Parents come first. A parent that comes later is ignored, so there can be no cycle.
        let parent = nodes[index].parent.and_then(|id| places.get(id).copied());
        child_indexes.entry(parent.filter(|&parent| parent < index)).or_default().push(index);
    }
    (nodes, child_indexes)
}

fn sandbox<'a>(one: &'a TreeSandbox, names: &HashMap<&String, String>) -> Node<'a> {
    let origin =
        one.snapshot_id.as_ref().map(|id| names.get(id).cloned().unwrap_or(format!("@{id}")));
    let (worker, note) = match &*one.state {
        "running" => (optional(&one.worker_id), origin.map(|origin| format!("from {origin}"))),
        "paused" => (NOTHING.into(), origin.map(|origin| format!("in {origin}"))),
        _ => (NOTHING.into(), one.end_reason.clone()),
    };
    let cells =
        [one.sandbox_id.clone(), one.state.clone(), worker, "".into(), note.unwrap_or_default()];
    Node { parent: one.parent_id.as_deref(), cells }
}

fn snapshot<'a>(
    one: &'a TreeSnapshot,
    checkpoints: &HashSet<&String>,
    now: SystemTime,
) -> Node<'a> {
    let state = match one.kept {
        true => "kept",
        false if checkpoints.contains(&one.snapshot_id) => "checkpoint",
        false => "in use",
    };
    let place = if one.durable { "(store)".into() } else { one.worker_id.clone() };
    let alone = one.exclusive_bytes.map_or("?".into(), bytes);
    let expiry = one.expires_at.map(|at| format!("expires in {}", until(Some(at), now)));
    let cells = [name(one), state.into(), place, alone, expiry.unwrap_or_default()];
    Node { parent: one.sandbox_id.as_deref(), cells }
}

fn name(snapshot: &TreeSnapshot) -> String {
    format!("@{}", snapshot.names.first().unwrap_or(&snapshot.snapshot_id))
}

#[cfg(test)]
mod tests {
    use forkyard_model::limits::MAX_FAMILY;
    use serde_json::{Value, json};

    use super::*;

    fn running(id: &str, parent: Option<&str>, snapshot: &str) -> Value {
        json!({"sandboxID": id, "parentID": parent, "state": "running", "workerID": "w1",
            "snapshotID": snapshot, "checkpoints": []})
    }

    fn drawn(sandboxes: Vec<Value>, snapshots: Value) -> String {
        let family = json!({"sandboxes": sandboxes, "snapshots": snapshots, "truncated": false});
        draw(&serde_json::from_value(family).unwrap(), SystemTime::UNIX_EPOCH)
    }

    #[test]
    fn snapshots_and_children_hang_from_their_sandbox() {
        let sandboxes = vec![
            json!({"sandboxID": "a", "state": "ended", "endReason": "panic\x1b[2J", "checkpoints": []}),
            running("b", Some("a"), "s1"),
            running("c", Some("a"), "s1"),
            running("d", Some("b"), "s2"),
        ];
        let snapshots = json!([
            {"snapshotID": "s1", "names": ["warm"], "sandboxID": "a", "kept": true, "durable": true,
                "workerID": "w1", "exclusiveBytes": 2048, "expiresAt": "1970-01-01T01:00:00Z"},
            {"snapshotID": "s2", "names": [], "sandboxID": "b", "kept": false, "durable": false,
                "workerID": "w1"},
        ]);
        assert_eq!(
            drawn(sandboxes, snapshots),
            "NAME       STATE    WORKER   ALONE     NOTE\n\
             a          ended    -                  panic\\u{1b}[2J\n\
             ├─ @warm   kept     (store)  2.00 KiB  expires in 1h\n\
             ├─ b       running  w1                 from @warm\n\
             │  ├─ @s2  in use   w1       ?\n\
             │  └─ d    running  w1                 from @s2\n\
             └─ c       running  w1                 from @warm\n"
        );
    }

    #[test]
    fn the_longest_lineage_is_drawn_in_short_lines() {
        let link = |n: usize| running(&format!("s{}", n + 1), Some(&format!("s{n}")), "x");
        let text = drawn((0..MAX_FAMILY).map(link).collect(), json!([]));
        assert_eq!(text.lines().count(), MAX_FAMILY + 1);
        assert!(text.lines().all(|line| line.chars().count() <= 110));
        assert!(text.ends_with("under s19999, 19999 deep, from @x\n"));
    }
}
