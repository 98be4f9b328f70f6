//! Three real control nodes, each a process on loopback with the default settings.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use forkyard_rpc::control::control_client::ControlClient;
use forkyard_rpc::{Leader, node_channel};
use forkyard_tls::{Authority, DEFAULT_VALIDITY, Expected};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Controls {
    pub addresses: Vec<String>,
    authority: Authority,
    binary: PathBuf,
    dir: PathBuf,
    nodes: Vec<Child>,
}

pub fn free_addresses(count: usize) -> Result<Vec<String>> {
    let bind = |_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let listeners = (0..count).map(bind).collect::<Result<Vec<_>, _>>()?;
    listeners.iter().map(|listener| Ok(listener.local_addr()?.to_string())).collect()
}

/// Starts a process that writes to `log`. The process is killed when its `Child` is dropped.
pub fn spawn(command: &mut Command, log: &Path) -> Result<Child> {
    let log = File::options().create(true).append(true).open(log)?;
    let child = command.stdout(log.try_clone()?).stderr(log).kill_on_drop(true).spawn();
    child.with_context(|| format!("cannot run {}", command.as_std().get_program().display()))
}

pub async fn eventually<T>(what: &str, attempt: impl AsyncFn() -> Option<T>) -> Result<T> {
    let waiting = async {
        loop {
            match attempt().await {
                Some(value) => return value,
                None => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    timeout(TIMEOUT, waiting).await.with_context(|| format!("gave up waiting for {what}"))
}

impl Controls {
    pub fn start(binary: &Path, dir: &Path) -> Result<Self> {
        let addresses = free_addresses(3)?;
        let peer = |(id, address)| format!("{{ id = {id}, address = '{address}' }}");
        let peers = (1..).zip(&addresses).map(peer).collect::<Vec<_>>().join(", ");
        let authority = Authority::create_or_open(&dir.join("certs"))?;
        authority.add(&"control".parse()?, DEFAULT_VALIDITY)?;
        let mut controls = Self {
            addresses,
            authority,
            binary: binary.to_owned(),
            dir: dir.to_owned(),
            nodes: Vec::new(),
        };
        for (node, listen) in controls.addresses.iter().enumerate() {
            let config = format!(
                "id = {id}\ndir = 'control-{id}'\nlisten = '{listen}'\n\
                 node_certificate = 'certs/control.pem'\n\
                 metrics_listen = '127.0.0.1:0'\npeers = [{peers}]\n",
                id = node + 1
            );
            fs::write(controls.file(node, "toml"), config)?;
            controls.nodes.push(controls.launch(node)?);
        }
        Ok(controls)
    }

    fn file(&self, node: usize, extension: &str) -> PathBuf {
        self.dir.join(format!("control-{}.{extension}", node + 1))
    }

    fn launch(&self, node: usize) -> Result<Child> {
        let mut command = Command::new(&self.binary);
        command.args(["control", "--config"]).arg(self.file(node, "toml"));
        spawn(&mut command, &self.file(node, "log"))
    }

    pub async fn kill(&mut self, node: usize) -> Result<()> {
        Ok(self.nodes[node].kill().await?)
    }

    pub fn restart(&mut self, node: usize) -> Result<()> {
        self.nodes[node] = self.launch(node)?;
        Ok(())
    }

    pub fn direct(&self, node: usize) -> Result<ControlClient<Channel>> {
        let credentials = self.authority.credentials(&"gateway".parse()?)?;
        Ok(ControlClient::new(node_channel(
            &self.addresses[node],
            &credentials,
            Expected::CONTROL,
        )?))
    }

    /// A client with the certificate of `node`.
    pub fn client(&self, node: &str) -> Result<Leader> {
        Ok(Leader::new(&self.addresses, &self.authority.credentials(&node.parse()?)?)?)
    }

    pub async fn leader(&self) -> Result<usize> {
        eventually("a leader", async || {
            for node in 0..self.nodes.len() {
                if self.direct(node).ok()?.region(()).await.is_ok_and(|it| it.get_ref().is_ok()) {
                    return Some(node);
                }
            }
            None
        })
        .await
    }

    pub fn resident_bytes(&self, node: usize) -> Result<u64> {
        Ok(self.field(node, "statm", 1)? * 4096)
    }

    pub fn processor_time(&self, node: usize) -> Result<Duration> {
        // These fields are the user and the system time, in ticks of 10 ms.
        Ok(Duration::from_millis(
            (self.field(node, "stat", 13)? + self.field(node, "stat", 14)?) * 10,
        ))
    }

    fn field(&self, node: usize, file: &str, index: usize) -> Result<u64> {
        let pid = self.nodes[node].id().context("the node has ended")?;
        let line = fs::read_to_string(format!("/proc/{pid}/{file}"))?;
        Ok(line.split(' ').nth(index).context("the line is too short")?.parse()?)
    }
}
