//! The calls to Google Cloud Storage that are our own, against a server that answers as its
//! reference says. The store reads the environment, so the test runs itself again in its own.

use std::env;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use forkyard_store::{Location, Store};

/// With this key, no token is fetched from anywhere.
const KEY: &str =
    r#"{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}"#;

fn page(uploads: &[(&str, &str)], rest: &str) -> String {
    let upload = |(id, at): &(&str, &str)| {
        format!(
            "<Upload><Key>p/a/{id}</Key><UploadId>{id}</UploadId>\
             <StorageClass>STANDARD</StorageClass><Initiated>{at}</Initiated></Upload>"
        )
    };
    let uploads: String = uploads.iter().map(upload).collect();
    format!(
        "<ListMultipartUploadsResult><Bucket>b</Bucket>{rest}{uploads}</ListMultipartUploadsResult>"
    )
}

/// Each request in order, with its answer.
fn script() -> Vec<(&'static str, u16, String)> {
    let old = "2020-01-01T00:00:00.000Z";
    let new = "2030-01-01T00:00:00.000Z";
    let more = "<NextKeyMarker>k</NextKeyMarker><NextUploadIdMarker>u</NextUploadIdMarker>\
                <IsTruncated>true</IsTruncated>";
    let policy =
        |seconds| format!(r#"{{"softDeletePolicy": {{"retentionDurationSeconds": "{seconds}"}}}}"#);
    vec![
        ("GET /b?uploads&prefix=p/a/ ", 200, page(&[("one", old), ("fresh", new)], more)),
        ("DELETE /b/p/a/one?uploadId=one ", 204, String::new()),
        (
            "GET /b?uploads&prefix=p/a/&key-marker=k&upload-id-marker=u ",
            200,
            page(&[("two", old)], "<NextKeyMarker/><IsTruncated>false</IsTruncated>"),
        ),
        ("DELETE /b/p/a/two?uploadId=two ", 204, String::new()),
        ("GET /b?uploads&prefix=p/a/ ", 403, String::new()),
        ("GET /storage/v1/b/b ", 200, policy(604_800)),
        ("GET /storage/v1/b/b ", 200, policy(0)),
        ("GET /storage/v1/b/b ", 403, String::new()),
    ]
}

fn serve(listener: TcpListener) -> Result<()> {
    for (expected, status, body) in script() {
        let mut link = listener.accept()?.0;
        let lines = BufReader::new(&link).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        ensure!(head[0].replace("%2F", "/").starts_with(expected), "{head:?} is not {expected}");
        let length = body.len();
        write!(
            link,
            "HTTP/1.1 {status} X\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{body}"
        )?;
    }
    Ok(())
}

#[tokio::test]
async fn stale_uploads_are_aborted_and_soft_delete_is_found() -> Result<()> {
    if env::var("GOOGLE_SERVICE_ACCOUNT_KEY").is_ok_and(|key| key == KEY) {
        let location: Location = "gs://b/p".parse()?;
        let store = Store::open(&location, "a")?;
        let in_2023 = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
        assert_eq!(store.clear_uploads(in_2023).await?, 2);
        assert_eq!(store.clear_uploads(in_2023).await?, 0);
        for expected in [Some(true), Some(false), None] {
            assert_eq!(location.keeps_deleted().await?, expected);
        }
        return Ok(());
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut again = Command::new(env::current_exe()?);
    again.env_clear().env("GOOGLE_BASE_URL", format!("http://{}", listener.local_addr()?));
    again.env("GOOGLE_SERVICE_ACCOUNT_KEY", KEY).env("GOOGLE_ALLOW_HTTP", "true");
    std::thread::spawn(|| serve(listener).expect("the requests of the script"));
    let done = again.output()?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stdout));
    Ok(())
}
