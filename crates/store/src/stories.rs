//! Sandboxes' stories, stored in segments as `stories/REGION/DAY/SANDBOX/SEGMENT`.
//!
//! Stories lie beside the region's prefix, so the collector never lists them, and by day, so expiry
//! lists only what it deletes. A segment has one writer, which may write it again with more in it.
//! No request here is repeated or counted in the store's metrics: writers try again in their next
//! round, and a story must not look like a snapshot's traffic.

use std::time::Duration;

use forkyard_model::limits::{STORY_DAYS, STORY_SEGMENT_SPAN};
use forkyard_model::story::{Line, collate};
use forkyard_model::{SandboxId, UnixMillis};
use forkyard_snapshot_format::{Envelope, FormatError};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path as Key;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Location, Store};

const DAY_MS: u64 = 24 * 3600 * 1000;
const READS_AT_ONCE: usize = 16;
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// Names a segment of a story. Its lines begin within `STORY_SEGMENT_SPAN` after `begins`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StorySegment {
    pub begins: UnixMillis,
    /// Tells apart segments that begin at the same time.
    pub mark: u64,
}

impl Store {
    pub async fn put_story_segment(
        &self,
        segment: StorySegment,
        lines: &[Line],
    ) -> Result<(), Error> {
        let (Some(first), StorySegment { begins: UnixMillis(begins), mark }) =
            (lines.first(), segment)
        else {
            return Ok(());
        };
        let story_folder = self.story_folder(begins / DAY_MS, &first.sandbox);
        self.put_json(story_folder.join(format!("{begins}-{mark:016x}")), lines).await
    }

    /// Returns the newest lines from before `before`, in order: more than `enough` of them, if
    /// there are so many.
    pub async fn story(
        &self,
        id: &SandboxId,
        now: UnixMillis,
        before: UnixMillis,
        enough: usize,
    ) -> Result<Vec<Line>, Error> {
        let today = now.0 / DAY_MS;
        // A writer's clock may be ahead.
        let days = (today.saturating_sub(STORY_DAYS)..=today + 1).map(|day| async move {
            self.with_timeout(
                self.once.list(Some(&self.story_folder(day, id))).try_collect::<Vec<_>>(),
            )
            .await
        });
        let listed = futures::future::try_join_all(days).await?.into_iter().flatten();
        let mut segments: Vec<_> = listed
            .filter_map(|found| {
                let begins = found.location.filename()?.split_once('-')?.0.parse().ok()?;
                Some((UnixMillis(begins), found.location))
            })
            .filter(|(begins, _)| *begins < before)
            .collect();
        segments.sort();

        let mut lines: Vec<Line> = Vec::new();
        for newest in segments.rchunks(READS_AT_ONCE) {
            let oldest_wanted = lines.len().checked_sub(enough + 1).map(|at| lines[at].at);
            if newest.iter().all(|(begins, _)| Some(*begins + STORY_SEGMENT_SPAN) < oldest_wanted) {
                break;
            }
            let reads = newest.iter().map(|(_, key)| self.json::<Vec<Line>>(key));
            let read = futures::future::try_join_all(reads).await?.into_iter().flatten().flatten();
            lines.extend(read.filter(|line| line.at < before));
            collate(&mut lines);
            lines.drain(..lines.len().saturating_sub(enough * 2));
        }
        Ok(lines)
    }

    /// The number of the last line that control has stored.
    pub async fn story_cursor(&self) -> Result<u64, Error> {
        self.json(&self.stories().join("bookmark")).await.map(Option::unwrap_or_default)
    }

    pub async fn put_story_cursor(&self, number: u64) -> Result<(), Error> {
        self.put_json(self.stories().join("bookmark"), number).await
    }

    /// Deletes the days that are past keeping, and counts their segments.
    pub async fn expire_stories(&self, now: UnixMillis) -> Result<usize, Error> {
        let days = self.with_timeout(self.once.list_with_delimiter(Some(&self.stories()))).await?;
        let is_past = |day: u64| day.saturating_add(STORY_DAYS) < now.0 / DAY_MS;
        let mut past = days.common_prefixes;
        past.retain(|day| day.filename().and_then(|name| name.parse().ok()).is_some_and(is_past));
        let once = self.once.clone();
        let keys = stream::iter(past.clone()).flat_map(move |day| once.list(Some(&day)));
        let deleted = self.once.delete_stream(keys.map_ok(|found| found.location).boxed());
        let counted = deleted.try_fold(0, async |count, _| Ok(count + 1)).await;
        let count = counted.map_err(|error| self.unavailable(error))?;
        // Each sandbox has left an empty folder.
        if let Location::Folder(root) = &self.location {
            for path in past.iter().map(|day| root.join(day.as_ref())) {
                let removed = tokio::fs::remove_dir_all(&path).await;
                removed.map_err(|source| Error::Folder { path, source })?;
            }
        }
        Ok(count)
    }

    fn stories(&self) -> Key {
        format!("stories/{}", self.region).into()
    }

    fn story_folder(&self, day: u64, id: &SandboxId) -> Key {
        self.stories().join(day.to_string()).join(id.as_str())
    }

    async fn put_json(&self, key: Key, value: impl Serialize) -> Result<(), Error> {
        let body = serde_json::to_vec(&value).map_err(|error| Error::Source(error.into()))?;
        let object = Envelope::STORY.encode(&body).map_err(|error| Error::Source(error.into()))?;
        let object = self.keyring.wrap(&key, object.into())?;
        self.with_timeout(self.once.put(&key, object.into())).await.map(drop)
    }

    /// Returns `None` if the object has gone since it was listed, or is damaged, so that the rest
    /// of a story can still be read.
    async fn json<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, Error> {
        let fetch = async {
            match self.once.get(key).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Err(object_store::Error::PermissionDenied { .. })
                    if self.is_unlisted(key).await =>
                {
                    Ok(None)
                }
                found => found?.bytes().await.map(Some),
            }
        };
        let Some(object) = self.with_timeout(fetch).await? else { return Ok(None) };
        let body = self.keyring.unwrap(key, &object).and_then(|it| Envelope::STORY.decode(&it));
        let value = body.and_then(|it| serde_json::from_slice(&it).map_err(FormatError::malformed));
        Ok(value.inspect_err(|error| tracing::error!(%key, %error, "a damaged story")).ok())
    }

    async fn with_timeout<T>(
        &self,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Error> {
        match tokio::time::timeout(ANSWER_WITHIN, request).await {
            Ok(answer) => answer.map_err(|error| self.unavailable(error)),
            Err(late) => Err(Error::unavailable(&self.location, late)),
        }
    }
}
