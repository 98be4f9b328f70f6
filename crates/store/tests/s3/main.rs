//! What only S3 does, against a real Garage on loopback. `cargo xtask test` puts one on PATH.
//!
//! A store takes its credentials from the environment, so each test runs itself again in a process
//! that has those and nothing else.

mod faults;
mod policy;
mod proxy;

use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
use forkyard_model::SnapshotId;
use forkyard_store::{Error, Location, Store};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};

const KEY: &str = "GK000000000000000000000001";
const SECRET: &str = "0101010101010101010101010101010101010101010101010101010101010101";
const WRONG_SECRET: &str = "0202020202020202020202020202020202020202020202020202020202020202";
const ENDPOINT: &str = "FORKYARD_TEST_ENDPOINT";

struct Garage {
    server: Child,
    dir: TempDir,
    endpoint: String,
}

impl Garage {
    fn start() -> Result<Self> {
        let dir = TempDir::new()?;
        let free = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
        let s3 = free[0].local_addr()?;
        let rpc = free[1].local_addr()?;
        let path = dir.path().display();
        let config = format!(
            r#"
            metadata_dir = "{path}/meta"
            data_dir = "{path}/data"
            db_engine = "sqlite"
            replication_factor = 1
            rpc_bind_addr = "{rpc}"
            rpc_public_addr = "{rpc}"
            rpc_secret = "{SECRET}"
            s3_api = {{ s3_region = "garage", api_bind_addr = "{s3}" }}
            "#
        );
        fs::write(dir.path().join("garage.toml"), config)?;
        drop(free);
        let server = Self::command(&dir).arg("server").spawn();
        let server = server.context("`garage` is not on PATH: run this with `cargo xtask test`")?;
        let garage = Self { server, dir, endpoint: format!("http://{s3}") };

        let deadline = Instant::now() + Duration::from_secs(60);
        while let Err(error) = garage.admin("status") {
            ensure!(Instant::now() < deadline, "Garage did not start: {error}");
            thread::sleep(Duration::from_millis(50));
        }
        let node = garage.admin("node id --quiet")?;
        let (node, _) = node.split_once('@').context("Garage has no node id")?;
        garage.admin(&format!("layout assign --zone=here --capacity=1G {node}"))?;
        garage.admin("layout apply --version=1")?;
        garage.admin(&format!("key import --yes {KEY} {SECRET}"))?;
        garage.admin(&format!("key allow --create-bucket {KEY}"))?;
        Ok(garage)
    }

    fn command(dir: &TempDir) -> Command {
        let mut command = Command::new("garage");
        command.env("RUST_LOG", "error").arg("-c").arg(dir.path().join("garage.toml"));
        command
    }

    fn admin(&self, arguments: &str) -> Result<String> {
        let done = Self::command(&self.dir).args(arguments.split(' ')).output()?;
        ensure!(done.status.success(), "{arguments}: {}", String::from_utf8_lossy(&done.stderr));
        Ok(String::from_utf8(done.stdout)?)
    }
}

impl Drop for Garage {
    fn drop(&mut self) {
        _ = self.server.kill();
        _ = self.server.wait();
    }
}

/// Runs `test` with a new Garage's endpoint, and with `secret` in the environment.
fn with_garage(secret: &str, test: impl AsyncFnOnce(&str) -> Result<()>) -> Result<()> {
    if let Ok(endpoint) = env::var(ENDPOINT) {
        return tokio::runtime::Runtime::new()?.block_on(test(&endpoint));
    }
    let garage = Garage::start()?;
    let name = thread::current().name().context("the test has no name")?.to_owned();
    let mut again = Command::new(env::current_exe()?);
    again.args(["--exact", &name]).env_clear().env(ENDPOINT, &garage.endpoint);
    again.env("AWS_ACCESS_KEY_ID", KEY).env("AWS_SECRET_ACCESS_KEY", secret);
    let done = again.env("AWS_EC2_METADATA_DISABLED", "true").output()?;
    let report = String::from_utf8_lossy(&done.stdout);
    ensure!(report.contains("ok. 1 passed"), "{report}{}", String::from_utf8_lossy(&done.stderr));
    Ok(())
}

fn location(endpoint: &str) -> Result<Location> {
    Ok(format!("s3://bucket/prefix?endpoint={endpoint}&region=garage").parse()?)
}

fn client(endpoint: &str) -> aws_sdk_s3::Client {
    let config = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(Credentials::new(KEY, SECRET, None, None, "test"))
        .region(Region::new("garage"))
        .endpoint_url(endpoint)
        .force_path_style(true);
    aws_sdk_s3::Client::from_conf(config.build())
}

#[test]
fn prepare_creates_the_bucket_once_and_leaves_it_empty() -> Result<()> {
    with_garage(SECRET, async |endpoint| {
        let list = client(endpoint).list_objects_v2().bucket("bucket");
        assert!(list.clone().send().await.is_err());
        location(endpoint)?.prepare().await?;
        location(endpoint)?.prepare().await?;
        assert_eq!(list.send().await?.contents(), []);
        let absent = Store::open(&location(endpoint)?, "a")?.manifest(SnapshotId([1; 16])).await;
        assert!(matches!(absent, Err(Error::Missing { .. })));
        Ok(())
    })
}

#[test]
fn only_this_regions_stale_uploads_are_cleared() -> Result<()> {
    with_garage(SECRET, async |endpoint| {
        location(endpoint)?.prepare().await?;
        let s3 = client(endpoint);
        let begin = |key| s3.create_multipart_upload().bucket("bucket").key(key).send();
        begin("prefix/a/layers/stale").await?;
        begin("prefix/ab/layers/foreign").await?;
        // S3 may round times to the second.
        sleep(Duration::from_secs(1)).await;
        let cutoff = SystemTime::now();
        sleep(Duration::from_secs(1)).await;
        begin("prefix/a/layers/fresh").await?;

        let store = Store::open(&location(endpoint)?, "a")?;
        assert_eq!(store.clear_uploads(cutoff).await?, 1);
        assert_eq!(store.clear_uploads(cutoff).await?, 0);
        let left = s3.list_multipart_uploads().bucket("bucket").send().await?;
        let mut left: Vec<_> = left.uploads().iter().filter_map(|upload| upload.key()).collect();
        left.sort_unstable();
        assert_eq!(left, ["prefix/a/layers/fresh", "prefix/ab/layers/foreign"]);
        Ok(())
    })
}

#[test]
fn wrong_credentials_are_neither_a_missing_object_nor_shown() -> Result<()> {
    with_garage(WRONG_SECRET, async |endpoint| {
        client(endpoint).create_bucket().bucket("bucket").send().await?;
        let store = Store::open(&location(endpoint)?, "a")?;
        let prepared = location(endpoint)?.prepare().await.unwrap_err();
        for error in [prepared, store.manifest(SnapshotId([1; 16])).await.unwrap_err()] {
            let message = format!("{:#}", anyhow::Error::from(error));
            assert!(message.contains("credentials") && message.contains("403"), "{message}");
            assert!(!message.contains(WRONG_SECRET), "{message}");
        }
        Ok(())
    })
}

#[test]
fn a_refused_connection_ends_in_an_error_that_names_the_store() -> Result<()> {
    with_garage(SECRET, async |_| {
        // Bound but not listening, so the port is refused and nobody else can take it.
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind("127.0.0.1:0".parse()?)?;
        let endpoint = format!("http://{}", socket.local_addr()?);
        let location = location(&endpoint)?;
        let store = Store::open(&location, "a")?;
        let both = futures::future::join(location.prepare(), store.manifest(SnapshotId([1; 16])));
        // The clients' own default is to try for three minutes.
        let (prepared, read) = timeout(Duration::from_secs(45), both).await?;
        for error in [prepared.unwrap_err(), read.unwrap_err()] {
            assert!(error.is_transient() && error.to_string().contains(&endpoint), "{error}");
        }
        Ok(())
    })
}
