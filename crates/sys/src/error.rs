//! An I/O error, together with what was being attempted.

use std::borrow::Cow;
use std::{fmt, io};

/// Prints as "cannot {action}". The alternate form, `{:#}`, adds the cause.
#[derive(Debug)]
pub struct SystemError {
    action: Cow<'static, str>,
    source: io::Error,
}

impl SystemError {
    /// `action` completes "cannot ...".
    pub fn new(action: impl Into<Cow<'static, str>>, source: impl Into<io::Error>) -> Self {
        Self { action: action.into(), source: source.into() }
    }

    pub fn kind(&self) -> io::ErrorKind {
        self.source.kind()
    }
}

impl fmt::Display for SystemError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match f.alternate() {
            true => write!(f, "cannot {}: {}", self.action, self.source),
            false => write!(f, "cannot {}", self.action),
        }
    }
}

impl std::error::Error for SystemError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.source)
    }
}

/// Says what was being attempted when a call failed. The action completes "cannot ...".
pub trait IoContext<T> {
    fn context(self, action: &'static str) -> Result<T, SystemError>;

    fn with_context(self, action: impl FnOnce() -> String) -> Result<T, SystemError>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn context(self, action: &'static str) -> Result<T, SystemError> {
        self.map_err(|source| SystemError::new(action, source))
    }

    fn with_context(self, action: impl FnOnce() -> String) -> Result<T, SystemError> {
        self.map_err(|source| SystemError::new(action(), source))
    }
}
