use std::io::{ErrorKind, Read, Write};

use forkyard_agent_protocol::envd::{self, Base64, Code, ProcessEvent, Pty, PtySize, StartRequest};
use serde_json::{Value, json};

use crate::agent::{Agent, Stream, UID, script_request};

/// Prints the pid of a process that has left both its parent and its session.
const DAEMON: &str = "(setsid sleep 600 & echo $!); sleep 600";

async fn attach(agent: &Agent, pid: u32) -> Stream {
    let request = json!({"process": {"pid": pid}});
    let mut stream = Stream::open(agent.post("/process.Process/Connect"), &[request]).await;
    assert_eq!(stream.pid().await, pid);
    stream
}

async fn send(agent: &Agent, pid: u32, kind: &str, text: &'static str) -> Result<Value, Code> {
    let request = json!({"process": {"pid": pid}, "input": {kind: Base64(text.into())}});
    agent.call("/process.Process/SendInput", request).await.map_err(|error| error.code)
}

async fn signal(agent: &Agent, pid: u32, signal: &str) -> Result<Value, Code> {
    let request = json!({"process": {"pid": pid}, "signal": signal});
    agent.call("/process.Process/SendSignal", request).await.map_err(|error| error.code)
}

/// A zombie has no command line.
fn is_running(pid: &str) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

#[tokio::test]
async fn a_command_runs_as_the_user_with_the_sandboxs_variables() {
    let agent = Agent::start();
    agent
        .commands
        .set_variables([("A", "1"), ("B", "1")].map(|(k, v)| (k.into(), v.into())).into());
    let mut request = script_request("echo $(id -G) $PWD $A $B; echo oops > /dev/stderr; exit 3");
    request.process.envs.insert("B".into(), "2".into());
    let outcome =
        Stream::open(agent.post(envd::START_PATH), &[request]).await.finish().await.unwrap();
    assert_eq!(outcome.stdout, format!("{UID} 61001 {} 1 2\n", agent.home.display()));
    assert_eq!((outcome.stderr.as_str(), outcome.exit.exit_code), ("oops\n", 3));

    let as_root = agent.post(envd::START_PATH).header("authorization", envd::authorization("root"));
    let outcome = Stream::open(as_root, &[script_request("id -u")]).await.finish().await.unwrap();
    assert_eq!(outcome.stdout, "0\n");
}

#[tokio::test]
async fn a_start_that_cannot_work_names_the_cause() {
    let agent = Agent::start();
    for (request, cause) in [
        (json!({"process": {"cmd": "/no/such"}}), "\"/no/such\": No such file"),
        (json!({"process": {"cmd": "true", "cwd": "nowhere"}}), "nowhere' does not exist"),
        (json!({"process": {"cmd": "true", "envs": {"A=B": ""}}}), "cannot name a variable"),
        (json!({"process": {"cmd": "true", "args": ["\0"]}}), "nul byte"),
        (json!({"process": 7}), "invalid request"),
    ] {
        let stream = Stream::open(agent.post(envd::START_PATH), &[request]).await;
        let error = stream.finish().await.unwrap_err();
        assert_eq!(error.code, Code::InvalidArgument);
        assert!(error.message.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn long_output_is_exact() {
    let expected: String = (1..=5_000_000).map(|number| format!("{number}\n")).collect();
    assert!(Agent::start().run("seq 1 5000000").await.stdout == expected);
}

#[tokio::test]
async fn a_client_that_never_reads_delays_nobody() {
    let agent = Agent::start();
    let mut stalled = agent.spawn("read; head -c 40000000 /dev/zero").await;
    let pid = stalled.pid().await;
    let reading = attach(&agent, pid).await;
    send(&agent, pid, "stdin", "\n").await.unwrap();
    assert_eq!(reading.finish().await.unwrap().stdout.len(), 40_000_000);
    assert_eq!(stalled.finish().await.unwrap_err().code, Code::ResourceExhausted);
}

#[tokio::test]
async fn a_background_child_outlives_its_command_and_can_still_write() {
    let agent = Agent::start();
    let script = "mkfifo go done; (read < go; seq 100000 && echo alive > done) & echo hi";
    assert_eq!(agent.run(script).await.stdout, "hi\n");
    assert_eq!(agent.run("echo > go; cat done").await.stdout, "alive\n");
}

#[tokio::test]
async fn a_kill_ends_the_whole_tree() {
    let agent = Agent::start();
    let mut stream = agent.spawn(DAEMON).await;
    let pid = stream.pid().await;
    let daemon = stream.line().await;
    signal(&agent, pid, "SIGNAL_SIGKILL").await.unwrap();
    assert!(!is_running(&daemon));
    assert_eq!(stream.finish().await.unwrap().exit.exit_code, -1);
    assert_eq!(signal(&agent, pid, "SIGNAL_SIGKILL").await, Err(Code::NotFound));
}

#[tokio::test]
async fn a_deadline_ends_the_whole_tree() {
    let agent = Agent::start();
    let request = agent.post(envd::START_PATH).header(envd::TIMEOUT_HEADER, "2000");
    let mut stream = Stream::open(request, &[script_request(DAEMON)]).await;
    let _ = stream.pid().await;
    let daemon = stream.line().await;
    assert_eq!(stream.finish().await.unwrap_err().code, Code::DeadlineExceeded);
    assert!(!is_running(&daemon));
}

#[tokio::test]
async fn a_command_can_catch_sigterm() {
    let agent = Agent::start();
    let mut stream =
        agent.spawn("trap 'exit 7' TERM; echo ready; while :; do read -t 0.1; done").await;
    let pid = stream.pid().await;
    stream.line().await;
    signal(&agent, pid, "SIGNAL_SIGTERM").await.unwrap();
    assert_eq!(stream.finish().await.unwrap().exit.exit_code, 7);
}

#[tokio::test]
async fn input_arrives_in_order_until_stdin_is_closed() {
    let agent = Agent::start();
    let mut stream = agent.spawn("cat").await;
    let process = json!({"pid": stream.pid().await});
    let large = "x".repeat(100_000);
    let events = [
        json!({"start": {"process": process}}),
        json!({"data": {"input": {"stdin": Base64("one ".into())}}}),
        json!({"keepalive": {}}),
        json!({"data": {"input": {"stdin": Base64(large.clone().into())}}}),
    ];
    let mut answer = Stream::open(agent.post("/process.Process/StreamInput"), &events).await;
    assert_eq!(answer.next().await, Ok(Some(json!({}))));
    agent.call("/process.Process/CloseStdin", json!({"process": process})).await.unwrap();
    assert_eq!(stream.finish().await.unwrap().stdout, format!("one {large}"));
}

#[tokio::test]
async fn a_terminal_takes_input_and_a_new_size() {
    let agent = Agent::start();
    let pty = Some(Pty { size: PtySize { cols: 80, rows: 24 } });
    let request = StartRequest { pty, ..script_request("read; stty size < /dev/tty") };
    let mut stream = Stream::open(agent.post(envd::START_PATH), &[request]).await;
    let pid = stream.pid().await;
    let resize = json!({"process": {"pid": pid}, "pty": {"size": {"cols": 100, "rows": 30}}});
    agent.call("/process.Process/Update", resize).await.unwrap();
    assert_eq!(send(&agent, pid, "stdin", "go\n").await, Err(Code::FailedPrecondition));
    send(&agent, pid, "pty", "go\n").await.unwrap();
    assert_eq!(stream.finish().await.unwrap().stdout, "go\r\n30 100\r\n");
}

#[tokio::test]
async fn a_silent_stream_is_kept_alive() {
    let agent = Agent::start();
    let request = agent.post(envd::START_PATH).header("keepalive-ping-interval", "1");
    let mut stream = Stream::open(request, &[script_request("read")]).await;
    stream.pid().await;
    assert_eq!(stream.event().await, ProcessEvent::Keepalive {});
}

#[tokio::test]
async fn a_fork_drops_the_parents_connections_but_not_their_commands() {
    let agent = Agent::start();
    let mut parents = agent.spawn("read line; echo $line").await;
    let pid = parents.pid().await;
    // Blocking calls keep the server from running, so this connection is still queued.
    let mut queued = std::net::TcpStream::connect(agent.address).unwrap();
    queued.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();

    agent.abort_connections().await;
    assert_eq!(queued.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert!(parents.response.chunk().await.is_err());

    let listing = agent.call("/process.Process/List", json!({})).await.unwrap();
    assert_eq!(listing["processes"][0]["pid"], pid);
    let childs = attach(&agent, pid).await;
    send(&agent, pid, "stdin", "still here\n").await.unwrap();
    assert_eq!(childs.finish().await.unwrap().stdout, "still here\n");
}
