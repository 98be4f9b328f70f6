//! The guest's process 1: it boots the machine, takes each new identity from the host, and serves
//! commands and files.
//!
//! Being process 1 is what protects it: neither the OOM killer nor a command's `kill` can end it,
//! and commands inherit none of that. It runs on one thread, with a few more for file I/O. Its only
//! timer while idle is that of the thread in `reclaim`.

mod api;
mod boot;
mod build;
mod command;
mod defaults;
mod files;
mod handshake;
mod hooks;
mod identity;
mod log;
mod reclaim;
mod server;
mod startup;
mod usage;
mod users;
mod volumes;

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use forkyard_agent_protocol::link;
use forkyard_sys::{IoContext, SystemError};

pub use api::Api;
pub use boot::is_under_init;
pub use command::{Cgroups, Commands};
pub use hooks::Hooks;
pub use server::Server;
pub use users::Users;

use defaults::Defaults;
use handshake::HostChannel;
use identity::Machine;

const HOOKS: &str = "/etc/forkyard/after-fork.d";
const HOOKS_TIME_LIMIT: Duration = Duration::from_secs(30);

const FILE_THREADS: usize = 8;
/// An idle thread lives longer than any guest lives, so that no timer wakes an idle one to end a
/// thread.
const FILE_THREAD_LIFE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub fn run() -> Result<Infallible, SystemError> {
    let defaults = match is_under_init() {
        true => Defaults::under("/".as_ref()),
        false => {
            boot::mount_root().and_then(|defaults| boot::bring_up_network().map(|()| defaults))?
        }
    };
    let cgroups = boot::limit_resources()?;
    if let Some(init) = defaults.init().filter(|_| defaults.armed && !is_under_init()) {
        return boot::exec_init(init);
    }
    if !is_under_init() {
        // The agent needs a cgroup so that the files which it transfers can leave the cache.
        boot::move_to(boot::AGENT_CGROUP, std::process::id()).context("give the agent a cgroup")?;
    }
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(FILE_THREADS)
        .thread_keep_alive(FILE_THREAD_LIFE)
        .build()
        .context("start the runtime")?
        .block_on(serve(cgroups, defaults))
}

async fn serve(cgroups: Cgroups, defaults: Defaults) -> Result<Infallible, SystemError> {
    let commands = Commands::new(cgroups).context("listen for SIGCHLD")?;
    commands.set_defaults(defaults);
    let users = Users::in_folder("/etc");
    let api = Api::new(users.clone(), commands.clone());
    let startup = api.startup.clone();
    let hooks = Hooks {
        folder: HOOKS.into(),
        time_limit: HOOKS_TIME_LIMIT,
        users,
        commands: commands.clone(),
    };
    let server = Server::bind((Ipv4Addr::UNSPECIFIED, link::AGENT_PORT).into(), api)
        .context("listen for commands")?;
    let machine = Machine::prepare(commands, hooks, startup)?;
    machine.serve(HostChannel::open()?, server).await
}
