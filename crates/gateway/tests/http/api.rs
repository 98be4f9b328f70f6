use forkyard_catalog::{Rejection, State};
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
    let id = id_of(&created.body);
    let token = text(&created.body["envdAccessToken"]);
    assert_eq!(send(region.inside(&created.body, "/")).await.status, 200);
    assert_eq!(region.env_of(&id)["C"], "d");
    assert_eq!(region.state().placement, Placement::Spread);

    region.change_gateway().await;
    let path = format!("/sandboxes/{id}");
    let expected = json!({
        "sandboxID": id, "templateID": "base", "alias": "base", "clientID": "home",
        "workerID": "home", "envdVersion": forkyard_agent_protocol::envd::VERSION, "envdAccessToken": token,
        "trafficAccessToken": text(&created.body["trafficAccessToken"]),
        "cpuCount": 1, "memoryMB": 512, "diskSizeMB": 4096, "state": "running",
        "startedAt": "1970-01-01T00:00:00Z", "endAt": "1970-01-01T00:01:00Z",
        "metadata": {"a": "b"}, "pausedRetentionSeconds": null, "expiresAt": null,
        "parentID": null, "durable": true, "workerSilent": false, "checkpoints": 0,
        "domain": region.gateway, "lifecycle": {"onTimeout": "kill", "autoResume": false},
        "allowInternetAccess": true, "network": {"allowPublicTraffic": true},
        "autosave": {"everySeconds": null, "failover": false}, "savedAt": null, "saveError": null,
        "epoch": 1, "lastMove": null, "pausedBecause": null, "volumeMounts": [],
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
    let deadline = || region.state().sandboxes[&id].sandbox.deadline;
    let timeout = format!("/sandboxes/{id}/timeout");
    assert_eq!(region.post(&timeout, json!({"timeout": 10})).await.status, 204);
    let connected = region.post(&format!("/sandboxes/{id}/connect"), json!({"timeout": 5})).await;
    assert_eq!(connected.body["envdAccessToken"], sandbox["envdAccessToken"]);
    assert_eq!((connected.status, deadline()), (200, UnixMillis(10_000)));

    let connect = format!("/v2/sandboxes/{id}/connect");
    region.post(&timeout, json!({})).await.refused(400, "timeout");
    assert_eq!(deadline(), UnixMillis(10_000));
    assert_eq!(send(region.request(Method::POST, &connect)).await.status, 200);
    assert_eq!(deadline(), UnixMillis(300_000));
    assert_eq!(region.post(&timeout, json!({"timeout": 0})).await.status, 204);
    assert_eq!(deadline(), UnixMillis(0));
}

#[tokio::test]
async fn an_operator_sets_the_domain_and_the_longest_timeout() {
    let mut region = Region::start().await;
    let configure = |config: &mut forkyard_gateway::Config| {
        config.domain = Some("Previews.test:8443".into());
        config.max_lifetime_seconds = 60.try_into().ok();
    };
    region.configure_gateway(configure).await;
    let sandbox = region.create().await;
    let id = id_of(&sandbox);
    assert_eq!(sandbox["domain"], "previews.test:8443");
    assert_eq!(region.state().sandboxes[&id].sandbox.deadline, UnixMillis(60_000));
    for verb in ["", "/ID/timeout", "/ID/connect", "/ID/fork"] {
        let path = format!("/sandboxes{}", verb.replace("ID", id.as_str()));
        region.post(&path, json!({"timeout": 61})).await.refused(400, "at most 60 seconds");
    }
}

#[tokio::test]
async fn a_paused_sandbox_is_not_woken_to_be_described_measured_or_resized() {
    let region = Region::start().await;
    let body = json!({"autoResume": {"enabled": true}, "pausedRetentionSeconds": 60});
    let id = id_of(&region.post("/sandboxes", body).await.body);
    let paused = State::Paused { since: UnixMillis(1000) };
    region.state().sandboxes.get_mut(&id).unwrap().sandbox.state = paused;
    let detail = region.get(&format!("/sandboxes/{id}")).await.body;
    assert_eq!(
        json!([detail["state"], detail["endAt"], detail["expiresAt"]]),
        json!(["paused", "1970-01-01T00:00:01Z", "1970-01-01T00:05:00Z"])
    );
    let calls = region.state().calls;
    assert_eq!(region.get(&format!("/sandboxes/{id}/metrics")).await.body, json!([]));
    let larger = region.post(&format!("/sandboxes/{id}/connect"), json!({"memoryMB": 1024})).await;
    larger.refused(400, "memoryMB");
    assert_eq!(region.state().calls, calls + 2);
}

#[tokio::test]
async fn only_a_sandbox_that_is_paused_already_makes_a_pause_a_conflict() {
    let region = Region::start().await;
    let id = id_of(&region.create().await);
    for (rejection, status, kind) in [
        (Rejection::Paused(id.clone()), 409, "request"),
        (Rejection::WorkerSilent("home".parse().unwrap()), 503, "infrastructure"),
        (Rejection::NotCaptured("the store is full".into()), 500, "infrastructure"),
    ] {
        let words = rejection.to_string();
        region.state().refuses_pause = Some(rejection);
        let reply = region.post(&format!("/sandboxes/{id}/pause"), json!({})).await;
        assert_eq!(reply.refused(status, &words).body["kind"], kind);
    }
}

#[tokio::test]
async fn a_guest_that_does_not_answer_gives_no_metrics_and_is_not_paused_strictly() {
    let region = Region::start().await;
    let id = id_of(&region.create().await);
    let (addresses, _socket) = crate::fake_worker::dead();
    region.state().sandboxes.get_mut(&id).unwrap().addresses = addresses;
    region.get(&format!("/sandboxes/{id}/metrics")).await.refused(503, "no usable answer");
    let strict = json!({"requireHealthyGuest": true});
    region.post(&format!("/sandboxes/{id}/pause"), strict).await.refused(503, "was not paused");
}

#[tokio::test]
async fn pages_cover_every_sandbox_once_and_contain_no_tokens() {
    let region = Region::start().await;
    for _ in 0..5 {
        region.create().await;
    }
    let mut pages = Vec::<Vec<Value>>::new();
    let mut token = Some(String::new());
    while let Some(next) = token {
        let page = region.get(&format!("/v2/sandboxes?limit=2&nextToken={next}")).await;
        token = page.headers.get("x-next-token").map(|token| token.to_str().unwrap().to_owned());
        pages.push(serde_json::from_value(page.body).unwrap());
    }
    assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [2, 2, 1]);
    assert!(pages.concat().iter().map(id_of).eq(region.state().sandboxes.keys().cloned()));
    assert!(pages.concat().iter().all(|one| one.get("envdAccessToken").is_none()));
}

#[tokio::test]
async fn filters_are_read_as_the_sdk_writes_them() {
    let region = Region::start().await;
    let query = "metadata=a%252520b%3Dc%252526%25253D%25252B%252525%26d%3D&state=running%2Cpaused\
                 &order=asc&template=base&startedAfter=1970-01-01T01%3A00%3A01.5%2B01%3A00";
    assert_eq!(region.get(&format!("/v2/sandboxes?{query}")).await.status, 200);
    let filter = region.state().filter.clone();
    assert_eq!(json!(filter.metadata), json!({"a b": "c&=+%", "d": ""}));
    assert_eq!((filter.oldest_first, filter.started_after), (true, Some(UnixMillis(1500))));
    assert_eq!(filter.template, "base".parse().ok());
    assert_eq!(filter.paused, None);
    for (path, paused) in [("/v2/sandboxes?state=Paused", true), ("/sandboxes", false)] {
        region.get(path).await;
        assert_eq!(region.state().filter.paused, Some(paused));
    }
}
