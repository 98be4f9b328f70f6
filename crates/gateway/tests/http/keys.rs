use forkyard_catalog::ApiKey;
use forkyard_model::{KeyId, Scope, TeamName, TokenDigest, UnixMillis};
use http::Method;

use crate::region::{Region, id_of, send};

fn key(text: &str, expires_at: UnixMillis) -> ApiKey {
    ApiKey {
        id: KeyId([0; 16]),
        team: TeamName::default(),
        digest: TokenDigest::of(text.as_bytes()),
        label: String::new(),
        scopes: [Scope::Write].into(),
        created_at: UnixMillis(0),
        expires_at,
        revoked_at: None,
    }
}

#[tokio::test]
async fn a_key_from_another_gateway_works_at_once_and_still_opens_files_with_no_quorum() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let file = format!("/v1/sandboxes/{}/fs?path=/a", id_of(&sandbox));
    let read = |key| send(region.keyless(Method::GET, &file).bearer_auth(key));
    assert_eq!(read("new").await.status, 401);
    region.books().keys = vec![key("new", UnixMillis::NEVER), key("old", UnixMillis(1))];
    assert_eq!(read("new").await.status, 200);
    assert!(read("old").await.body["error"].to_string().contains("has expired"));

    let seen = send(region.inside(&sandbox, "/a").header("X-API-KEY", "new")).await.body;
    assert!(seen["headers"].is_object() && seen["headers"]["x-api-key"].is_null(), "{seen}");
    region.books().no_quorum = true;
    assert_eq!(read("new").await.status, 200);
}
