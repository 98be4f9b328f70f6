//! The public API and the proxy into sandboxes.

mod config;

use std::net::SocketAddr;

pub use config::Config;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}; stop what uses it, or choose another address")]
    Listen { address: SocketAddr, source: std::io::Error },
}

/// Serves until the future is dropped.
pub async fn run(config: Config) -> Result<(), Error> {
    let address = config.listen;
    let failed = |source| Error::Listen { address, source };
    let listener = tokio::net::TcpListener::bind(address).await.map_err(failed)?;
    axum::serve(listener, axum::Router::new()).await.map_err(failed)
}
