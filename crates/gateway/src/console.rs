//! The web console's files, which are in the binary as they were written. They need no key: the
//! script asks the user for one, and calls the public API with it.

use std::sync::LazyLock;

use axum::Router;
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use http::header::*;
use http::{HeaderMap, StatusCode};

use crate::api_error::ApiError;

/// With trusted types and no policy that makes one, the browser parses no string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embedded {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("console/", $path)))),*] };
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
    "region/roster.js",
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
    "widgets/format.js",
    "widgets/lineage.js",
    "widgets/parts.js",
    "widgets/rows.js",
    "widgets/scatter.js",
];

/// One for all the files, since they change together.
static TAG: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = blake3::Hasher::new();
    FILES.iter().for_each(|(_, text)| _ = hasher.update(text.as_bytes()));
    format!("\"{}\"", &hasher.finalize().to_hex()[..32])
});

pub fn router() -> Router {
    Router::new()
        .route("/console", get(async || Redirect::permanent("/console/")))
        .route("/console/", get(async |asked: HeaderMap| file("index.html", &asked)))
        .route("/console/{*path}", get(async |Path(path): Path<String>, asked| file(&path, &asked)))
}

fn file(path: &str, asked: &HeaderMap) -> Result<Response, ApiError> {
    let (_, text) = FILES.iter().find(|(name, _)| *name == path).ok_or_else(|| {
        ApiError::new(StatusCode::NOT_FOUND, "the console has no such file; it is at /console/")
    })?;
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
    Ok(match asked.get(IF_NONE_MATCH).is_some_and(|held| *held == *TAG) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, *text).into_response(),
    })
}
