use serde_json::{Value, json};

use super::failures;

/// Each operation is when it was called, when it returned, and its step.
fn accepts(operations: &[(i64, Option<i64>, Value)]) -> bool {
    let line = |(called, returned, step): &(i64, Option<i64>, Value)| {
        let mut line = json!({"subject": "it", "called": called, "returned": returned});
        line.as_object_mut().unwrap().extend(step.as_object().unwrap().clone());
        line.to_string() + "\n"
    };
    failures(&operations.iter().map(line).collect::<String>()).unwrap().is_empty()
}

fn in_turn(steps: &[Value]) -> bool {
    let timed = steps.iter().zip(0..).map(|(step, n)| (2 * n, Some(2 * n + 1), step.clone()));
    accepts(&timed.collect::<Vec<_>>())
}

fn step(name: &str) -> Value {
    json!({"step": name})
}

fn running(epoch: u64, days: u32) -> Value {
    json!({"step": "get", "paused": false, "epoch": epoch, "days": days})
}

#[test]
fn a_stale_read_is_rejected_unless_it_overlaps_the_write() {
    let set = json!({"step": "set-timeout", "days": 7});
    assert!(!in_turn(&[set.clone(), running(1, 0)]));
    assert!(accepts(&[(0, Some(3), set), (1, Some(2), running(1, 0))]));
}

#[test]
fn an_unknown_outcome_takes_effect_late_or_never_but_not_twice() {
    let pause = (0, None, step("pause"));
    let seen = [(1, Some(2), step("saw-running")), (3, Some(4), step("saw-paused"))];
    assert!(accepts(&[pause.clone(), seen[0].clone()]));
    assert!(accepts(&[pause.clone(), seen[0].clone(), seen[1].clone()]));
    let again = [(5, Some(6), step("resume")), (7, Some(8), step("saw-paused"))];
    assert!(!accepts(&[&[pause], &seen[..], &again].concat()));
}

#[test]
fn only_one_of_two_racing_resumes_wins() {
    let race = |second| {
        accepts(&[(0, Some(1), step("pause")), (2, Some(5), step("resume")), (3, Some(4), second)])
    };
    assert!(race(step("saw-running")));
    assert!(!race(step("resume")));
}

#[test]
fn what_is_acknowledged_stays() {
    assert!(in_turn(&[running(1, 0), step("rollback"), running(3, 0), step("saw-lost")]));
    assert!(!in_turn(&[running(1, 0), step("rollback"), running(1, 0)]));
    assert!(!in_turn(&[step("pause"), step("saw-lost")]));
    assert!(!in_turn(&[step("kill"), running(1, 0)]));
    assert!(!in_turn(&[step("saw-killed")]));
}

#[test]
fn a_name_has_its_last_snapshot_and_a_key_its_first_sandbox() {
    let name = |id| json!({"step": "name", "snapshot": id});
    let finds = |id: Option<&str>| json!({"step": "look-up", "snapshot": id});
    let delete = json!({"step": "unname", "found": true});
    assert!(in_turn(&[name("a"), name("b"), finds(Some("b")), delete.clone(), finds(None)]));
    assert!(!in_turn(&[name("a"), name("b"), finds(Some("a"))]));
    assert!(!in_turn(&[name("a"), delete.clone(), delete]));

    let create = |id| json!({"step": "create-with-key", "sandbox": id});
    assert!(in_turn(&[create("a"), create("a")]));
    assert!(!in_turn(&[create("a"), create("b")]));
}
