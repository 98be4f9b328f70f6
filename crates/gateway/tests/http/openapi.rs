//! `docs/openapi.json` is checked in, so that every change to the API shows in a diff.

use std::{env, fs};

use http::Method;
use serde_json::Value;

use crate::region::{Region, send};

const CHECKED_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");
const REWRITE: &str = "FORKYARD_WRITE_OPENAPI";

#[tokio::test]
async fn the_checked_in_document_is_the_one_that_is_served() {
    let region = Region::start().await;
    let served = send(region.keyless(Method::GET, "/openapi.json")).await;
    assert_eq!(served.status, 200);
    if env::var_os(REWRITE).is_some() {
        fs::write(CHECKED_IN, format!("{:#}\n", served.body)).unwrap();
    }
    let checked_in = fs::read(CHECKED_IN).unwrap_or_default();
    assert!(
        serde_json::from_slice::<Value>(&checked_in).is_ok_and(|it| it == served.body),
        "docs/openapi.json is not what the gateway serves; write it again, and review its diff:\n\
         {REWRITE}=1 cargo test -p forkyard-gateway --test http openapi"
    );
}
