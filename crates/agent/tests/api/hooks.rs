use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use forkyard_agent::Hooks;

use crate::agent::Agent;

async fn run_hooks(agent: &Agent, time_limit: Duration, files: &[(&str, u32, &str)]) {
    let folder = agent.home.join("hooks");
    fs::create_dir(&folder).unwrap();
    for (name, mode, script) in files {
        fs::write(folder.join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(folder.join(name), fs::Permissions::from_mode(*mode)).unwrap();
    }
    let users = agent.users.clone();
    let commands = agent.commands.clone();
    Hooks { folder, time_limit, users, commands }.run().await;
}

#[tokio::test]
async fn hooks_run_as_root_in_order_and_one_that_fails_stops_no_other() {
    let agent = Agent::start();
    let hooks = [
        ("3", 0o755, "id -u"),
        ("1", 0o755, "exit 4"),
        ("2", 0o644, "echo no"),
        (".hidden", 0o755, "echo no"),
    ];
    run_hooks(&agent, Duration::from_secs(600), &hooks).await;
    let at = agent.home.join("hooks").display().to_string();
    let expected = [
        format!("Start {at}/1"),
        "End exit status 4".into(),
        format!("End cannot start \"{at}/2\": Permission denied (os error 13)"),
        format!("Start {at}/3"),
        "Stdout 0\n".into(),
        "End exit status 0".into(),
    ];
    assert_eq!(agent.log().await, expected);
}

#[tokio::test]
async fn a_hook_that_hangs_is_killed_at_the_limit() {
    let agent = Agent::start();
    let hooks = [("1", 0o755, "sleep 600"), ("2", 0o755, "true")];
    run_hooks(&agent, Duration::from_millis(200), &hooks).await;
    let log = agent.log().await;
    assert!(log[1].starts_with("End the command was killed after"), "{log:?}");
    assert!(log[2].contains("no time was left") && log.len() == 3, "{log:?}");
}
