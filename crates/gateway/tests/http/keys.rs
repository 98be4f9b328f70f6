use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use forkyard_catalog::{ApiKey, Checkpoint};
use forkyard_model::{KeyId, Scope, SnapshotId, TeamName, TokenDigest, UnixMillis};
use http::Method;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::region::{KEY, Region, id_of, send, text};

const TRAFFIC_TOKEN: &str = "E2B-Traffic-Access-Token";

fn key(text: &str, expires_at: UnixMillis) -> ApiKey {
    ApiKey {
        id: KeyId(Sha256::digest(text)[..16].try_into().expect("an id")),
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
    region.state().keys = vec![key("new", UnixMillis::NEVER), key("old", UnixMillis(1))];
    assert_eq!(read("new").await.status, 200);
    assert!(read("old").await.body["error"].to_string().contains("has expired"));

    let seen = send(region.inside(&sandbox, "/a").header("X-API-KEY", "new")).await.body;
    assert!(seen["headers"].is_object() && seen["headers"]["x-api-key"].is_null(), "{seen}");
    region.state().no_quorum = true;
    assert_eq!(read("new").await.status, 200);
}

/// Fetches a sandbox, with the tokens that `key` is given.
async fn fetch(region: &Region, sandbox: &Value, key: &str) -> Value {
    let request = region.keyless(Method::GET, &format!("/sandboxes/{}", id_of(sandbox)));
    send(request.header("X-API-KEY", key)).await.body
}

/// The status of a command, a private preview, and a signed URL with and without the sandbox's id.
async fn access_statuses(region: &Region, sandbox: &Value) -> [u16; 4] {
    let signed = format!("a:read::{}", text(&sandbox["envdAccessToken"]));
    let signature = format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(signed)));
    let url =
        || region.keyless(Method::GET, "/files").query(&[("path", "a"), ("signature", &signature)]);
    let preview =
        region.keyless(Method::GET, "/").header("Host", format!("80-{}.test", id_of(sandbox)));
    [
        send(region.inside(sandbox, "/")).await.status,
        send(preview.header(TRAFFIC_TOKEN, text(&sandbox["trafficAccessToken"]))).await.status,
        send(url()).await.status,
        send(url().header("E2b-Sandbox-Id", text(&sandbox["sandboxID"]))).await.status,
    ]
}

async fn private_sandbox(region: &Region) -> Value {
    region.post("/v2/sandboxes", json!({"network": {"allowPublicTraffic": false}})).await.body
}

/// Makes the gateway read every key again, by sending one that it does not know.
async fn catch_up(region: &Region) {
    send(region.keyless(Method::GET, "/team").header("X-API-KEY", "unknown"))
        .await
        .refused(401, "");
}

#[tokio::test]
async fn revoking_a_key_ends_its_tokens_and_their_streams_and_no_others() {
    let mut region = Region::start().await;
    region.state().keys = ["leaked", "kept", "brief"].map(|it| key(it, UnixMillis::NEVER)).into();
    let configured = private_sandbox(&region).await;
    let leaked = fetch(&region, &configured, "leaked").await;
    let kept = fetch(&region, &configured, "kept").await;
    let brief = fetch(&region, &configured, "brief").await;
    assert_eq!(access_statuses(&region, &leaked).await, [200; 4]);
    let (input, chunks) = mpsc::channel::<std::io::Result<Vec<u8>>>(1);
    input.send(Ok(b"first".into())).await.unwrap();
    let body = reqwest::Body::wrap_stream(ReceiverStream::new(chunks));
    let mut stream = region.inside(&leaked, "/echo").body(body).send().await.unwrap();
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "first");

    region.state().keys[0].revoked_at = Some(UnixMillis(1));
    region.state().keys[2].expires_at = UnixMillis(1);
    catch_up(&region).await;
    stream.chunk().await.unwrap_err();
    send(region.inside(&leaked, "/")).await.refused(401, "has been revoked");
    for (sandbox, status) in [(&leaked, 401), (&brief, 401), (&kept, 200), (&configured, 200)] {
        assert_eq!(access_statuses(&region, sandbox).await, [status; 4]);
    }

    region.configure_gateway(|config| config.api_keys.reverse()).await;
    assert_eq!(access_statuses(&region, &configured).await, [200; 4]);
    region.configure_gateway(|config| config.api_keys.retain(|it| it != KEY)).await;
    assert_eq!(access_statuses(&region, &configured).await, [401; 4]);
    assert_eq!(access_statuses(&region, &kept).await, [200; 4]);
    region.state().no_quorum = true;
    assert_eq!(access_statuses(&region, &kept).await, [200; 4]);
}

#[tokio::test]
async fn tokens_from_before_the_upgrade_work_after_it() {
    let mut region = Region::start().await;
    region.state().is_at_first_level = true;
    region.change_gateway().await;
    let old = private_sandbox(&region).await;
    // A gateway of the first release accepts only the token that it shows to workers.
    let shown = send(region.inside(&old, "/")).await.body;
    assert_eq!(shown["headers"]["forkyard-token"], old["envdAccessToken"]);

    region.state().is_at_first_level = false;
    catch_up(&region).await;
    let new = fetch(&region, &old, KEY).await;
    assert_ne!(new["envdAccessToken"], old["envdAccessToken"]);
    assert_eq!(
        [access_statuses(&region, &old).await, access_statuses(&region, &new).await],
        [[200; 4]; 2]
    );
}

#[tokio::test]
async fn a_read_key_sees_a_checkpoint_without_its_command() {
    let region = Region::start().await;
    region.state().keys =
        vec![ApiKey { scopes: [Scope::Read].into(), ..key("r", UnixMillis::NEVER) }];
    let id = id_of(&region.create().await);
    let checkpoint = Checkpoint {
        snapshot: SnapshotId([1; 16]),
        at: UnixMillis(1),
        label: "hush".into(),
        sealed_label: None,
    };
    region.state().sandboxes.get_mut(&id).unwrap().sandbox.checkpoints.push(checkpoint);
    for (key, command) in [("r", ""), (KEY, "hush")] {
        let request = region.keyless(Method::GET, &format!("/sandboxes/{id}/checkpoints"));
        assert_eq!(send(request.header("X-API-KEY", key)).await.body[0]["command"], command);
    }
}

#[tokio::test]
async fn only_a_key_with_secrets_writes_a_rule_that_names_one() {
    let region = Region::start().await;
    region.state().keys = vec![key("writer", UnixMillis::NEVER)];
    let network =
        |value: &str| json!({"rules": {"a.test": [{"transform": {"headers": {"K": value}}}]}});
    let named = network("Bearer ${e2b.secrets.Token}");
    let parent = region.post("/v2/sandboxes", json!({"network": named})).await.body;
    let path = |verb| format!("/sandboxes/{}/{verb}", id_of(&parent));
    let write = |method, path: &str, body: Value| {
        send(region.keyless(method, path).header("X-API-KEY", "writer").json(&body))
    };
    for rules in [named, network("${e2b.secrets.v2.0123456789abcdef0123456789abcdef01234567}")] {
        for path in ["/sandboxes", "/v2/sandboxes", &path("fork"), "/snapshots/kept/fork"] {
            write(Method::POST, path, json!({"network": rules})).await.refused(403, "`secrets`");
        }
        write(Method::PUT, &path("network"), rules).await.refused(403, "`secrets`");
    }
    let child = write(Method::POST, &path("fork"), json!({})).await.body;
    let child = fetch(&region, &child[0]["sandbox"], "writer").await;
    assert_eq!(child["network"]["rules"]["a.test"][0]["sealedHeaders"], json!(["k"]));
    assert_eq!(write(Method::PUT, &path("network"), network("its own")).await.status, 204);
}

#[tokio::test]
async fn the_ports_that_control_a_stock_template_need_a_token_and_no_others() {
    let mut region = Region::start().await;
    let base = region.create().await;
    let built = region.create().await;
    region.state().sandboxes.get_mut(&id_of(&built)).unwrap().sandbox.template =
        "app".parse().unwrap();
    region.change_gateway().await;
    let traffic = text(&built["trafficAccessToken"]);
    let access = text(&built["envdAccessToken"]);
    let status = async |sandbox: &Value, port: u16, path: &str, (header, token): (&str, &str)| {
        let host = format!("{port}-{}.test", id_of(sandbox));
        let reply =
            send(region.keyless(Method::GET, path).header("Host", host).header(header, token))
                .await;
        assert!(!reply.body.to_string().contains(token), "the guest saw the token");
        reply.status
    };
    let strangers = (TRAFFIC_TOKEN, text(&base["trafficAccessToken"]));
    for (port, path) in [(9222, "/json/list"), (9223, "/json/list"), (49999, "/contexts")] {
        assert_eq!(status(&built, port, path, strangers).await, 401);
        assert_eq!(status(&built, port, path, (TRAFFIC_TOKEN, traffic)).await, 200);
        assert_eq!(status(&built, port, path, ("X-Access-Token", access)).await, 200);
    }
    assert_eq!(status(&built, 49999, "/execute", (TRAFFIC_TOKEN, traffic)).await, 401);
    assert_eq!(status(&built, 8000, "/", strangers).await, 200);
    assert_eq!(status(&base, 9222, "/", (TRAFFIC_TOKEN, "no token")).await, 200);
}
