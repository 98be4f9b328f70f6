use forkyard_model::{Placement, UnixMillis};
use http::Method;
use serde_json::{Value, json};

use crate::region::{Region, id_of, send, text};

#[tokio::test]
async fn a_sandbox_is_created_described_and_killed() {
    let mut region = Region::start().await;
    let body =
        json!({"templateID": "Base", "timeout": 60, "metadata": {"a": "b"}, "envVars": {"C": "d"}});
    let request = region.request(Method::POST, "/sandboxes").header("Forkyard-Placement", "Spread");
    let created = send(request.json(&body)).await;
    assert_eq!((created.status, &created.body["workerID"]), (201, &json!("home")));
    assert_eq!(
        created.body["timings"],
        json!({"waitMs": 1.5, "restoreMs": 2.0, "handshakeMs": 3.0})
    );
    let (id, token) = (id_of(&created.body), text(&created.body["envdAccessToken"]));
    let stored = region.books().sandboxes[&id].sandbox.clone();
    assert!(stored.token.admits(token.as_bytes()));
    assert_eq!((&*stored.spec.env["C"], region.books().placement), ("d", Placement::Spread));

    region.change_gateway().await;
    let path = format!("/sandboxes/{id}");
    let expected = json!({
        "sandboxID": id, "templateID": "base", "alias": "base", "clientID": "home",
        "workerID": "home", "envdVersion": forkyard_guest::envd::VERSION, "envdAccessToken": token,
        "cpuCount": 1, "memoryMB": 512, "diskSizeMB": 4096, "state": "running",
        "startedAt": "1970-01-01T00:00:00Z", "endAt": "1970-01-01T00:01:00Z",
        "metadata": {"a": "b"}, "pausedRetentionSeconds": null, "expiresAt": null,
        "parentID": null, "durable": true, "workerSilent": false,
    });
    assert_eq!(region.get(&path).await.body, expected);

    assert_eq!(send(region.request(Method::DELETE, &path)).await.status, 204);
    send(region.request(Method::DELETE, &path)).await.refused(404, "it was killed");
    region.get(&path).await.refused(404, "it was killed");
}

#[tokio::test]
async fn timeout_may_shorten_a_life_and_connect_may_not() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let id = id_of(&sandbox);
    let deadline = || region.books().sandboxes[&id].sandbox.deadline;
    let timeout = format!("/sandboxes/{id}/timeout");
    assert_eq!(region.post(&timeout, json!({"timeout": 10})).await.status, 204);
    let connected = region.post(&format!("/sandboxes/{id}/connect"), json!({"timeout": 5})).await;
    assert_eq!(connected.body["envdAccessToken"], sandbox["envdAccessToken"]);
    assert_eq!((connected.status, deadline()), (200, UnixMillis(10_000)));

    let connect = format!("/v2/sandboxes/{id}/connect");
    region.post(&connect, json!({"memoryMB": 1024})).await.refused(400, "memoryMB");
    region.post(&timeout, json!({})).await.refused(400, "timeout");
    assert_eq!(deadline(), UnixMillis(10_000));
    assert_eq!(send(region.request(Method::POST, &connect)).await.status, 200);
    assert_eq!(deadline(), UnixMillis(300_000));
}

#[tokio::test]
async fn every_documented_route_but_health_needs_a_key() {
    let region = Region::start().await;
    let document = send(region.keyless(Method::GET, "/openapi.json")).await.body;
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/sandboxes/{sandboxID}/fork"));
    for (path, methods) in paths.iter().filter(|(path, _)| *path != "/health") {
        for method in methods.as_object().unwrap().keys() {
            let method: Method = method.to_uppercase().parse().unwrap();
            let request = || region.keyless(method.clone(), &path.replace("{sandboxID}", "a"));
            send(request()).await.refused(401, "no API key");
            send(request().header("X-API-KEY", "e2b_tes")).await.refused(401, "not one of");
        }
    }
    assert_eq!(region.books().calls, 0);
    assert_eq!(send(region.keyless(Method::GET, "/health")).await.status, 200);
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is not in the document");
    }
}

#[tokio::test]
async fn malformed_requests_are_refused_in_json_before_control_hears_of_them() {
    let region = Region::start().await;
    region.get("/nowhere").await.refused(404, "/openapi.json");
    region.post("/sandboxes/a/pause", json!({})).await.refused(501, "pause is not supported");
    send(region.request(Method::PUT, "/sandboxes")).await.refused(405, "PUT");
    for id in ["no-such-sandbox", "%ff"] {
        region.get(&format!("/sandboxes/{id}")).await.refused(404, "was not found");
    }
    let create = || region.request(Method::POST, "/v2/sandboxes");
    let large = json!({"metadata": {"a": "b".repeat(70_000)}}).to_string();
    for (body, words) in [
        ("{", "EOF"),
        ("[]", "JSON object"),
        (r#"{"timeout": "soon"}"#, "timeout"),
        (r#"{"timeout": 0}"#, "out of range"),
        (r#"{"metadata": {"a": 1}}"#, "metadata.a"),
        (r#"{"envVars": {"A=": ""}}"#, "A="),
        (r#"{"templateID": "../x"}"#, "template name"),
        (&large, "the limit is"),
    ] {
        send(create().body(body.to_owned())).await.refused(400, words);
    }
    send(create().body(vec![b' '; (2 << 20) + 1])).await.refused(413, "2097152");
    send(create().header("Forkyard-Placement", "moon")).await.refused(400, "same-host");
    send(create().header("Idempotency-Key", "a")).await.refused(400, "Idempotency-Key");
    for count in [0, 1001, u64::MAX] {
        region.post("/sandboxes/a/fork", json!({"count": count})).await.refused(400, "1 to 1000");
    }
    for query in
        ["limit=0", "limit=1001", "order=up", "state=x", "nextToken=x", "metadata=x", "x=1"]
    {
        let name = query.split('=').next().unwrap();
        region.get(&format!("/v2/sandboxes?{query}")).await.refused(400, name);
    }
    assert_eq!(region.books().calls, 0);
}

#[tokio::test]
async fn missing_features_are_refused_by_name_and_their_defaults_accepted() {
    let region = Region::start().await;
    for (body, name) in [
        (json!({"autoPause": true}), "autoPause"),
        (json!({"autoResume": {"enabled": true}}), "autoResume"),
        (json!({"pausedRetentionSeconds": 3600}), "pausedRetentionSeconds"),
        (json!({"network": {"allowPublicTraffic": false}}), "network.allowPublicTraffic"),
        (json!({"volumeMounts": [{"name": "a", "path": "/a"}]}), "volumeMounts"),
        (json!({"mcp": {"a": {}}}), "mcp"),
        (json!({"iam": {"tokens": {"a": {}}}}), "iam"),
        (json!({"gpu": 1}), "gpu"),
        (json!({"cpuCount": 2}), "cpuCount"),
        (json!({"memoryMB": 1024}), "memoryMB"),
    ] {
        region.post("/v2/sandboxes", body).await.refused(400, name);
    }
    assert!(region.books().sandboxes.is_empty());
    let defaults = json!({
        "templateID": "base", "autoPause": false, "autoPauseMemory": true, "secure": true,
        "autoResume": {"enabled": false}, "allow_internet_access": true, "metadata": null,
        "network": {"denyOut": []}, "volumeMounts": [], "mcp": null, "cpuCount": 1, "memoryMB": 512,
    });
    assert_eq!(region.post("/v2/sandboxes", defaults).await.status, 201);
}

#[tokio::test]
async fn rejections_keep_their_reasons_and_may_be_retried() {
    let region = Region::start().await;
    region.post("/sandboxes", json!({"templateID": "x"})).await.refused(404, "use one of: base");
    region.post("/sandboxes/a/fork", json!({})).await.refused(404, "sandbox a was not found");
    region.books().workers.clear();
    assert!(
        !region.post("/sandboxes", json!({})).await.refused(503, "no capacity").forbids_retry()
    );
}

#[tokio::test]
async fn pages_cover_every_sandbox_once_and_hold_no_tokens() {
    let region = Region::start().await;
    for _ in 0..5 {
        region.create().await;
    }
    let (mut pages, mut token) = (Vec::<Vec<Value>>::new(), Some(String::new()));
    while let Some(next) = token {
        let page = region.get(&format!("/v2/sandboxes?limit=2&nextToken={next}")).await;
        token = page.headers.get("x-next-token").map(|token| token.to_str().unwrap().to_owned());
        pages.push(serde_json::from_value(page.body).unwrap());
    }
    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [2, 2, 1]);
    assert!(pages.concat().iter().map(id_of).eq(region.books().sandboxes.keys().cloned()));
    assert!(pages.concat().iter().all(|one| one.get("envdAccessToken").is_none()));
    assert_eq!(region.get("/sandboxes?state=paused").await.body, json!([]));
}

#[tokio::test]
async fn filters_are_read_as_the_sdk_writes_them() {
    let region = Region::start().await;
    let query = "metadata=a%252520b%3Dc%252526%25253D%25252B%252525%26d%3D&state=running%2Cpaused\
                 &order=asc&template=base&startedAfter=1970-01-01T01%3A00%3A01.5%2B01%3A00";
    assert_eq!(region.get(&format!("/v2/sandboxes?{query}")).await.status, 200);
    let filter = region.books().filter.clone();
    assert_eq!(json!(filter.metadata), json!({"a b": "c&=+%", "d": ""}));
    assert_eq!((filter.oldest_first, filter.started_after), (true, Some(UnixMillis(1500))));
    assert_eq!(filter.template, "base".parse().ok());
}
