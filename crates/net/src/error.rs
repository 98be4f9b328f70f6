use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not permitted to {action}: run this as root, on a host or in a privileged container")]
    NotPermitted { action: String },
    #[error("cannot {action}")]
    Kernel { action: String, source: io::Error },
    #[error("all {limit} {what} are in use")]
    Exhausted { what: &'static str, limit: u32 },
    #[error("`slirp4netns` is not installed: run `apt-get install slirp4netns`")]
    MissingSlirp,
    #[error("slirp4netns ended at its start: {output}")]
    SlirpEnded { output: String },
}

impl Error {
    pub(crate) fn is(&self, errno: rustix::io::Errno) -> bool {
        let code = Some(errno.raw_os_error());
        matches!(self, Self::Kernel { source, .. } if source.raw_os_error() == code)
    }
}

/// Says what was being done when the kernel refused.
pub(crate) fn cannot(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
    move |source| match source.kind() {
        io::ErrorKind::PermissionDenied => Error::NotPermitted { action: action.into() },
        _ => Error::Kernel { action: action.into(), source },
    }
}
