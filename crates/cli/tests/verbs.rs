//! The verbs against a fake gateway on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::ExitCode;
use std::sync::mpsc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use clap::{CommandFactory, Parser};
use forkyard_agent_protocol::envd::{self, Exit, ProcessEvent, ProcessResponse};
use forkyard_cli::FAILED;
use futures::{StreamExt, stream};
use serde_json::{Value, json};

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    verb: forkyard_cli::Verb,
}

struct Seen {
    query: BTreeMap<String, String>,
    headers: HeaderMap,
    body: Bytes,
}

fn sandbox() -> Value {
    json!({
        "sandboxID": "a", "envdAccessToken": "token", "templateID": "base", "alias": "base",
        "workerID": "w", "clientID": "w", "envdVersion": "1", "durable": true, "state": "running",
        "cpuCount": 1, "memoryMB": 512, "diskSizeMB": 4096, "checkpoints": 0, "epoch": 1,
        "startedAt": "1970-01-01T00:00:00Z", "endAt": "9999-01-01T00:00:00Z", "metadata": {},
        "workerSilent": false, "autosave": {}, "volumeMounts": [],
        "lifecycle": {"onTimeout": "kill", "autoResume": false},
        "allowInternetAccess": true, "network": {"allowPublicTraffic": true},
    })
}

async fn gateway(
    State(log): State<mpsc::Sender<Seen>>,
    Query(query): Query<BTreeMap<String, String>>,
    (method, uri, headers): (Method, Uri, HeaderMap),
    body: Bytes,
) -> Response {
    let sent: Value = serde_json::from_slice(&body).unwrap_or_default();
    let entry = |kind| Json(json!({"entry": {"type": kind, "mode": 0o700}})).into_response();
    let answer = match (method.as_str(), uri.path()) {
        ("GET", "/sandboxes/a") => Json(sandbox()).into_response(),
        ("DELETE", "/sandboxes/a") | ("POST", "/files") => ().into_response(),
        ("GET", "/v2/sandboxes") if query.contains_key("nextToken") => "[]".into_response(),
        ("GET", "/v2/sandboxes") => ([("x-next-token", "more")], "[]").into_response(),
        (_, "/sandboxes/a/fork") => {
            r#"{"index": 0, "error": {"code": 503, "kind": "capacity", "message": "no room"}}"#
                .into_response()
        }
        (_, "/filesystem.Filesystem/Stat") if sent["path"] == "/tmp" => {
            entry("FILE_TYPE_DIRECTORY")
        }
        (_, "/filesystem.Filesystem/Stat") => entry("FILE_TYPE_FILE"),
        ("GET", "/files") if query["path"] == "cut" => {
            let cut = stream::once(tokio::task::yield_now()).map(|()| Err(std::fmt::Error));
            Body::from_stream(stream::iter([Ok("half")]).chain(cut)).into_response()
        }
        ("GET", "/files") => "contents".into_response(),
        (_, envd::START_PATH) if String::from_utf8_lossy(&body).contains("paused") => {
            let error = envd::RpcError::new(envd::Code::Unavailable, "it is paused");
            envd::end_frame(Some(error)).expect("a frame").into_response()
        }
        (_, envd::START_PATH) => {
            let event = ProcessEvent::End(Exit { exit_code: 7, ..Exit::default() });
            envd::frame(&ProcessResponse { event }).expect("a frame").into_response()
        }
        _ => (StatusCode::NOT_FOUND, Json(json!({"message": "gone\x1b[2J"}))).into_response(),
    };
    log.send(Seen { query, headers, body }).expect("the test listens");
    answer
}

async fn run(verb: &str, rest: &[&str]) -> (anyhow::Result<ExitCode>, Vec<Seen>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = listener.local_addr().expect("an address").to_string();
    let (log, seen) = mpsc::channel();
    let app = axum::Router::new().fallback(gateway).with_state(log);
    tokio::spawn(axum::serve(listener, app).into_future());
    let line = [&["forkyard", verb, "--url", &url, "--api-key", "key"], rest].concat();
    let outcome = forkyard_cli::run(
        Arguments::try_parse_from(line).expect("a verb").verb,
        Arguments::command,
    )
    .await;
    (outcome, seen.try_iter().collect())
}

#[tokio::test]
async fn exec_keeps_arguments_apart_and_passes_the_exit_code_through() {
    let (code, seen) = run("exec", &["a", "-u", "root", "ls", "-i", "a b; $c", "--json"]).await;
    assert_eq!(code.unwrap(), ExitCode::from(7));
    let start: envd::StartRequest = serde_json::from_slice(&seen[1].body[5..]).unwrap();
    assert_eq!(start.process, envd::ProcessConfig::shell("ls -i 'a b; $c' --json"));
    assert_eq!(start.stdin, Some(false));
    let headers = &seen[1].headers;
    assert_eq!(headers["authorization"], envd::authorization("root"));
    assert!(!headers.contains_key(envd::TIMEOUT_HEADER) && !headers.contains_key("x-api-key"));
}

#[tokio::test]
async fn ls_follows_pages_with_its_filter() {
    let (code, seen) = run("ls", &["-q", "-m", "a=b&c"]).await;
    assert_eq!((code.unwrap(), seen.len()), (ExitCode::SUCCESS, 2));
    assert_eq!([&seen[1].query["nextToken"], &seen[1].query["metadata"]], ["more", "a=b%2526c"]);
}

#[tokio::test]
async fn a_partial_failure_is_a_failure_and_spares_nothing() {
    let (code, seen) = run("kill", &["b", "a"]).await;
    assert_eq!((code.unwrap(), seen.len()), (ExitCode::from(FAILED), 2));
    assert_eq!(run("fork", &["a"]).await.0.unwrap(), ExitCode::from(FAILED));
}

#[tokio::test]
async fn a_fork_that_is_cut_short_says_how_many_children_it_missed() {
    let error = run("fork", &["a", "-n", "3"]).await.0.unwrap_err().to_string();
    assert!(error.starts_with("2 of the children may have started"), "{error}");
}

#[tokio::test]
async fn a_command_that_lost_its_sandbox_is_not_signalled_which_could_wake_it() {
    let (outcome, seen) = run("exec", &["a", "paused"]).await;
    assert_eq!((&*outcome.unwrap_err().to_string(), seen.len()), ("it is paused", 2));
}

#[tokio::test]
async fn an_error_holds_no_terminal_escape() {
    assert_eq!(run("exec", &["b", "ls"]).await.0.unwrap_err().to_string(), r"gone\u{1b}[2J");
}

#[tokio::test]
async fn a_file_is_copied_into_a_folder_either_way() {
    let folder = tempfile::tempdir().unwrap();
    let name = folder.path().to_str().unwrap();
    let file = folder.path().join("a b");
    run("cp", &["a:/etc/a b", name]).await.0.unwrap();
    assert_eq!(fs::read(&file).unwrap(), b"contents");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o700);

    let (code, seen) = run("cp", &[file.to_str().unwrap(), "a:/tmp"]).await;
    assert_eq!(code.unwrap(), ExitCode::SUCCESS);
    assert_eq!((&*seen[2].query["path"], &*seen[2].body), ("/tmp/a b", &b"contents"[..]));

    for arguments in [[name, "a:x"], ["a:/tmp", name]] {
        assert!(run("cp", &arguments).await.0.unwrap_err().to_string().contains("is a folder"));
    }
}

#[tokio::test]
async fn a_failed_download_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("kept");
    fs::write(&file, "old").unwrap();
    let error = run("cp", &["a:cut", file.to_str().unwrap()]).await.0.unwrap_err();
    assert!(error.to_string().contains("was lost"), "{error}");
    assert_eq!(fs::read(&file).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
