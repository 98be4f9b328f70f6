use std::fmt::Display;
use std::io;

/// A step of the boot or of a handshake that the kernel refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct Failure {
    step: String,
    cause: io::Error,
}

pub(crate) trait Doing<T> {
    fn doing(self, step: impl Display) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, step: impl Display) -> Result<T, Failure> {
        self.map_err(|cause| Failure { step: step.to_string(), cause: cause.into() })
    }
}
