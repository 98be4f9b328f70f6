//! The leader's access to the object store, and its jobs there that outlast a call.

mod backup_lists;
mod key_reports;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use forkyard_catalog::Rejection;
use forkyard_encryption::ControlKeys;
use forkyard_model::{BackupId, ClusterId, Encryption, SealingKeyId};
use forkyard_rpc::chain;
use forkyard_rpc::control::{Answer, BackupInfo, Refusal, Restored};
use forkyard_store::{Location, Store};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::Config;
pub use backup_lists::BackupLists;
pub use key_reports::{HEARD_WITHIN, KeyReports};

const NO_STORE: &str = "the control nodes have no `store` in their config; give them the workers'";

/// How long a job's outcome waits for a caller that is between two attempts.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Store(#[from] forkyard_store::Error),
    /// The text names the cause and the cure.
    #[error("{0}")]
    Invalid(String),
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => refusal,
            Failure::Store(error) if error.is_transient() => {
                Rejection::NotCaptured(chain(&error)).into()
            }
            other => Rejection::Invalid(chain(&other)).into(),
        }
    }
}

/// When the leader makes automatic backups, and how many it keeps.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// `None` if there are no automatic backups.
    pub every: Option<Duration>,
    pub kept: usize,
}

pub struct StoreAccess {
    pub location: Option<Location>,
    /// The node's certificate. The keys are beside it, and are read at each use, so that a new key
    /// needs no restart.
    certificate: PathBuf,
    pub key_reports: KeyReports,
    collect_every: Duration,
    /// The store is opened at first use, because its prefix is the cluster id, which a node may not
    /// know when it starts.
    opened: OnceCell<Store>,
    pub schedule: Schedule,
    pub lists: tokio::sync::Mutex<Arc<BackupLists>>,
    pub backups: Jobs<BackupId, BackupInfo>,
    pub restores: Jobs<(ClusterId, Option<BackupId>), Restored>,
    /// Locked by a restore from its check that the region is empty to its commit, and by an
    /// automatic backup.
    pub restoring: tokio::sync::Mutex<()>,
}

impl StoreAccess {
    pub fn new(config: &Config) -> Self {
        Self {
            location: config.store.clone(),
            certificate: config.node_certificate.clone(),
            key_reports: KeyReports::default(),
            collect_every: Duration::from_secs(config.collect_every_seconds),
            opened: OnceCell::new(),
            schedule: Schedule {
                every: Some(Duration::from_secs(config.backup_every_seconds))
                    .filter(|it| !it.is_zero()),
                kept: config.backups_kept as usize,
            },
            lists: Default::default(),
            backups: Jobs(Arc::default()),
            restores: Jobs(Arc::default()),
            restoring: Default::default(),
        }
    }

    /// The ids of this node's keys. The result is `None` if the node has no store, and empty if it
    /// can read no keys.
    pub fn key_ids(&self) -> Option<Vec<SealingKeyId>> {
        self.location.as_ref().map(|_| self.keys().ids())
    }

    /// Reads this node's keys. Without any, the node still serves and collects, and whatever needs
    /// them reports that they are missing.
    fn keys(&self) -> ControlKeys {
        ControlKeys::beside(&self.certificate).unwrap_or(ControlKeys(Vec::new()))
    }

    /// Returns the region's store, set to encrypt with the `chosen` key.
    pub async fn open(
        &self,
        cluster: ClusterId,
        chosen: impl FnOnce() -> Option<Encryption>,
    ) -> Result<Store, Failure> {
        let location = self.location.clone().ok_or_else(|| Failure::Invalid(NO_STORE.into()))?;
        let open = || off_thread(move || Ok(Store::open(&location, &cluster.to_string())?));
        let store = self.opened.get_or_try_init(open).await?.clone();
        store.keyring().add(self.keys().0);
        // Plaintext is always accepted, since a backup of the first release may be restored into a
        // region that has never had any.
        store.keyring().follow(chosen().map(|it| Encryption { has_plaintext: true, ..it }));
        Ok(store)
    }

    /// How often the collector runs, or `None` if the node has no store.
    pub fn collect_every(&self) -> Option<Duration> {
        self.location.as_ref().map(|_| self.collect_every)
    }
}

pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| Failure::Invalid(error.to_string()))?
}

type Job<T> = Shared<BoxFuture<'static, Answer<T>>>;

/// Work that goes on when its caller stops waiting, and that a repeat of the call joins.
pub struct Jobs<K, T>(Arc<Mutex<BTreeMap<K, Job<T>>>>);

impl<K: Ord + Copy + Send + Sync + 'static, T: Clone + Send + Sync + 'static> Jobs<K, T> {
    pub fn has(&self, key: K) -> bool {
        self.0.lock().contains_key(&key)
    }

    pub async fn join(
        &self,
        key: K,
        work: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> Answer<T> {
        let start = || {
            let job = async { Ok(work.await?) }.boxed().shared();
            let jobs = Self(self.0.clone());
            let own = job.clone();
            tokio::spawn(async move {
                _ = own.clone().await;
                tokio::time::sleep(LINGER).await;
                jobs.forget(key, &own);
            });
            job
        };
        let job = self.0.lock().entry(key).or_insert_with(start).clone();
        let outcome = job.clone().await;
        self.forget(key, &job);
        outcome
    }

    fn forget(&self, key: K, job: &Job<T>) {
        self.0.lock().retain(|other, known| *other != key || !known.ptr_eq(job));
    }
}
