//! Creating a sandbox, and what answers say of one.

use std::collections::BTreeMap;

use forkyard_model::SandboxId;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::compatibility::{lenient, lenient_list};
use crate::{Autosave, Hidden, Network, NetworkDetail, Time, VolumeMount};

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CreateRequest {
    /// The sandbox starts from this template (`name` or `name:tag`), or from the kept snapshot with
    /// this name or id. The default is `base`.
    #[serde(rename = "templateID")]
    pub template_id: Option<String>,
    /// The sandbox is killed or paused after this many seconds. The default is 300.
    pub timeout: Option<i64>,
    pub metadata: Option<BTreeMap<String, String>>,
    /// Every command gets these variables. They are laid over a snapshot's own.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub env_vars: Option<Hidden<BTreeMap<String, String>>>,
    /// The sandbox has this many vCPUs. The default is the template's number. The first create of a
    /// template at another size boots and saves it, and later ones restore that.
    pub cpu_count: Option<u32>,
    /// The sandbox has this many MiB of memory. The default is the template's.
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    /// The sandbox has this many MiB of disk. The default, and the least, is the template's.
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: Option<u32>,
    /// With true, a snapshot of another size boots from its disk, without its processes and memory.
    /// Otherwise such a create is refused, unless the snapshot has only a disk.
    pub reboot: Option<bool>,
    /// With true, the sandbox is paused when its timeout passes, and not killed.
    pub auto_pause: Option<bool>,
    /// With false, the pause at the timeout keeps only the disk.
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    /// A paused sandbox is deleted after this many seconds. By default it stays until it is killed.
    pub paused_retention_seconds: Option<i64>,
    /// The sandbox takes a checkpoint before each command, and keeps this many.
    #[schema(maximum = 64)]
    pub checkpoints: Option<u32>,
    pub autosave: Option<Autosave>,
    pub network: Option<Network>,
    /// With false, all traffic that `network.allowOut` leaves out is denied.
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    /// Either value is accepted, and has no effect: every sandbox needs its access token.
    pub secure: Option<bool>,
    /// The server ignores this field. The SDK itself runs `mcp-gateway` in the sandbox.
    #[serde(default)]
    pub mcp: Value,
    /// These volumes are mounted in the sandbox, and in its forks.
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// Workload identity is not supported, so this must be empty.
    pub iam: Option<BTreeMap<String, Value>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AutoResume {
    /// With true, a request into the sandbox resumes it when it is paused.
    pub enabled: Option<bool>,
}

/// Every answer about a sandbox has these fields.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Identity)]
pub struct SandboxSummary {
    #[serde(rename = "sandboxID")]
    #[schema(value_type = String)]
    pub sandbox_id: SandboxId,
    #[serde(rename = "templateID")]
    pub template_id: String,
    /// The alias is the same as `templateID`.
    pub alias: String,
    /// This worker runs the sandbox or, while it is paused, ran it last.
    #[serde(rename = "workerID")]
    pub worker_id: String,
    /// The client id is the same as `workerID`.
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub envd_version: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    /// True if the snapshot that the sandbox started from, or will resume from, is in object
    /// storage.
    pub durable: bool,
    /// The sandbox's preview URLs are `PORT-ID.domain`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// Requests into the sandbox send this token in `X-Access-Token`. Lists leave it out, and so
    /// does any answer to a key without the scope `write`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<String>,
    /// Requests to previews that are private, or that control a stock template, send this token in
    /// `E2B-Traffic-Access-Token`. It is left out wherever `envdAccessToken` is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<String>,
}

/// A sandbox that is ready for use.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    #[serde(flatten)]
    pub summary: SandboxSummary,
    /// The answer to a connect leaves the timings out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timings: Option<Timings>,
}

/// Shows where the time of a start went on the worker, in milliseconds.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Timings {
    /// The start waited this long for the snapshot's capture, for a VMM, and for its turn among its
    /// siblings.
    pub wait_ms: f64,
    /// Mapping the memory and loading the devices took this long.
    pub restore_ms: f64,
    /// The guest took this long to take on its new identity.
    pub handshake_ms: f64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetail {
    #[serde(flatten)]
    pub summary: SandboxSummary,
    /// The state is `running` or `paused`. It stays `running` until a pause is durable, and while
    /// the sandbox is moved.
    pub state: String,
    pub started_at: Time,
    /// The sandbox's timeout passes at this time, which is in the year 9999 if it has no timeout. A
    /// paused sandbox was paused at this time.
    pub end_at: Time,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub metadata: BTreeMap<String, String>,
    pub lifecycle: Lifecycle,
    /// The sandbox is kept for this many seconds once it is paused.
    #[schema(required)]
    pub paused_retention_seconds: Option<u64>,
    /// If the sandbox is paused, its retention passes at this time.
    #[schema(required)]
    pub expires_at: Option<Time>,
    /// The sandbox keeps this many checkpoints.
    pub checkpoints: u32,
    pub allow_internet_access: bool,
    pub network: NetworkDetail,
    #[serde(deserialize_with = "lenient_list")]
    pub volume_mounts: Vec<VolumeMount>,
    /// The sandbox was forked from this one, or created from a snapshot of it.
    #[serde(rename = "parentID")]
    pub parent_id: Option<String>,
    /// True if the worker's lease has lapsed, so that nobody knows whether the sandbox still runs.
    pub worker_silent: bool,
    /// The epoch counts the sandbox's runs. It rises with each resume, rollback and move.
    pub epoch: u64,
    #[serde(deserialize_with = "lenient")]
    pub autosave: Autosave,
    /// All that the sandbox did before this time is in its last automatic snapshot.
    #[schema(required)]
    pub saved_at: Option<Time>,
    /// Says why the last automatic snapshot failed. It is null once a later one has worked.
    #[schema(required)]
    pub save_error: Option<String>,
    /// Describes the last time that the sandbox lost a run without being asked to.
    #[schema(required)]
    pub last_move: Option<LastMove>,
    /// Says why the sandbox is paused, if nobody asked for the pause.
    #[schema(required)]
    pub paused_because: Option<String>,
}

impl SandboxDetail {
    pub fn is_paused(&self) -> bool {
        self.state == "paused"
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    /// The action at the sandbox's timeout is `kill` or `pause`.
    pub on_timeout: String,
    pub auto_resume: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LastMove {
    /// The cause is `drain`, `failover`, or `lost` if the sandbox was left paused at its last save.
    pub cause: String,
    /// The sandbox left this worker.
    pub from: String,
    pub at: Time,
    /// What the sandbox did after this time is gone. It is null for a drain, which loses nothing.
    #[schema(required)]
    pub restored_to: Option<Time>,
}
