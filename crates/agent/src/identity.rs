//! Answering the handshake: what makes a restored guest its own machine.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use forkyard_guest::handshake::{Identity, Reply, Request, VERSION};
use rustix::time::{ClockId, Timespec};

use crate::command::Commands;
use crate::failure::{Doing, Failure};
use crate::server::Server;

const HOSTS: &str = "/etc/hosts";
/// Mounted over [`HOSTS`], so that taking a name writes nothing to the disk.
const HOSTS_IN_MEMORY: &str = "/run/hosts";
const OWN_LINE_MARK: &str = "# this sandbox";
const FIRST_NAME: &str = "sandbox";
const NANOS_PER_SECOND: u64 = 1_000_000_000;

pub struct Machine {
    random: File,
    hosts: File,
    commands: Commands,
}

impl Machine {
    pub fn prepare(commands: Commands) -> Result<Self, Failure> {
        let random = File::open("/dev/urandom").doing("open /dev/urandom")?;
        let hosts = move_hosts_to_memory().doing(format_args!("mount over {HOSTS}"))?;
        let machine = Self { random, hosts, commands };
        machine.take_name(FIRST_NAME)?;
        Ok(machine)
    }

    pub async fn answer(&self, line: &[u8], server: &mut Server) -> Reply {
        let (nonce, error) = match parse(line) {
            Ok(request) => {
                (request.nonce, self.obey(request, server).await.err().map(|e| e.to_string()))
            }
            Err(_) => (0, Some(format!("{} bytes do not hold a request", line.len()))),
        };
        Reply { version: VERSION, nonce, error }
    }

    async fn obey(&self, request: Request, server: &mut Server) -> Result<(), Failure> {
        let now = Timespec {
            tv_sec: (request.unix_nanos / NANOS_PER_SECOND) as _,
            tv_nsec: (request.unix_nanos % NANOS_PER_SECOND) as _,
        };
        rustix::time::clock_settime(ClockId::Realtime, now).doing("set the clock")?;
        let Some(Identity { sandbox_id, template, entropy, mut env }) = request.identity else {
            return Ok(());
        };
        forkyard_sys::guest::reseed(&self.random, entropy).doing("reseed the kernel")?;
        self.take_name(&sandbox_id)?;
        env.insert("E2B_SANDBOX".into(), "true".into());
        env.insert("E2B_SANDBOX_ID".into(), sandbox_id);
        env.insert("E2B_TEMPLATE_ID".into(), template);
        self.commands.set_variables(env);
        server.abort_connections().await;
        Ok(())
    }

    fn take_name(&self, name: &str) -> Result<(), Failure> {
        rustix::system::sethostname(name.as_bytes()).doing("set the hostname")?;
        // A user who has filled or spoiled the file gets a warning from sudo, not a failed fork.
        if let Err(error) = self.list_in_hosts(name) {
            eprintln!("forkyard-agent: cannot add {name} to {HOSTS}: {error}");
        }
        Ok(())
    }

    fn list_in_hosts(&self, name: &str) -> io::Result<()> {
        let hosts = with_own_name(&fs::read_to_string(HOSTS_IN_MEMORY)?, name);
        // Not truncated first, since a running program may be reading it.
        self.hosts.write_all_at(hosts.as_bytes(), 0)?;
        self.hosts.set_len(hosts.len() as u64)
    }
}

fn move_hosts_to_memory() -> io::Result<File> {
    if fs::metadata(HOSTS).map_or(true, |hosts| hosts.len() == 0) {
        fs::write(HOSTS, "127.0.0.1 localhost\n::1 localhost\n")?;
    }
    fs::copy(HOSTS, HOSTS_IN_MEMORY)?;
    rustix::mount::mount_bind(HOSTS_IN_MEMORY, HOSTS)?;
    File::options().write(true).open(HOSTS_IN_MEMORY)
}

fn with_own_name(hosts: &str, name: &str) -> String {
    let own = format!("127.0.1.1 {name} {OWN_LINE_MARK}");
    let others = hosts.lines().filter(|line| !line.ends_with(OWN_LINE_MARK));
    others.chain([own.as_str()]).flat_map(|line| [line, "\n"]).collect()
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
    fn a_new_name_replaces_the_parents_and_keeps_the_users_lines() {
        let parent = with_own_name("127.0.0.1 localhost", "parent") + "10.0.0.1 db\n";
        assert_eq!(
            with_own_name(&parent, "child"),
            "127.0.0.1 localhost\n10.0.0.1 db\n127.0.1.1 child # this sandbox\n"
        );
    }

    #[test]
    fn half_a_request_does_not_spoil_the_next() {
        let whole = r#"{"version":1,"nonce":7,"unix_nanos":1,"identity":null}"#;
        for cut in 0..whole.len() {
            assert_eq!(parse(format!("{}{whole}\n", &whole[..cut]).as_bytes()).unwrap().nonce, 7);
        }
        assert!(parse(b"{}\n").is_err());
    }
}
