//! Answering the handshake: what makes a restored guest its own machine.
//!
//! Before a capture the host has the guest frozen, so it is frozen in every snapshot. The next
//! request thaws it: in the parent after its clock is set, and in a child after it has its
//! identity. Meanwhile the agent does nothing else. It could not start a command, and it must not
//! act on a request that was meant for the parent.

mod connections;
mod freezer;
mod trust;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io;
use std::time::Duration;

use forkyard_agent_protocol::build::IN_A_BUILD;
use forkyard_agent_protocol::handshake::{Identity, Reply, Request};
use forkyard_agent_protocol::logs::Stream;
use forkyard_sys::{IoContext, SystemError};
use freezer::FrozenCgroups;
use futures::future::OptionFuture;
use rustix::time::{ClockId, Timespec};
use tokio::sync::oneshot;
use trust::TrustStore;

use crate::command::Commands;
use crate::handshake::HostChannel;
use crate::hooks::Hooks;
use crate::reclaim::Reclaimer;
use crate::server::Server;
use crate::startup::Startup;
use crate::volumes::Volumes;

/// How long the ready command has. With the hooks' time, this is within what a worker gives the
/// handshake.
const READY_WITHIN: Duration = Duration::from_secs(120);
/// A guest thaws itself after this many waits of this length, since its worker may have died. They
/// are counted so that a child which stalls for minutes on a slow store uses up only one.
const FROZEN_WAITS: u32 = 20;
const FROZEN_WAIT: Duration = Duration::from_millis(500);
const FIRST_HOSTNAME: &str = "sandbox";
const NANOS_PER_SECOND: u64 = 1_000_000_000;

pub struct Machine {
    random: File,
    commands: Commands,
    hooks: Hooks,
    startup: Startup,
    trust: TrustStore,
    volumes: Volumes,
    reclaimer: Reclaimer,
    sandbox_id: String,
    frozen: Option<FrozenCgroups>,
}

impl Machine {
    pub fn prepare(
        commands: Commands,
        hooks: Hooks,
        startup: Startup,
    ) -> Result<Self, SystemError> {
        let random = File::open("/dev/urandom").context("open /dev/urandom")?;
        set_hostname(FIRST_HOSTNAME)?;
        Ok(Self {
            random,
            commands,
            hooks,
            startup,
            volumes: Volumes::default(),
            reclaimer: Reclaimer::start().context("start to reclaim memory")?,
            trust: TrustStore::under("/".as_ref()),
            sandbox_id: String::new(),
            frozen: None,
        })
    }

    /// Answers the host, and between its requests accepts the server's connections.
    pub async fn serve(
        mut self,
        mut channel: HostChannel,
        mut server: Server,
    ) -> Result<Infallible, SystemError> {
        let mut flushing: Option<oneshot::Receiver<Reply>> = None;
        loop {
            let request = match self.wait_while_frozen(&mut channel).transpose() {
                Some(request) => request,
                None => tokio::select! {
                    biased;
                    request = channel.read_line() => request,
                    Some(Ok(reply)) = OptionFuture::from(flushing.as_mut()) => {
                        flushing = None;
                        channel.send(&reply).context("write the handshake port")?;
                        continue;
                    }
                    never = server.serve() => match never {},
                },
            };
            let request = request.context("read the handshake port")?;
            // The host asks one thing at a time, so it has given up on any flush.
            flushing = None;
            let reply = match parse(&request) {
                Ok(request) => {
                    let nonce = request.nonce;
                    let flush = request.flush.then(|| self.reclaimer.flush(request.release_memory));
                    let mut outcome = self.handle_request(request, &mut server).await;
                    if let Some(flush) = flush.filter(|_| outcome.is_ok()) {
                        outcome = flush_and_reply(flush, nonce).map(|reply| flushing = Some(reply));
                    }
                    Reply::to(nonce, outcome.err().map(|failure| format!("{failure:#}")))
                }
                Err(_) => {
                    Reply::to(0, Some(format!("{} bytes do not hold a request", request.len())))
                }
            };
            if flushing.is_none() {
                channel.send(&reply).context("write the handshake port")?;
            }
            self.reclaimer.exempt_inherited_cache();
        }
    }

    /// Blocks every task until a request arrives. Returns `None` once the guest is not frozen.
    fn wait_while_frozen(&mut self, channel: &mut HostChannel) -> io::Result<Option<Vec<u8>>> {
        if self.frozen.is_none() {
            return Ok(None);
        }
        for _ in 0..FROZEN_WAITS {
            if let Some(request) = channel.read_line_blocking(FROZEN_WAIT)? {
                return Ok(Some(request));
            }
        }
        // This guest may be a child, so it is reseeded. The kernel mixes in the processor's own
        // randomness or its cycle count.
        _ = forkyard_sys::guest::reseed(&self.random, Default::default());
        self.frozen = None;
        Ok(None)
    }

    async fn handle_request(
        &mut self,
        request: Request,
        server: &mut Server,
    ) -> Result<(), SystemError> {
        if request.freeze {
            if self.frozen.is_none() {
                self.frozen = Some(FrozenCgroups::all_others().context("freeze the processes")?);
            }
            return Ok(());
        }
        let now = Timespec {
            tv_sec: (request.unix_nanos / NANOS_PER_SECOND) as _,
            tv_nsec: (request.unix_nanos % NANOS_PER_SECOND) as _,
        };
        // The host's time is old by the length of its trip, which must not step a running guest back.
        if request.identity.is_some() || now > rustix::time::clock_gettime(ClockId::Realtime) {
            rustix::time::clock_settime(ClockId::Realtime, now).context("set the clock")?;
        }
        match request.identity {
            Some(identity) => self.apply_identity(identity, server).await?,
            None => self.frozen = None,
        }
        Ok(())
    }

    async fn apply_identity(
        &mut self,
        identity: Identity,
        server: &mut Server,
    ) -> Result<(), SystemError> {
        let Identity { sandbox_id, template, entropy, mut env, authority, mounts } = identity;
        forkyard_sys::guest::reseed(&self.random, entropy).context("reseed the kernel")?;
        set_hostname(&sandbox_id)?;
        server.abort_connections();
        if self.frozen.as_ref().is_none_or(FrozenCgroups::has_processes) {
            connections::reset_inherited();
        }
        // What follows touches files, which one of the frozen processes may be serving.
        self.frozen = None;
        if self.commands.defaults().from_image {
            _ = list_in_hosts(&sandbox_id);
        }
        let is_new_sandbox =
            std::mem::replace(&mut self.sandbox_id, sandbox_id.clone()) != sandbox_id;
        if is_new_sandbox {
            self.commands.log().clear();
        }
        if let Some(authority) = authority {
            self.trust.add(&authority, &mut env);
        }
        env.insert("E2B_SANDBOX".into(), "true".into());
        env.insert("E2B_SANDBOX_ID".into(), sandbox_id);
        env.insert("E2B_TEMPLATE_ID".into(), template);
        let is_in_a_build = env.remove(IN_A_BUILD).is_some();
        self.reclaimer.begin_run(is_new_sandbox, is_in_a_build);
        self.commands.set_variables(env);
        self.volumes.set(mounts)?;
        // Like a hook, the start command cannot fail the run.
        if self.startup.is_due()
            && !is_in_a_build
            && let Err(error) = self.startup.run(READY_WITHIN, &None).await
        {
            self.commands.log().note(0, Stream::End, &error.message);
        }
        self.hooks.run().await;
        Ok(())
    }
}

/// A flush may take long or never end, so it has a thread of its own.
fn flush_and_reply(
    flush: impl FnOnce() + Send + 'static,
    nonce: u64,
) -> Result<oneshot::Receiver<Reply>, SystemError> {
    let (flushed, reply) = oneshot::channel();
    let work = move || {
        flush();
        _ = flushed.send(Reply::to(nonce, None));
    };
    std::thread::Builder::new().spawn(work).context("start a flush")?;
    Ok(reply)
}

/// `base` resolves the hostname through `nss-myhostname`, so no file has to change.
fn set_hostname(name: &str) -> Result<(), SystemError> {
    rustix::system::sethostname(name.as_bytes()).context("set the hostname")
}

fn list_in_hosts(name: &str) -> io::Result<()> {
    const MARK: &str = " # this sandbox";
    let old = fs::read_to_string("/etc/hosts")?;
    let others: String =
        old.lines().filter(|line| !line.ends_with(MARK)).flat_map(|line| [line, "\n"]).collect();
    fs::write("/etc/hosts", format!("{others}127.0.1.1 {name}{MARK}\n"))
}

/// A host that died while writing leaves half a request in front of the next one.
fn parse(line: &[u8]) -> serde_json::Result<Request> {
    serde_json::from_slice(line).or_else(|error| {
        (1..line.len())
            .filter(|&start| line[start] == b'{')
            .find_map(|start| serde_json::from_slice(&line[start..]).ok())
            .ok_or(error)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_request_does_not_spoil_the_next() {
        let whole = r#"{"version":1,"nonce":7,"unix_nanos":1,"identity":null}"#;
        for cut in 0..whole.len() {
            assert_eq!(parse(format!("{}{whole}\n", &whole[..cut]).as_bytes()).unwrap().nonce, 7);
        }
        assert!(parse(b"{}\n").is_err());
    }
}
