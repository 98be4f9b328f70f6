//! The web console. The application is in `web/`, and this crate embeds its files in the binary as
//! they were written, with no build step.
//!
//! The files are served without an API key. The script asks the user for one, and calls the public
//! API with it.

use std::future::ready;
use std::sync::LazyLock;

use axum::Router;
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use http::header::*;
use http::{HeaderMap, StatusCode};

/// The content security policy. It requires trusted types and allows no policy that makes one, so
/// the browser parses no string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embedded {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("../web/", $path)))),*] };
}

const FILES: &[(&str, &str)] = embedded![
    "icon.svg",
    "index.html",
    "main.js",
    "pages/overview.js",
    "pages/overview/latency.js",
    "pages/overview/tables.js",
    "pages/sandbox.js",
    "pages/sandbox/actions.js",
    "pages/sandbox/story.js",
    "pages/sandbox/terminal.js",
    "pages/sandboxes.js",
    "pages/signin.js",
    "pages/snapshots.js",
    "pages/tree.js",
    "region/api.js",
    "region/events.js",
    "region/family.js",
    "region/sandbox-list.js",
    "region/search.js",
    "region/session.js",
    "style.css",
    "terminal/display.js",
    "terminal/emulator.js",
    "terminal/keys.js",
    "terminal/parser.js",
    "terminal/screen.js",
    "terminal/shell.js",
    "terminal/style.js",
    "widgets/dialog.js",
    "widgets/dom.js",
    "widgets/fork-tree.js",
    "widgets/format.js",
    "widgets/parts.js",
    "widgets/rows.js",
    "widgets/scatter.js",
];

/// The ETag of every file. The files share one, since they change together.
static TAG: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = blake3::Hasher::new();
    FILES.iter().for_each(|(_, text)| _ = hasher.update(text.as_bytes()));
    format!("\"{}\"", &hasher.finalize().to_hex()[..32])
});

/// The routes under `/console`. `not_found` answers a request for a file that does not exist.
pub fn router(not_found: fn() -> Response) -> Router {
    let serve = move |path: &str, headers| file(path, &headers).unwrap_or_else(not_found);
    Router::new()
        .route("/console", get(async || Redirect::permanent("/console/")))
        .route("/console/", get(move |headers| ready(serve("index.html", headers))))
        .route(
            "/console/{*path}",
            get(move |path: Path<String>, headers| ready(serve(&path, headers))),
        )
}

fn file(path: &str, request_headers: &HeaderMap) -> Option<Response> {
    let (_, text) = FILES.iter().find(|(name, _)| *name == path)?;
    let kind = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
        (ETAG, TAG.as_str()),
    ];
    Some(match request_headers.get(IF_NONE_MATCH).is_some_and(|cached| *cached == *TAG) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, *text).into_response(),
    })
}
