//! Lists that the service must continue across several of the catalog's batches.

use forkyard_catalog::{Filter, MAX_BATCH_ROWS, NewSandbox, Source};
use forkyard_model::*;
use forkyard_rpc::control::*;

use crate::harness::*;

const BATCH: usize = MAX_BATCH_ROWS;
/// Enough sandboxes for two full batches and part of a third.
const COUNT: usize = 2 * BATCH + BATCH / 2;
const FORK_WIDTH: usize = 900;

/// The two ends of the list, and both sides of the first batch's end in either direction.
const RARE: [usize; 6] = [0, BATCH - 1, BATCH, COUNT - BATCH - 1, COUNT - BATCH, COUNT - 1];
/// A whole batch with no match lies between these two.
const ENDS: [usize; 2] = [0, COUNT - 1];

/// Ids ascend with `number`, so they keep its order among the children of one fork, which all
/// start at the same time.
fn id(number: usize) -> SandboxId {
    format!("{number:05}").parse().unwrap()
}

fn numbered(number: usize) -> NewSandbox {
    let metadata = [("rare", RARE.contains(&number)), ("end", ENDS.contains(&number))];
    let metadata = metadata.map(|(key, value)| (key.to_owned(), value.to_string()));
    let token = TokenDigest::of(&number.to_le_bytes());
    let plain = NewSandbox::new(id(number), TeamName::default(), token);
    NewSandbox { metadata: metadata.into(), ..plain }
}

/// The ids on each page of the sandboxes whose metadata has `key` set to true.
async fn pages(nodes: &Nodes, key: &str, oldest_first: bool, limit: usize) -> Vec<Vec<SandboxId>> {
    let metadata = [(key.to_owned(), true.to_string())].into();
    let mut filter = Filter { metadata, oldest_first, ..Filter::default() };
    let mut pages = Vec::new();
    loop {
        let page = nodes.client.list(List { filter: filter.clone(), limit }).await.unwrap();
        pages.push(page.sandboxes.into_iter().map(|it| it.sandbox.id).collect());
        assert!(pages.len() <= RARE.len(), "the list does not end: {pages:?}");
        filter.after = page.next;
        if filter.after.is_none() {
            return pages;
        }
    }
}

#[tokio::test]
async fn a_filtered_list_of_several_batches_has_exactly_its_matches_in_order() {
    let nodes = Nodes::start(1, 10_000);
    nodes.worker("a", COUNT as u64).await;
    for first in (0..COUNT).step_by(FORK_WIDTH) {
        let fork = Fork {
            source: Source::Named("base".parse().unwrap()),
            snapshot: SnapshotId(rand::random()),
            children: (first..COUNT.min(first + FORK_WIDTH)).map(numbered).collect(),
            lifetime: HOUR,
            placement: Placement::Auto,
        };
        assert!(nodes.client.fork(fork).await.unwrap().iter().all(Result::is_ok));
    }

    for oldest_first in [true, false] {
        for (key, numbers) in [("rare", &RARE[..]), ("end", &ENDS[..])] {
            let mut expected: Vec<_> = numbers.iter().copied().map(id).collect();
            if !oldest_first {
                expected.reverse();
            }
            for limit in [1, 2, 4, 100] {
                assert_eq!(
                    pages(&nodes, key, oldest_first, limit).await,
                    expected.chunks(limit).collect::<Vec<_>>(),
                    "{key}, oldest first: {oldest_first}, {limit} a page"
                );
            }
        }
        assert_eq!(pages(&nodes, "absent", oldest_first, 100).await, [[]]);
    }
}
