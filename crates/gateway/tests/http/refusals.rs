use http::Method;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::region::{KEY, Region, send};

#[tokio::test]
async fn every_documented_route_but_health_needs_a_key_and_refuses_an_unknown_query() {
    let region = Region::start().await;
    let document = send(region.keyless(Method::GET, "/openapi.json")).await.body;
    let paths = document["paths"].as_object().unwrap();
    for verb in ["fork", "pause", "snapshots", "rollback", "undo", "checkpoints", "tree"] {
        assert!(paths.contains_key(&format!("/sandboxes/{{sandboxID}}/{verb}")), "{verb}");
    }
    for (path, methods) in paths.iter().filter(|(path, _)| *path != "/health") {
        for method in methods.as_object().unwrap().keys() {
            let method: Method = method.to_uppercase().parse().unwrap();
            let request = || region.keyless(method.clone(), &path.replace(['{', '}'], ""));
            assert_eq!(send(request()).await.status, 401, "{path}");
            let wrong = request().header("X-API-KEY", "e2b_tes").bearer_auth("e2b_tes");
            let wrong = send(wrong).await;
            // These take a ticket or a volume's token, in place of a key.
            if path.starts_with("/uploads/") || path.starts_with("/volumecontent/") {
                assert_eq!(wrong.status, 401, "{path}");
                continue;
            }
            assert!(wrong.status == 401 && wrong.body.to_string().contains("not one of"), "{path}");
            let dry =
                request().header("X-API-KEY", KEY).bearer_auth(KEY).query(&[("dryRun", true)]);
            let dry = send(dry).await;
            assert!(dry.status == 400 && dry.body.to_string().contains("dryRun"), "{path}");
        }
    }
    assert_eq!(region.state().calls, 0);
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
    region.post("/sandboxes/a/melt", json!({})).await.refused(501, "melt is not supported");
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
        (r#"{"templateID": "../x"}"#, "templateID"),
        (r#"{"checkpoints": 65}"#, "at most 64"),
        (r#"{"pausedRetentionSeconds": 0}"#, "pausedRetentionSeconds"),
        (&large, "the limit is"),
    ] {
        send(create().body(body.to_owned())).await.refused(400, words);
    }
    send(create().body(vec![b' '; (2 << 20) + 1])).await.refused(413, "2097152");
    send(create().header("Forkyard-Placement", "moon")).await.refused(400, "same-host");
    send(create().header("Idempotency-Key", "a".repeat(256))).await.refused(400, "1 to 255");
    let fork = region.request(Method::POST, "/sandboxes/a/fork");
    send(fork.header("Idempotency-Key", "a")).await.refused(400, "Idempotency-Key");
    for (method, verb, body, words) in [
        (Method::POST, "fork", json!({"count": 1, "children": [{}]}), "not both"),
        (Method::POST, "fork", json!({"children": []}), "1 to 1000"),
        (Method::POST, "fork", json!({"children": [{}, {"envVars": {"": ""}}]}), "empty name"),
        (Method::POST, "fork", json!({"children": [{"timeout": 1}]}), "timeout"),
        (Method::POST, "snapshots", json!({"name": "a/b"}), "snapshot name"),
        (Method::POST, "snapshots", json!({"ttlSeconds": -1}), "ttlSeconds"),
        (Method::POST, "rollback", json!({}), "snapshotID"),
        (Method::POST, "undo", json!({"count": 2}), "count"),
        (Method::PUT, "paused-retention", json!({}), "pausedRetentionSeconds"),
        (Method::PUT, "network", json!({"allowOut": ["a.test:443"]}), "allowOut"),
        (Method::PUT, "network", json!({"denyOut": vec!["a.test"; 257]}), "limit is 256"),
        (Method::PUT, "network", json!({"dnsServers": ["::1"]}), "dnsServers"),
        (Method::PUT, "network", json!({"rules": {"*": []}}), "network.rules"),
        (Method::PUT, "network", json!({"allowPublicTraffic": false}), "allowPublicTraffic"),
        (Method::GET, "metrics?start=2&end=1", json!({}), "start is after end"),
    ] {
        let request = region.request(method, &format!("/sandboxes/a/{verb}"));
        send(request.json(&body)).await.refused(400, words);
    }
    for count in [0, 1001, u64::MAX] {
        region.post("/sandboxes/a/fork", json!({"count": count})).await.refused(400, "1 to 1000");
    }
    for query in
        ["limit=0", "limit=1001", "order=up", "state=x", "nextToken=x", "metadata=x", "x=1"]
    {
        let name = query.split('=').next().unwrap();
        region.get(&format!("/v2/sandboxes?{query}")).await.refused(400, name);
    }
    assert_eq!(region.state().calls, 0);
}

#[tokio::test]
async fn missing_features_are_refused_by_name_and_their_defaults_accepted() {
    let region = Region::start().await;
    for (body, name) in [
        (json!({"network": {"egressProxy": {"address": "a.test:1"}}}), "network.egressProxy"),
        (json!({"network": {"httpsPorts": [443]}}), "network.httpsPorts"),
        (json!({"network": {"maskRequestHost": "a"}}), "network.maskRequestHost"),
        (json!({"network": {"exposeLocalhostPorts": false}}), "network.exposeLocalhostPorts"),
        (json!({"volumeMounts": [{"name": "a", "readOnly": true}]}), "readOnly"),
        (json!({"iam": {"tokens": {"a": {}}}}), "iam"),
        (json!({"gpu": 1}), "gpu"),
        (json!({"cpuCount": 0}), "cpuCount of 0 is out of range"),
        (json!({"memoryMB": u32::MAX}), "memoryMB of 4294967295 is out of range"),
        (json!({"diskSizeMB": 131_073}), "use 4096 to 131072"),
    ] {
        region.post("/v2/sandboxes", body).await.refused(400, name);
    }
    assert!(region.state().sandboxes.is_empty());
    let defaults = json!({
        "templateID": "base", "autoPause": false, "autoPauseMemory": true, "secure": true,
        "autoResume": {"enabled": false}, "allow_internet_access": false, "metadata": null,
        "network": {"denyOut": ["0.0.0.0/0"], "allowOut": []}, "volumeMounts": [], "mcp": null,
        "cpuCount": 1, "memoryMB": 512,
    });
    assert_eq!(region.post("/v2/sandboxes", defaults).await.status, 201);
}

#[tokio::test]
async fn rejections_keep_their_reasons_and_may_be_retried() {
    let region = Region::start().await;
    region.post("/sandboxes", json!({"templateID": "x"})).await.refused(404, "use one of: base");
    region.post("/sandboxes/a/fork", json!({})).await.refused(404, "sandbox a was not found");
    region.state().workers.clear();
    let full = region.post("/sandboxes", json!({})).await;
    assert!(!full.refused(503, "no capacity").forbids_retry());
    assert_eq!(full.body["kind"], "capacity");
}

#[tokio::test]
async fn a_connection_outlives_a_refusal_that_came_before_its_body_or_says_that_it_ends() {
    let region = Region::start().await;
    let head = |more| {
        format!("POST /sandboxes HTTP/1.1\r\nHost: a\r\n{more}Content-Length: 1000000\r\n\r\n")
    };
    let last = "GET /health HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
    for (request, words) in [
        (head("") + &" ".repeat(1_000_000) + last, "HTTP/1.1 200"),
        (head("Expect: 100-continue\r\n"), "connection: close"),
    ] {
        let mut client = TcpStream::connect(&region.gateway).await.unwrap();
        let mut answers = String::new();
        client.write_all(request.as_bytes()).await.unwrap();
        client.read_to_string(&mut answers).await.unwrap();
        assert!(answers.starts_with("HTTP/1.1 401") && answers.contains(words), "{answers}");
    }
}
