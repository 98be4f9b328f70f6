use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`forkyard dev` needs root, to make namespaces and serve guest memory: use sudo")]
    NotRoot,
    #[error("cannot listen on 127.0.0.1:{port}; free that port, or choose another with --port")]
    Port { port: u16, source: io::Error },
    #[error("{} is in use by another `forkyard dev`; stop it, or choose another --dir", .0.display())]
    InUse(PathBuf),
    #[error("{} is not a region's, and would be replaced; choose another --dir", .0.display())]
    NotARegion(PathBuf),
    #[error("{} is damaged or from a newer Forkyard; choose another --dir", file.display())]
    Identity { file: PathBuf, source: serde_json::Error },
    #[error(
        "the region in {} was made with {made_with}; start it the same way, or choose another --dir",
        dir.display()
    )]
    OtherRegion { dir: PathBuf, made_with: String },
    #[error("--offline leaves no route to the store {0}; drop it, or use a store on loopback")]
    OfflineStore(String),
    #[error(transparent)]
    Store(#[from] forkyard_store::Error),
    #[error(transparent)]
    Network(#[from] forkyard_net::Error),
    #[error(transparent)]
    Certificates(#[from] forkyard_tls::Error),
    #[error("{0}")]
    Preflight(String),
    #[error("{node} ended while the region started ({status}). Its last lines:\n{last_lines}")]
    NodeEnded { node: String, status: ExitStatus, last_lines: String },
    #[error("gave up waiting for {awaited} after {seconds} s. {node}'s last lines:\n{last_lines}")]
    NotReady { awaited: String, seconds: u64, node: String, last_lines: String },
    #[error("the processes {0:?} were killed but have not ended; see the kernel's log")]
    ProcessesRemain(Vec<i32>),
    #[error("cannot {action}")]
    System { action: String, source: Box<dyn std::error::Error + Send + Sync> },
}

/// Says what was being done when a call failed.
pub fn cannot<E>(action: impl Into<String>) -> impl FnOnce(E) -> Error
where
    E: Into<Box<dyn std::error::Error + Send + Sync>>,
{
    move |source| Error::System { action: action.into(), source: source.into() }
}
