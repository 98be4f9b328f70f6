//! The public API and the proxy into sandboxes.
//!
//! A gateway stores nothing, so any number of them can serve one region. Each of these folders
//! imports only those that are listed after it:
//!
//! | Folder | Job |
//! |---|---|
//! | `api` | The HTTP routes, in each dialect |
//! | `builds` | Builds templates |
//! | `proxy` | Carries commands, files and previews into sandboxes |
//! | `keyring` | The copy of the region's teams and keys |
//! | `operations` | What a client can do, in no protocol's terms |

mod api;
mod api_error;
mod builds;
mod caller;
mod config;
mod keyring;
mod locations;
mod operations;
mod proxy;
mod requests;
mod sealing;
mod server;
mod stats;
mod tokens;
mod unread_body;
mod workers;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use axum::{Router, middleware};
use forkyard_encryption::Keys;
use forkyard_rpc::{Health, InvalidAddress, Leader};
use forkyard_tls::{Credentials, Expected};
use http::StatusCode;
use tokio::net::TcpListener;

use api_error::ApiError;
pub use config::Config;
use locations::LocationCache;
use operations::Operations;
use proxy::Proxy;
use tokens::MIN_SECRET_BYTES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}; stop what uses it, or choose another address")]
    Listen { address: SocketAddr, source: io::Error },
    #[error("`node_certificate` cannot be used")]
    Certificate(#[from] forkyard_tls::Error),
    #[error("`tls_certificate` and its key cannot be used")]
    Site(#[source] forkyard_tls::Error),
    #[error("`tls_key` is set without `tls_certificate`; set both, or neither for plain HTTP")]
    KeyAlone,
    #[error(
        "clients' keys would reach {0} as plain HTTP; set `tls_certificate` (`forkyard certs site` \
         makes one), or set `plain_http = true` if a proxy in front of it ends TLS"
    )]
    PlainHttp(SocketAddr),
    #[error("`controls` must list the address of every control node")]
    Controls(#[from] InvalidAddress),
    #[error("`api_keys` must hold at least one key, and each must be printable ASCII")]
    ApiKeys,
    #[error(
        "`token_secret` is shorter than {MIN_SECRET_BYTES} bytes; make one with \
         `openssl rand -hex 32`"
    )]
    TokenSecret,
    #[error("`domain` is {0:?}; give a host name and perhaps a port, as in \"example.com:8443\"")]
    Domain(String),
    #[error(
        "`wait_for_room_seconds` is {0}; use 0 to {max}, or leave it out",
        max = forkyard_rpc::control::MAX_PATIENCE.as_secs()
    )]
    WaitForRoom(u64),
    #[error(transparent)]
    Seal(#[from] forkyard_encryption::Error),
}

/// Listens on `config.listen` and serves until the process ends.
pub async fn run(config: Config, health: Health) -> Result<(), Error> {
    let address = config.listen;
    let listener = TcpListener::bind(address).await;
    serve(listener.map_err(|source| Error::Listen { address, source })?, config, health).await
}

/// Does what [`run`] does, on a socket that is bound already.
pub async fn serve(listener: TcpListener, config: Config, health: Health) -> Result<(), Error> {
    let (keys, tokens) = config::keys(&config)?;
    let keys = Arc::new(keys);
    let sealing = Arc::new(sealing::Sealing::new(Keys::beside(&config.node_certificate)?));
    let domain = config.domain.as_deref().map(config::domain).transpose()?;
    let credentials =
        Credentials::load_renewed(&config.node_certificate, &config.dir, Expected::GATEWAY)?;
    let site = config::site(&config)?;
    let control = Leader::new(&config.controls, &credentials)?;
    tokio::spawn(credentials.report_expiry());
    tokio::spawn(control.clone().keep_renewed(credentials.clone()));
    tokio::spawn(keys.clone().follow(control.clone()));
    tokio::spawn(sealing.clone().follow(control.clone()));
    stats::describe();
    let checked = (keys.clone(), sealing.clone());
    health.set_probe(move || std::future::ready(checked.0.readiness().and(checked.1.readiness())));
    let targets = api::operator::Targets::start(&control, &credentials, &config, health.metrics);

    let locations = Arc::new(LocationCache::new(control.clone()));
    let max_lifetime = config.max_lifetime_seconds.map(|max| Duration::from_secs(max.get()));
    let operations = Arc::new(Operations::new(
        control.clone(),
        sealing.clone(),
        tokens,
        locations.clone(),
        max_lifetime,
        config::wait_for_room(&config)?,
        config.store.clone(),
    ));
    let proxy = Arc::new(Proxy::new(locations, operations.clone(), keys.clone(), credentials));
    let api = api::Api {
        operations,
        may_write: false,
        proxy: proxy.clone(),
        domain,
        registries: config.registries.clone().into(),
        has_tls: site.is_some(),
        keyring: keys.clone(),
    };
    let operator = api::operator::Operator { control, keyring: keys, sealing, targets };
    let dialects = api::router(api, operator).merge(forkyard_console::router(no_console_file));
    let dialects = dialects.layer(middleware::from_fn(requests::name));
    let app = Router::new()
        .fallback_service(dialects.layer(middleware::from_fn(stats::api)))
        .layer(middleware::from_fn_with_state(proxy, proxy::intercept))
        .layer(middleware::from_fn(requests::identify))
        .layer(middleware::from_fn(unread_body::drain));

    let address = listener.local_addr().unwrap_or(config.listen);
    tracing::info!(%address, tls = site.is_some(), "the gateway is listening");
    match server::serve(listener, site, app).await {}
}

fn no_console_file() -> Response {
    let message = "the console has no such file; it is at /console/";
    ApiError::new(StatusCode::NOT_FOUND, message).into_response()
}
