//! Drives Firecracker over its HTTP socket, with its state passing through files in its root.
//!
//! Firecracker can write to that root and is not trusted, so each file is opened with no link
//! followed, and its size is bounded.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use bytes::Bytes;
use forkyard_sys::mapping::{CHANGES_FILE, MEMORY_FILE};
use http::{Method, Request};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use rustix::fs::{AtFlags, Mode, OFlags, fchmod, openat, unlinkat};
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::machine::Machine;
use super::vcpus;
use crate::{Error, MAX_STATE_BYTES, ProcessId, refused};

/// These paths are relative to Firecracker's root, which is its working directory.
pub const SOCKET: &str = "firecracker-api.sock";
pub const MEMORY_SOCKET: &str = "memory.sock";
pub const FILES: &str = "files";
pub const KERNEL: &str = "kernel";
pub const INITRD: &str = "initrd";
const STATE: &str = "devices";

const MAX_ANSWER_BYTES: usize = 16 << 10;
const POLL_EVERY: Duration = Duration::from_millis(2);

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Api {
    root: File,
    /// The machine to boot. The boot waits for the first resume, since only by then does the pager
    /// let Firecracker open its disk.
    pub to_boot: Option<Machine>,
}

impl Api {
    pub fn in_jail(root: File) -> Self {
        Self { root, to_boot: None }
    }

    /// Waits until Firecracker answers. The root is opened anew each time, because the process has
    /// another one until the jailer is done.
    pub async fn once_listening(id: ProcessId) -> Self {
        loop {
            if let Ok(api) = File::open(format!("/proc/{}/root", id.pid)).map(Self::in_jail)
                && api.is_running().await.is_ok()
            {
                return api;
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    async fn boot(&self, machine: &Machine) -> Result<(), Error> {
        let start = ("/actions", json!({"action_type": "InstanceStart"}));
        for (path, part) in machine.parts().into_iter().chain([start]) {
            self.call(Method::PUT, path, part).await.map_err(refused("boot"))?;
        }
        Ok(())
    }

    /// Firecracker answers one call at a time, so an earlier worker's last call is over when this
    /// returns.
    pub async fn is_running(&self) -> Result<bool, Error> {
        let instance = self.call(Method::GET, "/", Value::Null).await;
        Ok(instance.map_err(refused("say what it is doing"))?["state"] == "Running")
    }

    pub async fn load(&self, state: &[u8], as_file: bool) -> Result<(), Error> {
        let memory = match as_file {
            true => {
                json!({"backend_type": "File", "backend_path": format!("{FILES}/{MEMORY_FILE}")})
            }
            false => json!({"backend_type": "Uffd", "backend_path": MEMORY_SOCKET}),
        };
        let load = async {
            let mut file = self.open(STATE, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            fchmod(&file, Mode::from(0o444))?;
            file.write_all(state)?;
            let load =
                json!({"snapshot_path": STATE, "mem_backend": memory, "track_dirty_pages": true});
            self.call(Method::PUT, "/snapshot/load", load).await?;
            Ok::<_, Failure>(unlinkat(&self.root, STATE, AtFlags::empty())?)
        };
        load.await.map_err(refused("load the state of its devices"))
    }

    pub async fn resume(&mut self) -> Result<(), Error> {
        if let Some(machine) = self.to_boot.take() {
            return self.boot(&machine).await;
        }
        let resumed = self.call(Method::PATCH, "/vm", json!({"state": "Resumed"})).await;
        resumed.map(drop).map_err(refused("resume"))
    }

    pub async fn pause(&self, pid: u32) -> Result<(), Error> {
        vcpus::none_waits_for_a_page(format!("/proc/{pid}").as_ref()).await;
        let paused = self.call(Method::PATCH, "/vm", json!({"state": "Paused"})).await;
        paused.map(drop).map_err(refused("stop"))
    }

    /// Changes that the pager has not taken are added to, so a capture that fails loses none.
    pub async fn save(&self) -> Result<Vec<u8>, Error> {
        let save = async {
            let diff = json!({
                "snapshot_type": "Diff", "snapshot_path": STATE, "mem_file_path": CHANGES_FILE,
            });
            self.call(Method::PUT, "/snapshot/create", diff).await?;
            let file = self.open(STATE, OFlags::RDONLY)?;
            let mut state = Vec::new();
            if !file.metadata()?.is_file() {
                return Err("it is not a file".into());
            }
            match file.take(MAX_STATE_BYTES).read_to_end(&mut state)? as u64 {
                MAX_STATE_BYTES => Err(Failure::from("it is too large")),
                _ => Ok(state),
            }
        };
        save.await.map_err(refused("save the state of its devices"))
    }

    fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(openat(&self.root, name, flags, Mode::empty())?.into())
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Result<Value, Failure> {
        let socket = self.open(SOCKET, OFlags::PATH)?;
        let socket = UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let request = Request::builder().method(method).uri(path).body(Full::new(body))?;
        let exchange = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await?.to_bytes();
            let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
            match head.status.is_success() {
                true => Ok(answer),
                false => Err(answer["fault_message"].to_string().into()),
            }
        };
        tokio::join!(exchange, connection).0
    }
}
