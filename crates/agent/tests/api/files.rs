use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use async_compression::tokio::bufread::GzipEncoder;
use forkyard_agent_protocol::envd::Code;
use reqwest::RequestBuilder;
use rustix::mount::MountFlags;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::agent::{Agent, Stream, UID};

async fn call(agent: &Agent, procedure: &str, message: Value) -> Result<Value, Code> {
    let procedure = format!("/filesystem.Filesystem/{procedure}");
    agent.call(&procedure, message).await.map_err(|error| error.code)
}

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

fn form(agent: &Agent, body: String) -> RequestBuilder {
    agent.post("/files").header("content-type", "multipart/form-data; boundary=B").body(body)
}

fn part(name: &str, contents: &str) -> String {
    let disposition = format!("Content-Disposition: form-data; name=\"file\"; filename=\"{name}\"");
    format!("--B\r\n{disposition}\r\n\r\n{contents}\r\n")
}

#[tokio::test]
async fn a_gzipped_upload_comes_back_whole_and_belongs_to_the_user() {
    let agent = Agent::start();
    let contents: Vec<u8> = (0..500_000u32).flat_map(u32::to_le_bytes).collect();
    let mut gzipped = Vec::new();
    GzipEncoder::new(&contents[..]).read_to_end(&mut gzipped).await.unwrap();
    let upload = agent.post("/files?path=~/a/b%20c").header("content-encoding", "GZIP");
    assert_eq!(status(upload.header("X-Metadata-Author", "ann").body(gzipped)).await, 200);

    let download = agent.get("/files?path=a/b+c").send().await.unwrap();
    assert!(download.bytes().await.unwrap() == contents);
    assert_eq!(fs::metadata(agent.home.join("a")).unwrap().uid(), UID);
    let entry = &call(&agent, "Stat", json!({"path": "a/b c"})).await.unwrap()["entry"];
    assert_eq!((&entry["owner"], &entry["size"]), (&json!("user"), &json!("2000000")));
    assert_eq!(entry["metadata"], json!({"author": "ann"}));
}

#[tokio::test]
async fn a_form_names_each_of_its_files() {
    let agent = Agent::start();
    let large = "x".repeat(3 << 20);
    let body = part("d/a;%22é", &large) + &part("empty", "") + "--B--\r\n";
    let written: Value = form(&agent, body).send().await.unwrap().json().await.unwrap();
    assert_eq!(
        written[1],
        json!({"name": "empty", "type": "file", "path": agent.home.join("empty")})
    );
    assert!(fs::read_to_string(agent.home.join("d/a;\"é")).unwrap() == large);
}

#[tokio::test]
async fn a_bad_transfer_is_refused_and_loses_nothing() {
    let agent = Agent::start();
    fs::write(agent.home.join("kept"), "old").unwrap();
    agent.run("mkfifo fifo").await;
    for (request, expected) in [
        (agent.post("/files?path=kept").header("content-encoding", "gzip").body("plain"), 400),
        (agent.post("/files?path=kept").header("x-metadata-a", "x".repeat(5000)), 400),
        (agent.post("/files?path=kept&username=nobody"), 401),
        (agent.post("/files?path=kept/below"), 400),
        (agent.post("/files"), 400),
        (form(&agent, part("cut", &"x".repeat(1 << 20))), 400),
        (form(&agent, "no boundary".repeat(1 << 18)), 400),
        (agent.get("/files?path=cut"), 404),
        (agent.get("/files?path=fifo"), 400),
        (agent.get("/files?path=."), 400),
    ] {
        let description = format!("{request:?}");
        assert_eq!(status(request).await, expected, "{description}");
    }
    assert_eq!(fs::read_to_string(agent.home.join("kept")).unwrap(), "old");
}

#[tokio::test]
async fn a_full_disk_is_507_and_gets_its_space_back() {
    let agent = Agent::start();
    rustix::mount::mount("tmpfs", &agent.home, "tmpfs", MountFlags::empty(), c"size=1m").unwrap();
    let large = status(agent.post("/files?path=large").body(vec![0; 32 << 20])).await;
    let small = status(agent.post("/files?path=small").body(vec![0; 512 << 10])).await;
    rustix::mount::unmount(&agent.home, rustix::mount::UnmountFlags::DETACH).unwrap();
    assert_eq!((large, small), (507, 200));
}

#[tokio::test]
async fn folders_are_made_listed_moved_and_removed() {
    let agent = Agent::start();
    call(&agent, "MakeDir", json!({"path": "a/b/c"})).await.unwrap();
    assert_eq!(call(&agent, "MakeDir", json!({"path": "a/b"})).await, Err(Code::AlreadyExists));
    call(&agent, "Move", json!({"source": "a", "destination": "x/y"})).await.unwrap();
    symlink("y", agent.home.join("x/link")).unwrap();

    let listing = call(&agent, "ListDir", json!({"path": "x", "depth": 2})).await.unwrap();
    let entries = listing["entries"].as_array().unwrap();
    assert_eq!(entries.iter().map(|entry| &entry["name"]).collect::<Vec<_>>(), ["link", "y", "b"]);
    assert_eq!(entries[0]["symlinkTarget"], json!(agent.home.join("x/y")));

    assert_eq!(call(&agent, "Remove", json!({})).await, Err(Code::InvalidArgument));
    call(&agent, "Remove", json!({"path": "x/link/"})).await.unwrap();
    assert!(agent.home.join("x/y/b").exists());
    for _ in 0..2 {
        call(&agent, "Remove", json!({"path": "x"})).await.unwrap();
    }
    assert_eq!(call(&agent, "ListDir", json!({"path": "x"})).await, Err(Code::NotFound));
}

#[tokio::test]
async fn a_recursive_watch_follows_new_and_moved_folders() {
    let agent = Agent::start();
    let request = json!({"path": "~", "recursive": true});
    let mut stream = Stream::open(agent.post("/filesystem.Filesystem/WatchDir"), &[request]).await;
    assert_eq!(stream.next().await, Ok(Some(json!({"start": {}}))));
    for (script, changes) in [
        ("mkdir a", &[("CREATE", "a")][..]),
        ("mv a b", &[("RENAME", "a"), ("CREATE", "b")]),
        ("echo > b/f; rm b/f", &[("CREATE", "b/f"), ("WRITE", "b/f"), ("REMOVE", "b/f")]),
    ] {
        agent.run(script).await;
        for (kind, name) in changes {
            let change = json!({"name": name, "type": format!("EVENT_TYPE_{kind}")});
            assert_eq!(stream.next().await, Ok(Some(json!({"filesystem": change}))));
        }
    }
}

#[tokio::test]
async fn a_watcher_is_polled_until_it_is_removed() {
    let agent = Agent::start();
    let watcher = call(&agent, "CreateWatcher", json!({"includeEntry": true})).await.unwrap();
    agent.run("mkdir made").await;
    let batch = call(&agent, "GetWatcherEvents", watcher.clone()).await.unwrap();
    assert_eq!(batch["events"][0]["entry"]["type"], "FILE_TYPE_DIRECTORY");
    call(&agent, "RemoveWatcher", watcher.clone()).await.unwrap();
    assert_eq!(call(&agent, "GetWatcherEvents", watcher).await, Err(Code::NotFound));
}
