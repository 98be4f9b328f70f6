//! Answering the handshake: what makes a restored guest its own machine.

mod trust;

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use forkyard_guest::build::IN_A_BUILD;
use forkyard_guest::handshake::{Identity, Reply, Request, VERSION};
use forkyard_guest::logs::Stream;
use rustix::time::{ClockId, Timespec};
use trust::Trust;

use crate::command::Commands;
use crate::failure::{Doing, Failure};
use crate::hooks::Hooks;
use crate::server::Server;
use crate::startup::Startup;
use crate::volumes::Volumes;

/// With the hooks' time, it is within what a worker gives the handshake.
const READY_WITHIN: Duration = Duration::from_secs(120);
const FIRST_NAME: &str = "sandbox";
const NANOS_PER_SECOND: u64 = 1_000_000_000;

pub struct Machine {
    random: File,
    commands: Commands,
    hooks: Hooks,
    startup: Startup,
    trust: Trust,
    volumes: Volumes,
    sandbox_id: String,
}

impl Machine {
    pub fn prepare(commands: Commands, hooks: Hooks, startup: Startup) -> Result<Self, Failure> {
        let random = File::open("/dev/urandom").doing("open /dev/urandom")?;
        take_name(FIRST_NAME)?;
        Ok(Self {
            random,
            commands,
            hooks,
            startup,
            volumes: Volumes::default(),
            trust: Trust::under("/".as_ref()),
            sandbox_id: String::new(),
        })
    }

    pub async fn answer(&mut self, line: &[u8], server: &mut Server) -> Reply {
        let (nonce, error) = match parse(line) {
            Ok(request) => {
                (request.nonce, self.obey(request, server).await.err().map(|e| e.to_string()))
            }
            Err(_) => (0, Some(format!("{} bytes do not hold a request", line.len()))),
        };
        Reply { version: VERSION, nonce, error }
    }

    async fn obey(&mut self, request: Request, server: &mut Server) -> Result<(), Failure> {
        let now = Timespec {
            tv_sec: (request.unix_nanos / NANOS_PER_SECOND) as _,
            tv_nsec: (request.unix_nanos % NANOS_PER_SECOND) as _,
        };
        rustix::time::clock_settime(ClockId::Realtime, now).doing("set the clock")?;
        if request.flush {
            rustix::fs::sync();
        }
        let Some(Identity { sandbox_id, template, entropy, mut env, authority, mounts }) =
            request.identity
        else {
            return Ok(());
        };
        forkyard_sys::guest::reseed(&self.random, entropy).doing("reseed the kernel")?;
        take_name(&sandbox_id)?;
        if self.commands.defaults().from_image {
            _ = list_in_hosts(&sandbox_id);
        }
        if std::mem::replace(&mut self.sandbox_id, sandbox_id.clone()) != sandbox_id {
            self.commands.log().clear();
        }
        if let Some(authority) = authority {
            self.trust.add(&authority, &mut env);
        }
        env.insert("E2B_SANDBOX".into(), "true".into());
        env.insert("E2B_SANDBOX_ID".into(), sandbox_id);
        env.insert("E2B_TEMPLATE_ID".into(), template);
        let is_in_a_build = env.remove(IN_A_BUILD).is_some();
        self.commands.set_variables(env);
        server.abort_connections();
        self.volumes.set(mounts)?;
        // Like a hook, it cannot fail the run.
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

/// `base` resolves the hostname through `nss-myhostname`, so no file has to change.
fn take_name(name: &str) -> Result<(), Failure> {
    rustix::system::sethostname(name.as_bytes()).doing("set the hostname")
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
