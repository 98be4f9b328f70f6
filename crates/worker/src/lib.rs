//! Makes one host match its assignments.
//!
//! A worker pulls its whole desired state from control and reconciles. One task owns each run, and
//! a pager process of the worker's own serves all their memory and disks. Losing control kills
//! nothing, and nor does the worker's own end: the pager and the VMMs go on, and the next worker
//! adopts them.
//!
//! | Module | Job |
//! |---|---|
//! | `worker`, `recovery` | Start-up, and finding what an earlier worker left |
//! | `server` | The gRPC services and the proxy that gateways call |
//! | `reconcile` | Turns each assignment into runs and captures |
//! | `template` | Builds and installs `base` |
//! | `run` | The state machine that owns one run |
//! | `snapshot` | The snapshots in use here, their uploads, and the release of their holds |
//! | `machine`, `guest` | One VMM, and the HTTP client for its guest |
//! | `measurement` | Each run's measured memory, for gateways, metrics and stories |
//! | `control` | Membership, the lease and the fence |
//! | `host`, `pager` | The host's checks, folder, image and pressure; the pager process |

mod config;
mod control;
mod error;
mod guest;
mod host;
mod machine;
mod measurement;
mod pager;
mod reconcile;
mod recovery;
mod resources;
mod run;
mod server;
mod snapshot;
mod stats;
mod template;
mod worker;

pub use config::{Config, Embedded};
pub use error::Error;
pub use forkyard_vmm::clear_abandoned_jails;
pub use host::HostChecks;
pub use pager::PagerMetrics;
pub use worker::{Worker, preflight};
