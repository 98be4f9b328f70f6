//! Copies story lines to the store, and deletes the stories that have expired. Only the leader does
//! so. Readers drop a line that is stored twice, so a new leader may repeat its predecessor's work.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use forkyard_model::limits::STORY_SEGMENT_SPAN;
use forkyard_model::story::Line;
use forkyard_rpc::chain;
use forkyard_store::{Store, StorySegment};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use crate::node::{Node, now};
use crate::store::Failure;

const STORE_EVERY: Duration = Duration::from_secs(5);
const EXPIRE_EVERY: Duration = Duration::from_secs(3600);
const LINES_PER_ROUND: usize = 4096;
const WRITES_AT_ONCE: usize = 32;

/// Stores new lines and deletes old stories. No failure ends this loop, so an outage of the store
/// does not end the leadership.
pub async fn archive(node: &Node) -> Infallible {
    if node.store.location.is_none() {
        return std::future::pending().await;
    }
    let storing = async {
        let mut stored = None;
        loop {
            sleep(STORE_EVERY).await;
            if let Err(error) = catch_up(node, &mut stored).await {
                tracing::warn!(error = chain(&error), "cannot store sandboxes' stories yet");
            }
        }
    };
    let expiring = async {
        loop {
            sleep(STORE_EVERY).await;
            if let Err(error) = expire(node).await {
                tracing::warn!(error = chain(&error), "cannot delete old stories yet");
            }
            sleep(EXPIRE_EVERY).await;
        }
    };
    tokio::select! {
        never = storing => never,
        never = expiring => never,
    }
}

async fn catch_up(node: &Node, stored: &mut Option<u64>) -> Result<(), Failure> {
    let stories = node.replica.stories.watch();
    let (_, store) = node.open_store().await?;
    let stored = match stored {
        Some(known) => known,
        None => stored.insert(store.story_cursor().await?),
    };
    let goal = stories.borrow().last();
    while *stored < goal {
        let round = stories.borrow().after(*stored, None, LINES_PER_ROUND);
        if round.has_gap {
            tracing::info!(
                after = *stored,
                "any events from before this node began are not stored"
            );
        }
        put(&store, round.lines).await?;
        store.put_story_cursor(round.reached).await?;
        *stored = round.reached;
    }
    node.replica.stories.mark_stored(*stored);
    Ok(())
}

async fn put(store: &Store, lines: Vec<Line>) -> Result<(), Failure> {
    let mut segments = BTreeMap::<_, Vec<Line>>::new();
    for line in lines {
        let span = line.at.0 / STORY_SEGMENT_SPAN.as_millis() as u64;
        segments.entry((line.sandbox.clone(), span)).or_default().push(line);
    }
    let write = |lines: Vec<Line>| async move {
        let begins = lines.iter().map(|line| line.at).min().unwrap_or_default();
        // A late copy of a shorter chapter, from a round that failed, must not replace this one.
        let mark = lines.last().map_or(0, |line| line.number);
        store.put_story_segment(StorySegment { begins, mark }, &lines).await
    };
    let writes = stream::iter(segments.into_values()).map(write).buffer_unordered(WRITES_AT_ONCE);
    Ok(writes.boxed().try_collect().await?)
}

/// Deletes expired stories, including those of the regions that this one was restored from, where
/// no leader may be left to do it.
async fn expire(node: &Node) -> Result<(), Failure> {
    let (own, store) = node.open_store().await?;
    let older = node.replica.catalog().restore_origin().map(|it| it.regions.clone());
    for region in older.into_iter().flatten().chain([own]) {
        store.of(region).expire_stories(now()).await?;
    }
    Ok(())
}
