use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use forkyard_catalog::EndReason;
use forkyard_rpc::control::Located;
use http::Method;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::fake_worker::dead;
use crate::region::{KEY, Region, id_of, send, text};

#[tokio::test]
async fn any_path_is_forwarded_without_the_clients_private_headers() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let calls = region.state().calls;
    let request = (region.inside(&sandbox, "/sandboxes?path=a%20b"))
        .header("E2b-Sandbox-Port", "49983")
        .header("X-API-KEY", KEY)
        .header("Forkyard-Epoch", "9")
        .header("Forkyard-Other", "a")
        .header("Connection", "X-Hop")
        .header("X-Hop", "a")
        .header("Authorization", "Basic cm9vdDo=");
    let reply = send(request).await;
    let seen = &reply.body["headers"];
    assert_eq!(reply.body["uri"], "/sandboxes?path=a%20b");
    assert_eq!([&seen["forkyard-epoch"], &seen["authorization"]], ["1", "Basic cm9vdDo="]);
    for name in ["x-api-key", "x-access-token", "forkyard-other", "connection", "x-hop"] {
        assert!(seen.get(name).is_none(), "{name} reached the worker");
    }
    assert!(!reply.headers.contains_key("forkyard-note"));
    assert_eq!(region.state().calls, calls);
}

#[tokio::test]
async fn each_chunk_passes_both_ways_before_the_next_exists() {
    let region = Region::start().await;
    let (input, chunks) = mpsc::channel::<std::io::Result<Vec<u8>>>(1);
    let body = reqwest::Body::wrap_stream(ReceiverStream::new(chunks));
    let request = region.inside(&region.create().await, "/echo").body(body);
    input.send(Ok(b"first".into())).await.unwrap();
    let mut output = request.send().await.unwrap();
    assert_eq!(output.chunk().await.unwrap().unwrap(), "first");
    // More in all than the control API's limit on a body.
    for byte in 0..64 {
        let chunk = vec![byte; 64 << 10];
        let mut echoed = Vec::new();
        input.send(Ok(chunk.clone())).await.unwrap();
        while echoed.len() < chunk.len() {
            echoed.extend(output.chunk().await.unwrap().unwrap());
        }
        assert!(echoed == chunk);
    }
    drop(input);
    assert_eq!(output.chunk().await.unwrap(), None);
}

#[tokio::test]
async fn a_location_is_found_without_a_quorum_or_behind_a_lagging_follower() {
    let mut region = Region::start().await;
    let sandbox = region.create().await;
    region.change_gateway().await;
    region.state().no_quorum = true;
    assert_eq!(send(region.inside(&sandbox, "/")).await.status, 200);

    region.change_gateway().await;
    region.state().no_quorum = false;
    region.state().follower = Some([].into());
    assert_eq!(send(region.inside(&sandbox, "/")).await.status, 200);
}

#[tokio::test]
async fn a_kill_takes_effect_before_the_worker_and_the_followers_know() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let before = region.state().sandboxes.clone();
    region.state().follower = Some(before);
    send(region.request(Method::DELETE, &format!("/sandboxes/{}", id_of(&sandbox)))).await;
    send(region.inside(&sandbox, "/")).await.refused(502, "was not found: it was killed");
}

#[tokio::test]
async fn a_request_to_a_stale_location_is_sent_again_with_all_of_its_body() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let id = id_of(&sandbox);
    for bytes in [0, 100, 1 << 20] {
        let before = region.state().sandboxes.clone();
        region.state().follower = Some(before);
        region.state().sandboxes.get_mut(&id).unwrap().sandbox.epoch.0 += 1;
        let body: Vec<_> = (0..bytes).map(|index| (index % 251) as u8).collect();
        let echo = region.inside(&sandbox, "/echo").body(body.clone()).send().await.unwrap();
        assert!(echo.bytes().await.unwrap() == body, "{bytes}");
    }
    region.state().follower = None;
    region.state().end(&id, EndReason::TimedOut);
    send(region.inside(&sandbox, "/")).await.refused(502, "was not found: its timeout passed");
}

#[tokio::test]
async fn an_id_that_is_made_again_is_not_tied_to_its_earlier_epoch() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let later = Duration::from_secs(1);
    for (epoch, born_later) in [(5, Duration::ZERO), (1, later)] {
        if let Some(Located { sandbox, .. }) = region.state().sandboxes.get_mut(&id_of(&sandbox)) {
            sandbox.epoch.0 = epoch;
            sandbox.started_at = sandbox.started_at + born_later;
        }
        let seen = send(region.inside(&sandbox, "/")).await.body;
        assert_eq!(seen["headers"]["forkyard-epoch"], epoch.to_string());
    }
}

#[tokio::test]
async fn a_request_that_a_guest_has_seen_is_sent_again_only_if_it_reads() {
    let region = Region::start().await;
    let write = send(region.inside(&region.create().await, "/rolled-back")).await;
    assert!(write.refused(502, "was rolled back").forbids_retry());

    let read = region.keyless(Method::GET, "/rolled-back");
    let read =
        send(read.header("Host", format!("80-{}.test", id_of(&region.create().await)))).await;
    assert_eq!(read.body["headers"]["forkyard-epoch"], "2");
}

#[tokio::test]
async fn a_preview_gets_its_own_credentials_and_none_of_the_regions() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let host = format!("80-{}.test", id_of(&sandbox));
    let token = &sandbox["envdAccessToken"];
    let names = ["x-api-key", "authorization", "x-access-token"];
    let ours = [KEY, &format!("Bearer {KEY}"), text(token)];
    let misplaced = [text(token), &format!("Token {}", text(token)), KEY];
    for (values, passes) in [(ours, false), (misplaced, false), (["a", "Bearer b", "c"], true)] {
        let request = region.keyless(Method::GET, "/").header("Host", &host);
        let request = names.iter().zip(values).fold(request, |r, (name, v)| r.header(*name, v));
        let seen = &send(request).await.body["headers"];
        assert_eq!(seen["forkyard-port"], "80");
        assert_eq!(names.map(|name| seen.get(name).is_some()), [passes; 3]);
    }
}

#[tokio::test]
async fn a_signed_url_finds_its_sandbox_and_only_what_was_signed_goes_in() {
    let region = Region::start().await;
    for _ in 0..2 {
        let sandbox = region.create().await;
        let signed = format!("a b:read::{}", text(&sandbox["envdAccessToken"]));
        let signature = format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(signed)));
        let query = [("path", "a b"), ("signature", &signature), ("path", "other")];
        let seen = send(region.keyless(Method::GET, "/files").query(&query)).await.body;
        assert_eq!(seen["uri"], "/files?path=a+b");
        assert_eq!(seen["headers"]["forkyard-sandbox"], sandbox["sandboxID"]);
        let write = send(region.keyless(Method::POST, "/files").query(&query)).await;
        write.refused(401, "signature is not valid");
    }
}

#[tokio::test]
async fn an_unreachable_worker_is_not_taken_for_an_ended_sandbox() {
    let region = Region::start().await;
    let (addresses, _socket) = dead();
    region.state().workers[0].1.proxy = addresses.proxy;
    let sandbox = region.create().await;
    let reply = send(region.inside(&sandbox, "/")).await;
    assert!(!reply.refused(502, "cannot reach home").body.to_string().contains("was not found"));
    region.state().end(&id_of(&sandbox), EndReason::TimedOut);
    send(region.inside(&sandbox, "/")).await.refused(502, "was not found");
}

#[tokio::test]
async fn refusals_name_their_cause() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    for (port, status, words) in [("8080", 502, "port is not open"), ("0", 400, "not a port")] {
        let reply = send(region.inside(&sandbox, "/closed").header("E2b-Sandbox-Port", port)).await;
        assert_eq!(reply.refused(status, words).headers["forkyard-answered-by"], "gateway");
    }
    send(region.inside(&sandbox, "/deaf")).await.refused(502, "port is not open");
    for (id, status, words) in [
        (&sandbox["sandboxID"], 401, "X-Access-Token"),
        (&json!("unknown"), 401, "X-Access-Token"),
        (&json!("not an id"), 502, "was not found"),
    ] {
        let named = json!({"sandboxID": id, "envdAccessToken": "wrong"});
        send(region.inside(&named, "/")).await.refused(status, words);
    }
    let preview = region.keyless(Method::GET, "/").header("Host", "80-unknown.test");
    send(preview).await.refused(502, "was not found");
}
