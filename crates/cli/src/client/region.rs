//! The operators' routes.

use anyhow::Result;
use forkyard_api_types::{
    Backup, ControlRequest, DrainStatus, MoveStatus, RegionStatus, RestoreRequest, RestoreResult,
    RetireRequest, UpgradeResult,
};
use forkyard_model::{BackupId, ClusterId, SandboxId, WorkerName};
use reqwest::{Method, StatusCode};
use serde_json::json;

use super::{Answer, Api};

/// A backup's name has all that another region needs to find the backup.
pub fn backup_name(backup: &Backup) -> String {
    format!("{}/{}", backup.cluster_id, backup.backup_id)
}

impl Api {
    pub async fn status(&self) -> Result<Answer<RegionStatus>> {
        self.call(self.request(Method::GET, "/region")).await
    }

    /// Returns true if the node votes, and false if it is still catching up.
    pub async fn add_control(&self, id: u64, address: &str) -> Result<bool> {
        let body = ControlRequest { address: address.to_owned() };
        let answer = self
            .send(self.with_body(Method::PUT, &format!("/region/controls/{id}"), &body))
            .await?;
        Ok(answer.status() != StatusCode::ACCEPTED)
    }

    pub async fn remove_control(&self, id: u64) -> Result<()> {
        self.delete(&format!("/region/controls/{id}")).await
    }

    pub async fn upgrade(&self) -> Result<Answer<UpgradeResult>> {
        self.call(self.request(Method::POST, "/region/upgrade")).await
    }

    pub async fn back_up(&self) -> Result<Answer<Backup>> {
        self.call(self.slow_post("/region/backups", &json!({}))).await
    }

    pub async fn backups(&self) -> Result<Vec<Answer<Backup>>> {
        self.call(self.request(Method::GET, "/region/backups")).await
    }

    pub async fn delete_backup(&self, id: BackupId) -> Result<()> {
        self.delete(&format!("/region/backups/{id}")).await
    }

    pub async fn restore(
        &self,
        cluster: ClusterId,
        backup: Option<BackupId>,
    ) -> Result<Answer<RestoreResult>> {
        let body = RestoreRequest { cluster_id: cluster, backup_id: backup };
        self.call(self.slow_post("/region/restore", &body)).await
    }

    pub async fn retire(&self, cluster: ClusterId) -> Result<()> {
        let body = RetireRequest { cluster_id: cluster };
        self.send(self.with_body(Method::POST, "/region/retire", &body)).await.map(drop)
    }

    pub async fn set_draining(&self, worker: &WorkerName, draining: bool) -> Result<()> {
        let method = if draining { Method::PUT } else { Method::DELETE };
        self.send(self.request(method, &format!("/region/workers/{worker}/drain"))).await.map(drop)
    }

    pub async fn remaining(&self, worker: &WorkerName) -> Result<DrainStatus> {
        self.call(self.request(Method::GET, &format!("/region/workers/{worker}/drain"))).await
    }

    pub async fn move_status(&self, id: &SandboxId) -> Result<MoveStatus> {
        self.call(self.request(Method::GET, &format!("/region/moves/{id}"))).await
    }

    pub async fn remove_worker(&self, worker: &WorkerName) -> Result<()> {
        self.delete(&format!("/region/workers/{worker}")).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        self.send(self.request(Method::DELETE, path)).await.map(drop)
    }
}
