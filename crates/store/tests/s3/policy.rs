//! A bucket behind a policy that is scoped to its prefix.

use std::time::SystemTime;

use anyhow::Result;
use forkyard_model::SnapshotId;
use forkyard_store::{Error, Store};

use crate::proxy::Fault::Status;
use crate::proxy::Proxy;
use crate::{SECRET, location, with_garage};

#[test]
fn what_a_policy_for_one_prefix_forbids_is_not_needed() -> Result<()> {
    with_garage(SECRET, async |garage| {
        location(garage)?.prepare().await?;
        let proxy = Proxy::start(garage).await?;
        let scoped = location(&proxy.endpoint)?;
        let store = Store::open(&scoped, "a")?;
        proxy.inject("HEAD", &[Status(403)]);
        scoped.prepare().await?;
        proxy.inject("GET", &[Status(403)]);
        assert_eq!(store.clear_uploads(SystemTime::now()).await?, 0);
        proxy.inject("GET", &[Status(403)]);
        assert_eq!(scoped.keeps_deleted().await?, None);

        // S3 answers so for a missing object too.
        proxy.inject("GET /bucket/prefix/", &[Status(403); 4]);
        let absent = store.manifest(SnapshotId([1; 16])).await;
        assert!(matches!(absent, Err(Error::Missing { .. })), "{absent:?}");
        assert_eq!(store.story_cursor().await?, 0);
        store.put_ancestors(&[]).await?;
        assert!(store.ancestors().await.unwrap_err().is_transient());
        assert_eq!(proxy.unused_faults(), 0);
        Ok(())
    })
}
