//! The web console's files.

use axum::Router;

pub fn router() -> Router {
    Router::new()
}
