use serde_json::json;

use crate::fake_worker::dead;
use crate::region::{Region, id_of};

#[tokio::test]
async fn a_team_sees_rounded_memory_an_operator_sees_it_exactly_and_unknown_is_null() {
    let region = Region::start().await;
    let id = id_of(&region.create().await);
    let path = format!("/sandboxes/{id}/memory");
    let shown = |shared: u64, spilled: u64| {
        json!({
            "usedBytes": (shared << 20) + 5, "sharedBytes": shared << 20,
            "spilledBytes": spilled << 20, "shrunk": true, "waiting": "no room",
        })
    };
    assert_eq!(region.get(&path).await.body, shown(8, 4));
    assert_eq!(region.get(&format!("/region{path}")).await.body, shown(9, 7));

    let (nowhere, _socket) = dead();
    region.state().sandboxes.get_mut(&id).unwrap().addresses = nowhere;
    let unknown = json!({
        "usedBytes": null, "sharedBytes": null, "spilledBytes": null, "shrunk": null, "waiting": null,
    });
    assert_eq!(region.get(&path).await.body, unknown);
}
