//! The replicated state machine of a region, and the decisions that its leader takes.
//!
//! Pure: no I/O, clock, randomness or hash-order iteration. The leader plans a [`Command`] that
//! carries its choice of hosts, the ids and the time; every replica applies it, checking it again,
//! and rejects it with a value rather than a panic.

mod apply;
mod assignment;
mod audit;
mod budget;
mod command;
mod compatibility;
mod family;
mod fence;
mod indexes;
mod lease;
mod listing;
mod liveness;
mod moves;
mod placement;
mod planner;
mod preconditions;
mod quotas;
mod reconcile;
mod records;
mod recovery;
mod region_counts;
mod rejection;
mod seed;
mod spending;
mod tables;
mod templates;
mod tenants;
mod update;
mod volumes;

pub use apply::{Applied, BUILD_LEASE, CheckpointChange, TRANSIT_LIMIT, first_line_of};
pub use assignment::{
    Assignment, CaptureOrder, EgressOrder, Lender, RunOrder, SnapshotLocation, TemplateOrder,
};
pub use audit::{AuditAction, Event};
pub use budget::{Growth, share_of};
pub use command::{Child, Command, FORMAT_LEVEL};
pub use compatibility::HARDWARE_LEVEL;
pub use family::{Family, FamilyMember, LiveSandbox, SizedSnapshot};
pub use fence::{Fence, Lease};
pub use lease::{LEASE, Leases, MARGIN, RENEW_EVERY};
pub use listing::{Cursor, Filter, SnapshotFilter};
pub use planner::Planner;
pub use quotas::Usage;
pub use reconcile::{Ledger, Steps};
pub use records::{
    Addresses, Backup, Cause, Checkpoint, Edition, EndReason, Ended, Hold, Kept, Key, Move, Offer,
    Pending, RestoreOrigin, Role, Row, RunOrigin, Sandbox, Save, Saves, Snapshot, State, Template,
    Worker,
};
pub use recovery::{RecoveryStep, Staged, StoredBackup, backed_up_objects};
pub use region_counts::RegionCounts;
pub use rejection::Rejection;
pub use seed::{NewSandbox, Source};
pub use tables::{Catalog, Change};
pub use templates::{
    Build, BuildBase, BuildFailure, BuildOptions, BuildOutput, BuildState, Cached, Item,
    TeamTemplate, TemplateChange,
};
pub use tenants::{ApiKey, SECRET_ID_PREFIX, Secret, Team};
pub use update::Update;
pub use volumes::{
    Attributes, BlobClaim, Content, FsError, Inode, Node, ROOT, Requester, Volume, VolumeChange,
};
