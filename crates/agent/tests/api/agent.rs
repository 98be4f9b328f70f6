//! An agent with a home folder and a cgroup of its own, and a client for it.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use forkyard_agent::{Api, Cgroups, Commands, Server, Users};
use forkyard_agent_protocol::envd::{
    self, Exit, Frame, FrameDecoder, Output, ProcessConfig, ProcessEvent, ProcessResponse,
    RpcError, StartRequest,
};
use forkyard_agent_protocol::logs::Line;
use reqwest::RequestBuilder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};

pub const UID: u32 = 61_000;

pub struct Agent {
    pub home: PathBuf,
    pub address: SocketAddr,
    pub commands: Commands,
    pub users: Users,
    client: reqwest::Client,
    aborts: mpsc::UnboundedSender<oneshot::Sender<()>>,
    cgroup: TempDir,
    _folder: TempDir,
}

impl Agent {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let home = folder.path().join("home");
        fs::create_dir(&home).unwrap();
        chown(&home, Some(UID), Some(UID)).expect("these tests need root");
        let at = home.display();
        let passwd = format!("root:x:0:0::{at}:/bin/sh\nuser:x:{UID}:{UID}::{at}:/bin/sh\n");
        fs::write(folder.path().join("passwd"), passwd).unwrap();
        fs::write(folder.path().join("group"), format!("user:x:{UID}:\nmore:x:61001:user\n"))
            .unwrap();

        let cgroup = TempDir::with_prefix_in("forkyard-agent-test-", own_cgroup()).unwrap();
        let commands = Commands::new(Cgroups::under(cgroup.path().into())).unwrap();
        let users = Users::in_folder(folder.path());
        let api = Api::new(users.clone(), commands.clone());
        let mut server = Server::bind((Ipv4Addr::LOCALHOST, 0).into(), api).unwrap();
        let address = server.address().unwrap();
        let (aborts, mut orders) = mpsc::unbounded_channel::<oneshot::Sender<()>>();
        tokio::spawn(async move {
            while let Some(done) = tokio::select! {
                biased;
                order = orders.recv() => order,
                never = server.serve() => match never {},
            } {
                server.abort_connections();
                done.send(()).unwrap();
            }
        });
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { home, address, commands, users, client, aborts, cgroup, _folder: folder }
    }

    pub async fn abort_connections(&self) {
        let (done, aborted) = oneshot::channel();
        self.aborts.send(done).unwrap();
        aborted.await.unwrap();
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("http://{}{path}", self.address))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("http://{}{path}", self.address))
    }

    pub async fn call(&self, procedure: &str, message: Value) -> Result<Value, RpcError> {
        let response = self.post(procedure).json(&message).send().await.unwrap();
        if response.status().is_success() {
            Ok(response.json().await.unwrap())
        } else {
            Err(response.json().await.unwrap())
        }
    }

    /// Each line of the log as `stream text`.
    pub async fn log(&self) -> Vec<String> {
        let body = self.get("/logs").send().await.unwrap().text().await.unwrap();
        let lines = body.lines().map(|line| serde_json::from_str::<Line>(line).unwrap());
        lines.map(|line| format!("{:?} {}", line.stream, line.text)).collect()
    }

    pub async fn spawn(&self, script: &str) -> Stream {
        Stream::open(self.post(envd::START_PATH), &[script_request(script)]).await
    }

    pub async fn run(&self, script: &str) -> Outcome {
        self.spawn(script).await.finish().await.unwrap()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let cgroup = self.cgroup.path();
        fs::write(cgroup.join("cgroup.kill"), "1").unwrap();
        while fs::read_to_string(cgroup.join("cgroup.events")).unwrap().contains("populated 1") {
            std::thread::yield_now();
        }
        for child in fs::read_dir(cgroup).unwrap().flatten().filter(|child| child.path().is_dir()) {
            fs::remove_dir(child.path()).unwrap();
        }
        fs::remove_dir(cgroup).unwrap();
    }
}

fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mount =
        mounts.lines().find(|line| line.contains(" cgroup2 ")).expect("cgroup v2 is mounted");
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
    Path::new(mount.split(' ').nth(1).unwrap()).join(own)
}

/// The shell is not a login shell, so that the host's profile has no say.
pub fn script_request(script: &str) -> StartRequest {
    let args = vec!["-c".into(), script.into()];
    StartRequest {
        process: ProcessConfig { args, ..ProcessConfig::shell("") },
        ..Default::default()
    }
}

pub struct Stream {
    pub response: reqwest::Response,
    decoder: FrameDecoder,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
    pub exit: Exit,
}

impl Stream {
    pub async fn open(request: RequestBuilder, messages: &[impl Serialize]) -> Self {
        let frames: Vec<_> = messages.iter().map(|message| envd::frame(message).unwrap()).collect();
        let response = request.body(frames.concat()).send().await.unwrap();
        Self { response, decoder: FrameDecoder::default() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, RpcError> {
        loop {
            match self.decoder.pop().unwrap() {
                Some(Frame::Message(message)) => return Ok(Some(message)),
                Some(Frame::End(end)) => return end.error.map_or(Ok(None), Err),
                None => self.decoder.push(&self.response.chunk().await.unwrap().unwrap()),
            }
        }
    }

    pub async fn event(&mut self) -> ProcessEvent {
        self.next::<ProcessResponse>().await.unwrap().unwrap().event
    }

    pub async fn pid(&mut self) -> u32 {
        let ProcessEvent::Start { pid } = self.event().await else { panic!("not a start event") };
        pid
    }

    pub async fn line(&mut self) -> String {
        let ProcessEvent::Data(Output::Stdout(line)) = self.event().await else {
            panic!("not stdout")
        };
        str::from_utf8(&line.0).unwrap().trim().into()
    }

    pub async fn finish(mut self) -> Result<Outcome, RpcError> {
        let mut outcome = Outcome::default();
        while let Some(ProcessResponse { event }) = self.next().await? {
            match event {
                ProcessEvent::Data(Output::Stdout(text) | Output::Pty(text)) => {
                    outcome.stdout += str::from_utf8(&text.0).unwrap();
                }
                ProcessEvent::Data(Output::Stderr(text)) => {
                    outcome.stderr += str::from_utf8(&text.0).unwrap();
                }
                ProcessEvent::End(exit) => outcome.exit = exit,
                ProcessEvent::Start { .. } | ProcessEvent::Keepalive {} => {}
            }
        }
        Ok(outcome)
    }
}
