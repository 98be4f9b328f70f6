//! The control node: Raft and the leader's loops.

mod config;
mod error;

pub use config::{Config, Peer};
pub use error::Error;

/// Serves until a fatal error.
pub async fn run(config: Config) -> Result<(), Error> {
    config.check()?;
    Err(Error::Raft(format!("this build cannot run nodes {:?}", config.peer_ids())))
}
