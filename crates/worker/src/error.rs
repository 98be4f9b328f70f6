use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use forkyard_sys::SystemError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the worker's config is wrong: {0}")]
    Config(String),
    #[error("a worker must run as root, to make namespaces and serve page faults; use sudo")]
    NotRoot,
    #[error(
        "userfaultfd with write protection and minor faults is not available; use Linux 6.1 or \
         later with CONFIG_USERFAULTFD, and in a container pass /dev/userfaultfd in"
    )]
    NoUserfaultfd(#[source] io::Error),
    #[error("cannot open {path}; run `modprobe {module}`, and in a container pass the device in")]
    NoDevice { path: &'static str, module: &'static str, source: io::Error },
    #[error("`node_certificate` cannot be used")]
    Certificate(#[from] forkyard_tls::Error),
    #[error("cannot listen on {address}; stop what is using it, or change `{key}`")]
    Listen { key: &'static str, address: SocketAddr, source: io::Error },
    #[error("cannot use the folder {}", path.display())]
    Folder { path: PathBuf, source: io::Error },
    #[error("another worker is using the folder {}; give each its own", .0.display())]
    FolderInUse(PathBuf),
    #[error(
        "this worker was removed from its region, or another took its name; once no other has that \
         name, delete {} to let it join again",
        .0.display()
    )]
    WasSuperseded(PathBuf),
    #[error(transparent)]
    System(#[from] SystemError),
    #[error(
        "the guest has not flushed its disk (ask again to take it as it is, though the disk alone \
         may then lack its last writes)"
    )]
    NotFlushed(#[source] Box<Error>),
    #[error("the VMM's program has been replaced by another version")]
    VmmReplaced,
    #[error("the pager ended ({0}), and its sandboxes with it; its log lines say why")]
    PagerEnded(String),
    #[error(
        "the sandboxes on this host were started by a later release; run that, or kill the pager to \
         give them up"
    )]
    NewerRecord,
    #[error(
        "its worker has yet to build the image that guests boot from; the worker's log says why"
    )]
    NoImage,
    /// The worker refused to start a run, for this reason.
    #[error("{0}")]
    Refusing(String),
    /// A call to the pager failed, for this reason.
    #[error("{0}")]
    Pager(String),
    #[error("the guest's agent {what}; the console's last output was: {console}")]
    Agent { what: String, console: String },
    /// A run's snapshot will never be available, for this reason.
    #[error("{0}")]
    NoSnapshot(String),
    #[error(transparent)]
    Address(#[from] forkyard_rpc::InvalidAddress),
    #[error(transparent)]
    Control(#[from] forkyard_rpc::ControlError),
    #[error(transparent)]
    Egress(#[from] forkyard_egress::Error),
    #[error(transparent)]
    Net(#[from] forkyard_net::Error),
    #[error(transparent)]
    Seal(#[from] forkyard_encryption::Error),
    #[error(transparent)]
    Store(#[from] forkyard_store::Error),
    #[error(transparent)]
    Template(#[from] forkyard_base_image::Error),
    #[error(transparent)]
    Vmm(#[from] forkyard_vmm::Error),
}

impl Error {
    pub fn is_about_the_baseline(&self) -> bool {
        matches!(self, Self::Vmm(forkyard_vmm::Error::Baseline(_)))
    }

    /// Whether the worker was removed from its region, or another process has taken its name.
    pub fn is_superseded(&self) -> bool {
        use forkyard_catalog::Rejection::Superseded;
        use forkyard_rpc::ControlError::Rejected;
        matches!(self, Self::Control(Rejected(Superseded(_))) | Self::WasSuperseded(_))
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Self::Pager(match status.code() {
            tonic::Code::Internal => status.message().to_owned(),
            _ => format!("the pager does not answer: {}", forkyard_rpc::chain(&status)),
        })
    }
}
