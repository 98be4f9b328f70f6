//! The requests that pause and resume a sandbox, and that set how long it lives.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TimeoutRequest {
    /// The sandbox is killed or paused this many seconds from now. Zero means at once.
    pub timeout: i64,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PauseRequest {
    /// With false, only the disk is kept, and the sandbox boots when it is resumed.
    pub memory: Option<bool>,
    /// With true, a sandbox whose agent does not answer is left running.
    pub require_healthy_guest: Option<bool>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ConnectRequest {
    /// The sandbox lives for at least this many seconds more. The default is 300.
    pub timeout: Option<i64>,
    /// With false, a paused sandbox boots from its disk. A running sandbox is not affected.
    pub memory: Option<bool>,
    /// A paused sandbox gets this many vCPUs. Any change of size needs `memory: false`, unless the
    /// pause kept only the disk. A running sandbox keeps its size.
    pub cpu_count: Option<u32>,
    /// A paused sandbox gets this many MiB of memory.
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// A paused sandbox's disk grows to this many MiB.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RetentionRequest {
    /// The sandbox is deleted this many seconds after its pause. With null, it is kept until it is
    /// killed.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required)]
    pub paused_retention_seconds: Option<i64>,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Autosave {
    /// The sandbox's memory and disk are saved to the store this often. Null means never.
    #[schema(minimum = 1, maximum = 86400)]
    pub every_seconds: Option<u64>,
    /// With true, the sandbox is started again from its last save when its host is lost. It is then
    /// also suspended whenever its worker has no lease.
    pub failover: Option<bool>,
}
