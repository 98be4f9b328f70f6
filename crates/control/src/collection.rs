//! Deletes from the store what the catalog no longer needs. Only the leader collects.
//!
//! An object is needed from before it is written, and once it is not needed it never will be again.
//! So each page of a listing is checked against a catalog that is newer than the page, and a delete
//! is safe however late it arrives, even from a deposed leader. An object is deleted only in the
//! second pass that finds it dead, which gives a read that is under way time to end. The
//! collector's state is in memory, so a new leader starts over.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use forkyard_catalog::Catalog;
use forkyard_model::ClusterId;
use forkyard_rpc::chain;
use forkyard_store::{Name, Store};
use futures::StreamExt;
use tokio::time::{Instant, sleep};

use crate::backups::belongs_to;
use crate::node::Node;
use crate::stats;
use crate::store::{BackupLists, Failure};

/// An upload that lands late leaves an orphan, of which the catalog gives no sign.
const CHECK_ORPHANS_EVERY: Duration = Duration::from_secs(3600);

/// How many objects are checked each time the catalog is locked, and deleted in one request.
const PAGE: usize = 1000;

/// This many candidates take about 20 MiB. Any further dead objects wait for a later pass.
const MAX_CANDIDATES: usize = 400_000;

/// The collector rests so that passes take a tenth of the time. The rest is capped for each object
/// listed, so a pass that was slow only because of a stall is not followed by a long one.
const REST_FACTOR: u32 = 9;
const MAX_REST_PER_OBJECT: Duration = Duration::from_millis(10);

/// How long a pass waits for a backup that is being written. No object can be found dead until that
/// backup's list is in the store.
const WAIT_FOR_BACKUP: Duration = Duration::from_secs(3600);
const CHECK_LISTS_EVERY: Duration = Duration::from_millis(100);

/// Runs the collector. No failure ends this loop, so an outage of the store does not end the
/// leadership.
pub async fn collect(node: &Node) -> Infallible {
    let Some(every) = node.store.collect_every() else { return std::future::pending().await };
    let mut collector = Collector::default();
    let mut rest = every;
    loop {
        sleep(rest).await;
        let began = Instant::now();
        let outcome = collector.round(node).await;
        stats::collection_round_ended(outcome.is_err());
        if let Err(error) = outcome {
            tracing::warn!(error = chain(&error), "cannot collect the store's garbage yet");
        }
        let listed = std::mem::take(&mut collector.listed);
        rest = every.max((began.elapsed() * REST_FACTOR).min(MAX_REST_PER_OBJECT * listed));
    }
}

#[derive(Default)]
struct Collector {
    /// The objects that the last pass found dead, each with the region whose prefix it is under.
    candidates: HashSet<(ClusterId, Name)>,
    /// The replica's `drop_count` before the last pass, if that pass left nothing to do.
    idle_at_drop_count: Option<u64>,
    last_orphan_check: Option<Instant>,
    /// How many objects this round has listed.
    listed: u32,
}

impl Collector {
    async fn round(&mut self, node: &Node) -> Result<(), Failure> {
        let drop_count = node.replica.drop_count();
        let is_due = self.last_orphan_check.is_none_or(|at| at.elapsed() >= CHECK_ORPHANS_EVERY);
        if !is_due && self.idle_at_drop_count == Some(drop_count) {
            return Ok(());
        }
        self.idle_at_drop_count = None;
        let (own, store) = node.open_store().await?;
        let look =
            |catalog: &Catalog| Ok((catalog.may_collect(), catalog.restore_origin().cloned()));
        let (may_collect, restore_origin) = node.read(look).await?;
        let ancestors =
            restore_origin.map(|restore_origin| restore_origin.regions).unwrap_or_default();
        let regions = match may_collect {
            true => [&[own], &ancestors[..]].concat(),
            false => Vec::new(),
        };

        // A pass that fails does not delay the hourly work below, so its error is returned last.
        let passed = self.pass(node, &store, &regions).await;
        if is_due {
            // A restore that was never committed may have written its ancestors after the right
            // ones.
            if !ancestors.is_empty() && store.ancestors().await.ok().as_ref() != Some(&ancestors) {
                store.put_ancestors(&ancestors).await?;
            }
            node.drop_headless_backups(&store).await?;
            self.last_orphan_check = Some(Instant::now());
            for &region in &regions {
                store
                    .of(region)
                    .clear_uploads(SystemTime::now() - forkyard_store::LONGEST_UPLOAD)
                    .await?;
            }
        }
        passed?;
        self.idle_at_drop_count = self.candidates.is_empty().then_some(drop_count);
        Ok(())
    }

    async fn pass(
        &mut self,
        node: &Node,
        store: &Store,
        regions: &[ClusterId],
    ) -> Result<(), Failure> {
        let mut candidates = HashSet::new();
        let mut outcome = Ok(());
        for &region in regions {
            let store = store.of(region);
            let mut pages = store.list().chunks(PAGE);
            while let Some(page) = pages.next().await {
                let page = page.into_iter().collect::<Result<Vec<_>, _>>()?;
                self.listed = self.listed.saturating_add(page.len() as u32);
                let known = page.into_iter().filter_map(|it| Some((it.name?, it.bytes))).collect();
                let mut names = Vec::new();
                let mut bytes = 0;
                for (name, size) in dead(node, region, known).await? {
                    if self.candidates.contains(&(region, name)) {
                        names.push(name);
                        bytes += size;
                    } else if candidates.len() < MAX_CANDIDATES {
                        candidates.insert((region, name));
                    }
                }
                match store.delete(&names).await {
                    Ok(()) => count_deleted(names.len(), bytes),
                    // Objects that cannot be deleted must not stop the collection of later pages.
                    Err(error) => {
                        let room = MAX_CANDIDATES - candidates.len();
                        candidates.extend(names.into_iter().take(room).map(|name| (region, name)));
                        outcome = Err(error.into());
                    }
                }
            }
            // Nothing reads unfinished uploads, so they need no second pass.
            let files = store.unfinished().await?.into_iter().map(|file| (file.name, file));
            for (_, file) in dead(node, region, files.take(PAGE).collect()).await? {
                let bytes = file.bytes;
                file.discard().await?;
                count_deleted(1, bytes);
            }
        }
        self.candidates = candidates;
        if !regions.is_empty() {
            stats::collection_pass_ended();
        }
        outcome
    }
}

/// Returns the objects in `listed` that neither the catalog nor a backup needs, after a read-index
/// check.
async fn dead<T>(
    node: &Node,
    region: ClusterId,
    mut listed: Vec<(Name, T)>,
) -> Result<Vec<(Name, T)>, Failure> {
    if listed.is_empty() {
        return Ok(listed);
    }
    let give_up = Instant::now() + WAIT_FOR_BACKUP;
    while Instant::now() < give_up {
        let lists = node.backup_lists().await?;
        let keep_dead = |catalog: &Catalog| {
            let lists_are_complete = lists.cover(catalog);
            if lists_are_complete {
                listed.retain(|(name, _)| !is_needed(catalog, &lists, region, *name));
            }
            Ok(lists_are_complete)
        };
        if node.read(keep_dead).await? {
            return Ok(listed);
        }
        sleep(CHECK_LISTS_EVERY).await;
    }
    Err(Failure::Invalid("a backup has been under way for an hour".into()))
}

fn is_needed(catalog: &Catalog, lists: &BackupLists, region: ClusterId, name: Name) -> bool {
    let is_own = catalog.cluster() == Some(region);
    match (name.object(), name.backup()) {
        _ if !catalog.may_collect() => true,
        (Some(object), _) => catalog.needs(object) || lists.objects.contains(&object),
        (_, Some(id)) => is_own && catalog.backup(id).is_some_and(|it| belongs_to(name, it)),
        (None, None) => is_own,
    }
}

fn count_deleted(objects: usize, bytes: u64) {
    if objects > 0 {
        tracing::debug!(objects, bytes, "deleted from the store");
        stats::collected(objects, bytes);
    }
}
