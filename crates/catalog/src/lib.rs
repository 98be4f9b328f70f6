//! The replicated state machine of a region, and the decisions that its leader takes.
//!
//! The crate is pure: it has no I/O, clock, randomness or hash-order iteration. The leader plans a
//! [`Command`] that carries its choice of hosts, the ids and the time. Every replica applies the
//! command, checks it again, and rejects it with a value rather than a panic.
//!
//! Each folder uses only those above it in this list:
//!
//! | Folder | Job |
//! |---|---|
//! | `state` | The rows, their tables and their indexes |
//! | `checks` | What planning and applying both check |
//! | `query`, `assignment` | What clients ask, and what workers are sent |
//! | `leader` | Placement, the queue, leases, moves and the budget |
//! | `apply` | What each command does |

mod apply;
mod assignment;
mod audit;
mod checks;
mod command;
mod leader;
mod query;
mod rejection;
mod shortage;
mod state;

pub use apply::{Applied, BUILD_LEASE, TRANSIT_LIMIT, first_line_of};
pub use assignment::update::Update;
pub use assignment::{
    Assignment, CaptureOrder, EgressOrder, Lender, RunOrder, SnapshotLocation, TemplateOrder,
};
pub use checks::quotas::Usage;
pub use checks::source::{NewSandbox, Source};
pub use command::{Attribution, Child, Command, DOUBTFUL_STARTS_LEVEL, FORMAT_LEVEL, Proposal};
pub use leader::budget::{Growth, share_of};
pub use leader::demand::{Purpose, RoomRequest};
pub use leader::leases::{LEASE, Lease, Leases, MARGIN, RENEW_EVERY};
pub use leader::memory::{
    MAX_NAMED_TO_MOVE, MemoryReport, VMM_BYTES, WorkerMemory, expected_bytes,
};
pub use leader::moves::BUILDER_KEY;
pub use leader::planner::Planner;
pub use leader::promises::Promises;
pub use leader::queue::{NotQueued, Queue, Ticket};
pub use query::MAX_BATCH_ROWS;
pub use query::counts::RegionCounts;
pub use query::family::{Family, FamilyMember, LiveSandbox, SizedSnapshot};
pub use query::listing::{Batch, Cursor, Filter, SnapshotFilter};
pub use query::located::Located;
pub use query::sealed_values::SealedValues;
pub use query::usage::StoredBytes;
pub use rejection::Rejection;
pub use shortage::Shortage;
pub use state::backups::{
    Backup, RecoveryStep, RestoreOrigin, Staged, StoredBackup, backed_up_objects,
};
pub use state::blob_claims::BlobClaim;
pub use state::compatibility::HARDWARE_LEVEL;
pub use state::ended::{EndReason, Ended, Role};
pub use state::events::{AuditAction, Event};
pub use state::region_templates::{Edition, Template};
pub use state::rows::{Key, Row};
pub use state::sandboxes::{
    Cause, Checkpoint, CheckpointChange, Move, RunOrigin, Sandbox, Save, Saves, State,
};
pub use state::snapshots::{Kept, Pending, Snapshot};
pub use state::tables::{Catalog, Change};
pub use state::teams::{ApiKey, SECRET_ID_PREFIX, Secret, Team};
pub use state::templates::{
    Build, BuildBase, BuildFailure, BuildOptions, BuildOutput, BuildState, Cached, Item,
    TeamTemplate, TemplateChange,
};
pub use state::variants::{MAX_VARIANTS, MissingVariant, Variant, VariantId, VariantState};
pub use state::volumes::{
    Attributes, Content, FsError, Inode, Node, ROOT, Requester, Volume, VolumeChange,
};
pub use state::workers::{Addresses, Hold, Offer, Worker};
