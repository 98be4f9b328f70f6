use forkyard_catalog::EndReason;
use http::Method;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::fake_worker::dead;
use crate::region::{KEY, Region, id_of, send};

#[tokio::test]
async fn any_path_is_forwarded_without_the_clients_private_headers() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let calls = region.books().calls;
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
    for name in ["x-api-key", "forkyard-other", "connection", "x-hop"] {
        assert!(seen.get(name).is_none(), "{name} reached the worker");
    }
    assert!(!reply.headers.contains_key("forkyard-note"));
    assert_eq!(region.books().calls, calls);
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
        let (chunk, mut echoed) = (vec![byte; 64 << 10], Vec::new());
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
async fn a_route_is_found_without_a_quorum_or_behind_a_lagging_follower() {
    let mut region = Region::start().await;
    let sandbox = region.create().await;
    region.change_gateway().await;
    region.books().no_quorum = true;
    assert_eq!(send(region.inside(&sandbox, "/")).await.status, 200);

    region.change_gateway().await;
    region.books().no_quorum = false;
    region.books().follower = Some([].into());
    assert_eq!(send(region.inside(&sandbox, "/")).await.status, 200);
}

#[tokio::test]
async fn a_kill_holds_before_the_worker_and_the_followers_know() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let before = region.books().sandboxes.clone();
    region.books().follower = Some(before);
    send(region.request(Method::DELETE, &format!("/sandboxes/{}", id_of(&sandbox)))).await;
    send(region.inside(&sandbox, "/")).await.refused(502, "was not found: it was killed");
}

#[tokio::test]
async fn a_stale_route_gives_way_to_what_control_knows() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let id = id_of(&sandbox);
    region.books().sandboxes.get_mut(&id).unwrap().sandbox.epoch.0 += 1;
    send(region.inside(&sandbox, "/")).await.refused(503, "has moved");
    assert_eq!(send(region.inside(&sandbox, "/")).await.status, 200);
    region.books().end(&id, EndReason::TimedOut);
    send(region.inside(&sandbox, "/")).await.refused(502, "was not found: its timeout passed");
}

#[tokio::test]
async fn an_unreachable_worker_is_not_taken_for_an_ended_sandbox() {
    let (region, (addresses, _held)) = (Region::start().await, dead());
    region.books().workers[0].1.proxy = addresses.proxy;
    let sandbox = region.create().await;
    let reply = send(region.inside(&sandbox, "/")).await;
    assert!(!reply.refused(502, "cannot reach home").body.to_string().contains("was not found"));
    region.books().end(&id_of(&sandbox), EndReason::TimedOut);
    send(region.inside(&sandbox, "/")).await.refused(502, "was not found");
}

#[tokio::test]
async fn refusals_name_their_cause() {
    let region = Region::start().await;
    let sandbox = region.create().await;
    let other_port = region.inside(&sandbox, "/").header("E2b-Sandbox-Port", "8080");
    send(other_port).await.refused(400, "8080");
    send(region.inside(&sandbox, "/deaf")).await.refused(502, "port is not open");
    for (id, status, words) in [
        (&sandbox["sandboxID"], 401, "X-Access-Token"),
        (&json!("unknown"), 502, "was not found"),
        (&json!("not an id"), 502, "was not found"),
    ] {
        let named = json!({"sandboxID": id, "envdAccessToken": "wrong"});
        send(region.inside(&named, "/")).await.refused(status, words);
    }
}
