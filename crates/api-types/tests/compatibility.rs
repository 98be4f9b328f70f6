//! A client reads the answers of older and newer gateways, and a gateway still refuses what it does
//! not know.

use forkyard_api_types::{
    Autosave, Backup, ErrorBody, ErrorKind, Extensible, Quotas, SandboxDetail, SealingKey, Team,
    VolumeMount, WorkerState,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

#[test]
fn the_first_releases_answers_lack_only_fields_that_have_defaults() {
    let id = "0".repeat(32);
    let backup =
        json!({"backupID": id, "clusterID": id, "createdAt": "1970-01-01T00:00:00Z", "objects": 1});
    assert!(!from_value::<Backup>(backup).unwrap().automatic);
    let key: SealingKey = from_value(json!({"id": "a", "place": 1, "values": 2})).unwrap();
    assert!(!key.in_use && !key.with_plaintext && key.lacked_by.is_empty());
}

/// Adds a field to every object in `answer` but its metadata.
fn extended(mut answer: Value) -> Value {
    match &mut answer {
        Value::Array(items) => items.iter_mut().for_each(|item| *item = extended(item.take())),
        Value::Object(fields) => {
            for (_, field) in fields.iter_mut().filter(|(name, _)| *name != "metadata") {
                *field = extended(field.take());
            }
            fields.insert("added".into(), json!([1]));
        }
        _ => {}
    }
    answer
}

#[test]
fn an_answer_skips_a_later_releases_fields_at_every_depth() {
    let sandbox = json!({
        "sandboxID": "a", "templateID": "base", "alias": "base", "clientID": "w", "workerID": "w",
        "envdVersion": "1", "cpuCount": 1, "memoryMB": 512, "diskSizeMB": 4096, "durable": true,
        "state": "running", "startedAt": "1970-01-01T00:00:00Z", "endAt": "9999-01-01T00:00:00Z",
        "metadata": {"a": "b"}, "pausedRetentionSeconds": null, "expiresAt": null, "parentID": null,
        "workerSilent": false, "checkpoints": 0, "allowInternetAccess": true, "epoch": 1,
        "lifecycle": {"onTimeout": "kill", "autoResume": false},
        "network": {"allowPublicTraffic": true},
        "autosave": {"everySeconds": 60, "failover": false},
        "volumeMounts": [{"name": "data", "path": "/mnt"}],
        "savedAt": null, "saveError": null, "lastMove": null, "pausedBecause": null,
    });
    assert_eq!(json!(from_value::<SandboxDetail>(extended(sandbox.clone())).unwrap()), sandbox);

    let team = json!({
        "name": "a",
        "quotas": {"sandboxes": 1, "vcpus": null, "memoryMB": 2, "snapshots": null,
            "storedBytes": null, "requestsPerSecond": 3},
        "usage": {"sandboxes": 1, "vcpus": 1, "memoryMB": 1, "snapshots": 0, "storedBytes": 0},
    });
    assert_eq!(json!(from_value::<Team>(extended(team.clone())).unwrap()), team);
}

#[test]
fn a_request_refuses_the_field_that_an_answer_skips() {
    fn refuses<T: DeserializeOwned>(request: Value) -> bool {
        from_value::<T>(extended(request)).is_err_and(|error| error.to_string().contains("added"))
    }
    assert!(refuses::<Quotas>(json!({})));
    assert!(refuses::<Autosave>(json!({})));
    assert!(refuses::<VolumeMount>(json!({"name": "data", "path": "/mnt"})));
}

#[test]
fn a_later_releases_variant_is_read_and_shown() {
    let state = |name| from_value::<Extensible<WorkerState>>(json!(name)).unwrap();
    assert!(state("silent") == WorkerState::Silent.into());
    assert_eq!(["silent", "added"].map(|name| state(name).to_string()), ["silent", "added"]);
    let error: ErrorBody =
        from_value(json!({"code": 500, "message": "", "kind": "added"})).unwrap();
    assert_eq!(error.kind, ErrorKind::Infrastructure);
}
