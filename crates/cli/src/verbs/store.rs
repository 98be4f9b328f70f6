//! `store check` and `store rekey`, which work on the store from here.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use forkyard_encryption::Keys;
use forkyard_model::Encryption;
use forkyard_store::{Audit, Keyring, Listed, Location, NeededObjects, audit};
use serde_json::{Value, json};

use crate::client::Api;
use crate::options::Shared;
use crate::terminal::table::bytes;
use crate::terminal::{Progress, printable};

/// The text lists this many findings of each kind. The JSON has them all.
const MAX_LINES: usize = 100;

#[derive(clap::Subcommand)]
pub enum Store {
    /// Read every durable snapshot and blob in full, and list what is damaged and what nothing needs
    Check(Options),
    /// Encrypt anew each object that is not under the region's key, so that older keys can go
    Rekey(Options),
}

#[derive(clap::Args)]
pub struct Options {
    /// Where the store is from here. The default is the control nodes' `store`
    #[arg(long, value_name = "URL")]
    store: Option<Location>,
    /// The region's sealing.keys
    #[arg(long, value_name = "FILE", env = "FORKYARD_SEALING_KEYS")]
    keys: Option<PathBuf>,
    #[command(flatten)]
    shared: Shared,
}

impl Store {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Check(options) => options.check().await,
            Self::Rekey(options) => options.rekey().await,
        }
    }
}

impl Options {
    async fn location(&self, api: &Api) -> Result<Location> {
        let store = match self.store.clone() {
            Some(store) => store,
            None => (api.needs().await?.1)
                .context("the control nodes have no `store` in their config; give --store")?,
        };
        // A missing folder would be made, and every snapshot would then be called damaged.
        if let Location::Folder(path) = &store {
            ensure!(path.is_dir(), "{store} is no folder on this host; give --store");
        }
        Ok(store)
    }

    /// Fails without the region's key, since every object would then pass for damaged.
    async fn keyring(&self, api: &Api) -> Result<Arc<Keyring>> {
        let listed = api.sealing_keys().await?;
        let Some(used) = listed.iter().map(|key| &key.fields).find(|key| key.in_use) else {
            return Ok(Arc::default());
        };
        let file = self.keys.as_ref().context(
            "the region's objects are encrypted; give its sealing.keys with --keys, or in \
             FORKYARD_SEALING_KEYS",
        )?;
        let keys = Keys::load(file)?;
        let key = keys.ids().find(|id| id.to_string() == used.id).with_context(|| {
            format!("the region encrypts with key {}, which is not in {}", used.id, file.display())
        })?;
        let encryption = Encryption { key, has_plaintext: used.with_plaintext };
        Ok(Keyring::new(keys.for_objects(), Some(encryption)).into())
    }

    async fn rekey(&self) -> Result<()> {
        let api = self.shared.api()?;
        // A region that is not retired may still run, and reads the shared objects with its own
        // keys alone.
        let origin = api.status().await?.fields.restored_from;
        if let Some(region) = origin.and_then(|it| it.unretired.into_iter().next()) {
            bail!("this region shares objects with {region}; run `forkyard cluster retire` first");
        }
        let location = self.location(&api).await?;
        let keyring = self.keyring(&api).await?;
        let NeededObjects { cluster, ancestors, .. } = api.needs().await?.0;
        let store = forkyard_store::Store::open(&location, &cluster.to_string())?;
        let store = store.with_keyring(keyring);
        let regions = [vec![cluster], ancestors].concat();
        for name in store.backup_names().await? {
            if let forkyard_store::Name::BackupRestored(backup) = name {
                bail!(
                    "another region was restored from backup {backup}, and reads these objects \
                     with its own keys; delete that backup once that region is gone"
                );
            }
        }
        let rewritten = Progress::during("Encrypting", store.rekey(&regions)).await?;
        self.shared.report(&json!({"rewritten": rewritten}), || format!("rewritten: {rewritten}\n"))
    }

    async fn check(&self) -> Result<()> {
        let shared = &self.shared;
        let api = self.shared.api()?;
        let store = self.location(&api).await?;
        let keyring = self.keyring(&api).await?;
        let needs = async || anyhow::Ok(api.needs().await?.0);
        let found = Progress::during("Checking", audit(&store, keyring, needs)).await?;
        shared.report(&as_json(&found), || as_text(&found))?;
        let damaged = found.damaged.len();
        let all = found.snapshots;
        let doubt = if found.layers == 0 { "; check that this is the region's store" } else { "" };
        ensure!(damaged == 0, "{damaged} of {all} snapshots are damaged in {store}{doubt}");
        let damaged = found.damaged_blobs.len();
        let all = found.blobs;
        ensure!(damaged == 0, "{damaged} of {all} blobs are damaged in {store}");
        Ok(())
    }
}

fn as_json(found: &Audit) -> Value {
    let objects = |listed: &[Listed]| -> Value {
        let object =
            |it: &Listed| json!({"key": it.key, "bytes": it.bytes, "foreign": it.name.is_none()});
        listed.iter().map(object).collect()
    };
    let damaged = found.damaged.iter().map(|(id, cause)| json!({"snapshotID": id, "cause": cause}));
    let blobs = found.damaged_blobs.iter().map(|(id, cause)| json!({"id": id, "cause": cause}));
    json!({
        "snapshots": found.snapshots,
        "layers": found.layers,
        "bytes": found.bytes,
        "damaged": damaged.collect::<Value>(),
        "blobs": found.blobs,
        "damagedBlobs": blobs.collect::<Value>(),
        "orphans": objects(&found.orphans),
        "leftovers": objects(&found.leftovers),
        "keys": by_key(found).collect::<Value>(),
    })
}

fn by_key(found: &Audit) -> impl Iterator<Item = (String, u64)> {
    let name = |key: Option<_>| key.map_or("none".to_owned(), |id| format!("{id}"));
    found.keys.iter().map(move |(key, count)| (name(*key), *count))
}

fn as_text(found: &Audit) -> String {
    let objects = |kind: &str, listed: &[Listed]| {
        lines(listed.iter().map(|it| {
            let note = if it.name.is_none() { ", not Forkyard's, so never deleted" } else { "" };
            format!("{kind} {} ({}{note})", it.key, bytes(it.bytes))
        }))
    };
    let damaged = lines(found.damaged.iter().map(|(id, cause)| format!("damaged {id}: {cause}")));
    let damaged = damaged
        + &lines(
            found.damaged_blobs.iter().map(|(id, cause)| format!("damaged blob {id}: {cause}")),
        );
    let Audit { snapshots, layers, orphans, leftovers, .. } = found;
    let keys: String =
        by_key(found).map(|(key, count)| format!("objects under key {key}: {count}\n")).collect();
    format!(
        "{damaged}{}{}{keys}snapshots: {snapshots}, damaged: {}, whole layers: {layers} ({}), orphans: {} \
         ({})\n",
        objects("orphan", orphans),
        objects("leftover", leftovers),
        found.damaged.len(),
        bytes(found.bytes),
        orphans.len(),
        bytes(orphans.iter().map(|it| it.bytes).sum()),
    )
}

fn lines(all: impl ExactSizeIterator<Item = String>) -> String {
    let more = all.len().saturating_sub(MAX_LINES);
    let more = (more > 0).then(|| format!("and {more} more, which --json lists"));
    all.take(MAX_LINES).chain(more).map(|line| printable(&line) + "\n").collect()
}
