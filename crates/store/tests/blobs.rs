//! Blobs in a folder store.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use forkyard_model::{Blob, BlobId};
use forkyard_store::{Error, Location, Name, Store};
use futures::TryStreamExt;
use tempfile::TempDir;

const ID: BlobId = BlobId([1; 16]);
const FRAME: usize = 256 << 10;

fn open(dir: &TempDir) -> Result<(Store, PathBuf)> {
    let store = Store::open(&Location::Folder(dir.path().into()), "region")?;
    Ok((store, dir.path().join(format!("region/{}", Name::Blob(ID)))))
}

async fn read(store: &Store, blob: Blob, range: Range<usize>) -> Result<Vec<u8>, Error> {
    let pieces = store.read_blob(blob, range.start as u64..range.end as u64);
    Ok(pieces.try_collect::<Vec<_>>().await?.concat())
}

#[tokio::test]
async fn version_1_is_written_and_read_as_its_fixture() -> Result<()> {
    let dir = TempDir::new()?;
    let text = b"A file in a volume.\n";
    let (store, path) = open(&dir)?;
    let blob = store.put_blob(ID, &text[..]).await?;
    assert_eq!(fs::read(&path)?, include_bytes!("fixtures/v1.blob"));
    assert_eq!(read(&store, blob, 0..99).await?, text);
    Ok(())
}

#[tokio::test]
async fn any_range_is_read_and_a_damaged_or_misplaced_frame_is_refused() -> Result<()> {
    let dir = TempDir::new()?;
    let (store, path) = open(&dir)?;
    let whole: Vec<_> = (0..17 * FRAME + 5).map(|at| (at % 251) as u8).collect();
    let blob = store.put_blob(ID, &whole[..]).await?;
    for range in [0..whole.len(), 0..0, FRAME - 1..FRAME + 1, 17 * FRAME..whole.len()] {
        assert!(read(&store, blob, range.clone()).await? == whole[range]);
    }

    let mut object = fs::read(&path)?;
    let framed = 32 + FRAME;
    object[4 + framed + 99] ^= 1;
    object.copy_within(4 + 2 * framed..4 + 3 * framed, 4 + 3 * framed);
    fs::write(&path, object)?;
    for (frame, is_whole) in [true, false, true, false].into_iter().enumerate() {
        assert_eq!(read(&store, blob, frame * FRAME..frame * FRAME + 1).await.is_ok(), is_whole);
    }
    Ok(())
}
