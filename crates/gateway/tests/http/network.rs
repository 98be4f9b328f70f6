use forkyard_rpc::worker::RunOutcome;
use http::Method;
use serde_json::{Value, json};

use crate::fake_worker::READY;
use crate::region::{Region, id_of, send};

async fn policy_of(region: &Region, sandbox: &Value) -> Value {
    let detail = region.get(&format!("/sandboxes/{}", id_of(sandbox))).await.body;
    json!([detail["allowInternetAccess"], detail["network"]])
}

#[tokio::test]
async fn a_policy_is_shown_without_its_values_and_a_fork_can_turn_it_off() {
    let region = Region::start().await;
    let rules = json!({"A.test": [{"transform": {"headers": {"X-Key": "hush"}}}]});
    let network = json!({"allowOut": [" A.test"], "denyOut": ["192.0.2.9/24"], "rules": rules});
    let parent = region.post("/v2/sandboxes", json!({"network": network})).await.body;
    let shown = json!([true, {
        "allowPublicTraffic": true, "allowOut": ["a.test"], "denyOut": ["192.0.2.0/24"],
        "rules": {"a.test": [{"sealedHeaders": ["x-key"]}]},
    }]);
    assert_eq!(policy_of(&region, &parent).await, shown);

    let fork = format!("/sandboxes/{}/fork", id_of(&parent));
    let off = json!({"allowPublicTraffic": true});
    for (body, expected) in
        [(json!({}), shown), (json!({"allow_internet_access": false}), json!([false, off]))]
    {
        let children = region.post(&fork, body).await.body;
        assert_eq!(policy_of(&region, &children[0]["sandbox"]).await, expected);
    }
    let mistyped = region.post("/sandboxes", json!({"envVars": {"PIN": 7_654_321}})).await;
    assert!(!mistyped.refused(400, "envVars").body.to_string().contains("7654321"));
}

#[tokio::test]
async fn a_change_is_answered_as_its_worker_says() {
    let region = Region::start().await;
    let mut asked = region.intercept_starts().await;
    let mut say = async |outcome| asked.recv().await.unwrap().1.send(outcome).unwrap();
    let (sandbox, ()) = tokio::join!(region.create(), say(READY));
    let path = format!("/sandboxes/{}/network", id_of(&sandbox));
    let put = || send(region.request(Method::PUT, &path).json(&json!({"denyOut": ["a.test"]})));
    let (refused, ()) = tokio::join!(put(), say(RunOutcome::Failed("no room".into())));
    refused.refused(503, "has not confirmed it (no room)");
    assert_eq!(tokio::join!(put(), say(READY)).0.status, 204);
}
