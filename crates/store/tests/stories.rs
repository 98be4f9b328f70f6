//! Stories in a folder store.

use std::fs;

use anyhow::Result;
use forkyard_model::story::{Kind, Line, Owner, ReservedTime};
use forkyard_model::{Epoch, RequestId, SandboxId, UnixMillis};
use forkyard_store::{Location, Store, StorySegment};
use tempfile::TempDir;

const DAY: u64 = 24 * 3600 * 1000;

fn open() -> Result<(TempDir, Store, SandboxId)> {
    let dir = TempDir::new()?;
    let store = Store::open(&Location::Folder(dir.path().into()), "region")?;
    Ok((dir, store, "sandbox1".parse()?))
}

fn line(at: u64) -> Result<Line> {
    Ok(Line {
        at: UnixMillis(at),
        number: at,
        sandbox: "sandbox1".parse()?,
        parent: Some("parent1".parse()?),
        worker: "worker-1".parse()?,
        epoch: Epoch::FIRST,
        request: Some(RequestId([7; 16])),
        kind: Kind::Ended,
        text: "it was killed".into(),
        owner: Some(Owner { team: "lab".parse()?, first_event: 2 }),
        took_ms: Some(3),
        exit_code: Some(-1),
        spent: Some(ReservedTime { vcpu_ms: 4, mib_seconds: 5 }),
    })
}

async fn put(store: &Store, at: u64) -> Result<()> {
    Ok(store
        .put_story_segment(StorySegment { begins: UnixMillis(at), mark: 0 }, &[line(at)?])
        .await?)
}

#[tokio::test]
async fn version_1_is_read_from_its_fixture() -> Result<()> {
    let (dir, store, id) = open()?;
    put(&store, 1).await?;
    let object = dir.path().join("stories/region/0/sandbox1/1-0000000000000000");
    fs::write(object, include_bytes!("fixtures/v1.chapter"))?;
    assert_eq!(store.story(&id, UnixMillis(2), UnixMillis::NEVER, 9).await?, [line(1)?]);
    Ok(())
}

#[tokio::test]
async fn a_line_is_read_for_seven_whole_days_and_then_leaves_nothing() -> Result<()> {
    let (dir, store, id) = open()?;
    put(&store, DAY - 1).await?;
    put(&store, DAY).await?;
    for (now, expired, left) in [(8 * DAY - 1, 0, 2), (8 * DAY, 1, 1), (9 * DAY, 1, 0)] {
        assert_eq!(store.expire_stories(UnixMillis(now)).await?, expired);
        assert_eq!(store.story(&id, UnixMillis(now), UnixMillis::NEVER, 9).await?.len(), left);
    }
    assert_eq!(fs::read_dir(dir.path().join("stories/region"))?.count(), 0);
    Ok(())
}

#[tokio::test]
async fn a_long_story_is_read_from_its_end_and_a_page_at_a_time() -> Result<()> {
    let (_dir, store, id) = open()?;
    let hour = |count: u64| count * DAY / 24;
    for count in 0..100 {
        put(&store, hour(count)).await?;
    }
    for (before, last) in [(UnixMillis::NEVER, 99), (UnixMillis(hour(50)), 49)] {
        let lines = store.story(&id, UnixMillis(hour(100)), before, 3).await?;
        let times: Vec<_> = lines.iter().map(|line| line.at.0).collect();
        assert_eq!(times, (last - 5..=last).map(hour).collect::<Vec<_>>());
    }
    Ok(())
}
