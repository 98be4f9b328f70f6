//! Keeps the worker and its pager writing with the key that the region has chosen.

use std::convert::Infallible;
use std::sync::Arc;

use forkyard_catalog::FORMAT_LEVEL;
use forkyard_encryption::Keys;
use forkyard_model::{ObjectKey, SealingKeyId};
use forkyard_rpc::Leader;
use forkyard_rpc::pager::ObjectKeys;
use forkyard_store::Keyring;
use tonic::{Code, Status};

use crate::control::membership::until_available;
use crate::error::Error;
use crate::pager::Pager;

pub struct ObjectKeyFollower {
    leader: Leader,
    ids: Vec<SealingKeyId>,
    keys: Vec<ObjectKey>,
    pub keyring: Arc<Keyring>,
}

impl ObjectKeyFollower {
    /// Fails if the worker lacks the region's key, so that such a worker gets no sandbox.
    pub async fn start(leader: &Leader, keys: &Keys) -> Result<Self, Error> {
        let ids: Vec<_> = keys.ids().collect();
        let choice = until_available(|| leader.choice(ids.clone())).await?;
        choice.map(|it| keys.choose(it.key)).transpose()?;
        let keyring = Arc::new(Keyring::new(keys.for_objects(), choice));
        Ok(Self { leader: leader.clone(), ids, keys: keys.for_objects(), keyring })
    }

    /// Hands the keys to the pager, and returns the highest format level that the two can work at.
    pub async fn send_to_pager(&self, pager: Pager) -> Result<u32, Error> {
        match self.send_keys(pager).await {
            Ok(()) => Ok(FORMAT_LEVEL),
            Err(status) if status.code() == Code::Unimplemented => {
                tracing::warn!(
                    "the pager is of the first release, and cannot encrypt; drain and restart this \
                     worker before `forkyard cluster upgrade`"
                );
                Ok(1)
            }
            Err(status) => Err(status.into()),
        }
    }

    pub async fn follow(self, pager: Pager) -> Infallible {
        loop {
            let choice = self.leader.next_choice(self.ids.clone(), self.keyring.encryption()).await;
            if let Some(key) = choice.map(|it| it.key).filter(|key| !self.ids.contains(key)) {
                tracing::error!("{}", forkyard_encryption::Error::NotTheRegions(key));
            }
            self.keyring.follow(choice);
            // This call fails only if the pager has ended, and then the worker starts again.
            _ = self.send_keys(pager.clone()).await;
        }
    }

    async fn send_keys(&self, mut pager: Pager) -> Result<(), Status> {
        let keys = ObjectKeys { keys: self.keys.clone(), encryption: self.keyring.encryption() };
        pager.set_keys(keys).await.map(drop)
    }
}
