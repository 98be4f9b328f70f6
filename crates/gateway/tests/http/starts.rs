use forkyard_catalog::EndReason;
use forkyard_model::Epoch;
use forkyard_rpc::worker::RunOutcome;
use http::Method;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fake_worker::{READY, dead};
use crate::region::{KEY, Region, id_of, send, text};

#[tokio::test]
async fn children_are_awaited_together_and_fail_apart() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let region = Region::start().await;
    let parent = region.create().await;
    let home = region.state().workers[0].clone();
    let mut starts = region.intercept_starts().await;
    region.state().workers.push_front(home);

    let verdicts = async {
        let mut waiting = Vec::new();
        for _ in 0..3 {
            waiting.push(starts.recv().await.unwrap());
        }
        region.state().end(&waiting[2].0, EndReason::Failed("the upload was abandoned".into()));
        let outcomes = [READY, RunOutcome::Failed("a layer is damaged".into()), RunOutcome::Gone];
        for ((_, verdict), outcome) in waiting.into_iter().zip(outcomes) {
            verdict.send(outcome).unwrap();
        }
    };
    let path = format!("/sandboxes/{}/fork", id_of(&parent));
    let (reply, ()) = tokio::join!(region.post(&path, json!({"count": 4})), verdicts);

    let children = reply.body.as_array().unwrap();
    assert_eq!((reply.status, children.len(), region.state().sandboxes.len()), (201, 4, 3));
    for reason in ["a layer is damaged", "the upload was abandoned"] {
        let mut errors = children.iter().filter_map(|child| child.get("error"));
        assert!(
            errors.any(|error| error["kind"] == "infrastructure"
                && text(&error["message"]).contains(reason))
        );
    }
    let first = &children[0]["sandbox"];
    assert_ne!(first["envdAccessToken"], parent["envdAccessToken"]);
    let detail = region.get(&format!("/sandboxes/{}", id_of(first))).await;
    assert_eq!(detail.body["parentID"], parent["sandboxID"]);

    let metrics = recorder.handle().render();
    for line in [
        r#"forkyard_fork_duration_seconds_count{placement="same-host"} 1"#,
        r#"forkyard_fork_duration_seconds_count{placement="other-host"} 1"#,
        "forkyard_create_duration_seconds_count 1",
        r#"{method="POST",route="/sandboxes/{sandboxID}/fork",status="201"} 1"#,
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }
}

#[tokio::test]
async fn the_widest_fork_gives_each_child_its_own_variables() {
    let region = Region::start().await;
    let path = format!("/sandboxes/{}/fork", id_of(&region.create().await));
    let request = |bytes| {
        let child = |index| json!({"envVars": {"N": format!("{index}"), "PAD": "x".repeat(bytes)}});
        json!({"children": (0..1000).map(child).collect::<Vec<_>>()})
    };
    region.post(&path, request(2100)).await.refused(413, "split a wide fork");
    let children = region.post(&path, request(2000)).await.body;
    assert_eq!(children.as_array().unwrap().len(), 1000);
    for (index, child) in children.as_array().unwrap().iter().enumerate() {
        let env = region.env_of(&id_of(&child["sandbox"]));
        assert_eq!((&child["index"], &env["N"]), (&json!(index), &index.to_string()));
    }
}

#[tokio::test]
async fn a_child_is_reported_while_its_elder_still_starts() {
    let region = Region::start().await;
    let path = format!("/sandboxes/{}/fork", id_of(&region.create().await));
    let home = region.state().workers[0].clone();
    let mut starts = region.intercept_starts().await;
    region.state().workers.push_back(home);
    let request = region.request(Method::POST, &path).header("Accept", "application/x-ndjson");
    let mut lines = request.json(&json!({"count": 2})).send().await.unwrap();
    assert_eq!(lines.status(), 201);
    let mut line = async || {
        let chunk = lines.chunk().await.unwrap()?;
        serde_json::from_slice::<Value>(chunk.strip_suffix(b"\n").unwrap()).ok()
    };

    let ready = line().await.unwrap();
    assert_eq!((&ready["index"], &ready["sandbox"]["workerID"]), (&json!(1), &json!("home")));
    starts.recv().await.unwrap().1.send(RunOutcome::Failed("no VMM".into())).unwrap();
    let failed = line().await.unwrap();
    assert_eq!((&failed["index"], &failed["error"]["kind"]), (&json!(0), &json!("infrastructure")));
    assert_eq!(line().await, None);
}

#[tokio::test]
async fn a_run_on_an_unreachable_worker_is_placed_again() {
    let region = Region::start().await;
    let (addresses, _socket) = dead();
    region.state().workers.push_front(("dead", addresses));
    let sandbox = region.create().await;
    assert_eq!(sandbox["workerID"], "home");
    assert_eq!(region.state().sandboxes[&id_of(&sandbox)].sandbox.epoch, Epoch(2));
    assert_eq!(send(region.inside(&sandbox, "/")).await.body["headers"]["forkyard-epoch"], "2");
}

#[tokio::test]
async fn a_run_that_no_worker_takes_leaves_nothing() {
    let region = Region::start().await;
    let (addresses, _socket) = dead();
    region.state().workers = [("dead", addresses)].into();
    for (refuses_replace, words) in [(false, "nor could those before"), (true, "no other can")] {
        region.state().refuses_replace = refuses_replace;
        assert!(region.post("/sandboxes", json!({})).await.refused(500, words).forbids_retry());
        assert!(region.state().sandboxes.is_empty());
    }
}

#[tokio::test]
async fn a_start_is_supervised_after_its_client_hangs_up() {
    let region = Region::start().await;
    let mut starts = region.intercept_starts().await;
    let mut client = tokio::net::TcpStream::connect(&region.gateway).await.unwrap();
    let request = format!("POST /sandboxes HTTP/1.1\r\nHost: a\r\nX-API-KEY: {KEY}\r\n\r\n");
    client.write_all(request.as_bytes()).await.unwrap();
    let (id, verdict) = starts.recv().await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);

    verdict.send(RunOutcome::Failed("no VMM".into())).unwrap();
    region.until(|state| state.sandboxes.is_empty()).await;
    assert_eq!(region.state().ended[&id], EndReason::NotStarted("no VMM".into()));
}

#[tokio::test]
async fn a_create_whose_answer_is_lost_is_not_repeated_and_is_ended_later() {
    let region = Region::start().await;
    region.state().loses_answers = true;
    let reply = region.post("/sandboxes", json!({})).await;
    assert!(reply.refused(503, "quorum").forbids_retry());
    send(region.keyless(Method::GET, "/health")).await.refused(503, "quorum");
    assert_eq!(region.state().sandboxes.len(), 1);
    region.state().no_quorum = false;
    region.until(|state| state.sandboxes.is_empty()).await;
}

#[tokio::test]
async fn a_lost_answer_to_a_create_with_a_key_is_found_through_any_gateway() {
    let mut region = Region::start().await;
    let create = |region: &Region, key| {
        let request = region.keyless(Method::POST, "/sandboxes").header("X-API-KEY", key);
        send(request.header("Idempotency-Key", "once"))
    };
    region.state().loses_answers = true;
    assert!(!create(&region, KEY).await.refused(503, "quorum").forbids_retry());
    region.state().loses_answers = false;
    region.state().no_quorum = false;
    region.change_gateway().await;
    let found = id_of(&create(&region, KEY).await.body);
    assert!(region.state().sandboxes.keys().eq([&found]));
    assert_ne!(id_of(&create(&region, "another").await.body), found);
}
