//! The steps of a template's build. All that one leaves for the next is on the disk, so a build can
//! go on from any step's snapshot.

mod archive;
mod image;
mod root;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use archive::{OldFolders, Placement};
use forkyard_agent_protocol::build::{GuestState, Step};
use forkyard_agent_protocol::envd::{DEFAULT_USER, ProcessConfig, RpcError, StartRequest};
use forkyard_agent_protocol::variables;
use procfs_core::{FromRead, Meminfo};
use root::Root;

use crate::boot;
use crate::command::{Commands, PATH, check_template_variables};
use crate::defaults::Defaults;
use crate::files::{run_blocking, tree};
use crate::startup::{Echo, Startup, failed, follow};
use crate::users::{User, Users};

const READY_WITHIN: Duration = Duration::from_secs(600);
/// The limit on the names and values of all variables after an `ENV`, or of all arguments after an
/// `ARG`.
const MAX_ENV_BYTES: usize = 128 << 10;

pub struct Builder {
    pub users: Users,
    pub commands: Commands,
    pub startup: Startup,
    pub as_root: bool,
    pub proxies: BTreeMap<String, String>,
    pub echo: Echo,
}

impl Builder {
    pub async fn run_step(
        self,
        step: Step,
        archive: impl Read + Send + 'static,
    ) -> Result<GuestState, RpcError> {
        static FREE_AT_FIRST: OnceLock<u64> = OnceLock::new();
        let free_memory = || Meminfo::from_file("/proc/meminfo").map_or(0, |it| it.mem_free);
        let free_at_first = *FREE_AT_FIRST.get_or_init(free_memory);

        let mut defaults = Defaults::clone(&self.commands.defaults());
        if defaults.version == 0 {
            boot::put_run_on_disk().map_err(failed)?;
            defaults.version = Defaults::VERSION;
        }
        self.apply_step(step, &mut defaults, archive).await?;
        defaults
            .save()
            .map_err(|error| failed(format_args!("cannot write to /etc/forkyard: {error}")))?;
        run_blocking(rustix::fs::sync).await;

        let disk = rustix::fs::statvfs("/").map_err(failed)?;
        let state = GuestState {
            free_disk_mib: (disk.f_bavail * disk.f_frsize) >> 20,
            used_memory_mib: free_at_first.saturating_sub(free_memory()) >> 20,
            serves: defaults.start.is_some(),
            needs_boot: defaults.init().is_some() && rustix::process::getpid().is_init(),
        };
        self.commands.set_defaults(defaults);
        Ok(state)
    }

    async fn apply_step(
        &self,
        step: Step,
        defaults: &mut Defaults,
        archive: impl Read + Send + 'static,
    ) -> Result<(), RpcError> {
        match step {
            Step::Describe => {}
            Step::Wipe => {
                *defaults = Defaults { version: Defaults::VERSION, ..Defaults::default() };
                run_blocking(image::wipe).await.map_err(failed)?;
            }
            Step::Layer => unpack(archive, Placement::Layer).await?,
            Step::Adopt(config) => {
                let variables = config.env.iter().flatten().filter_map(|it| it.split_once('='));
                defaults.env =
                    variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
                check_template_variables(&defaults.env).map_err(failed)?;
                defaults.from_image = true;
                defaults.instructions = config.instructions;
                if self.as_root {
                    defaults.user = config.user.filter(|it| !it.is_empty());
                    defaults.workdir = config.working_dir.filter(|it| !it.is_empty());
                }
                image::adopt(&self.users).map_err(failed)?;
                defaults.workdir.iter().try_for_each(std::fs::create_dir_all).map_err(failed)?;
            }
            // As in BuildKit, the later of an argument and a variable of one name wins.
            Step::Env(pairs) => {
                defaults.env = self.with_variables(&defaults.env, pairs.clone(), defaults)?;
                defaults.arguments.retain(|name, _| pairs.iter().all(|(set, _)| set != name));
            }
            Step::Arg(pairs) => {
                defaults.arguments = self.with_variables(&defaults.arguments, pairs, defaults)?
            }
            Step::User(name) => {
                let name = self.expand(&name, defaults)?;
                // A Dockerfile may name a user first and make it afterwards; E2B's builds make it.
                if !self.as_root
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
                {
                    image::ensure_account(&self.users, &name).map_err(failed)?;
                }
                defaults.user = Some(name);
            }
            Step::Workdir(path) => {
                let path = self.resolve_path(&path, defaults)?;
                let user = self.user(None, defaults)?;
                if !path.is_dir() {
                    tree::make_folder(&path, &user)?;
                }
                defaults.workdir = Some(path.to_string_lossy().into_owned());
            }
            Step::Run { arguments, user } => self.run(arguments, user, defaults).await?,
            Step::Copy { source, destination, owner, mode } => {
                let owner = owner.map(|owner| self.owner(&owner, defaults));
                let by_default = || self.user(self.as_root.then_some("root"), defaults);
                let User { uid, gid, .. } = owner.unwrap_or_else(by_default)?;
                let to = self.resolve_path(&destination, defaults)?;
                let into = destination.ends_with(['/', '.']) || to.is_dir();
                let old = if self.as_root { OldFolders::Overwrite } else { OldFolders::Keep };
                unpack(archive, Placement::copy(&source, to, into, (uid, gid), mode, old)).await?;
            }
            Step::Unpack { destination, owner } => {
                let owner = owner.map(|owner| self.owner(&owner, defaults)).transpose()?;
                let to = self.resolve_path(&destination, defaults)?;
                unpack(archive, Placement::Under { to, owner: owner.map(|it| (it.uid, it.gid)) })
                    .await?
            }
            Step::Finish { start, ready, instructions } => {
                if let Some(instructions) = instructions {
                    defaults.instructions = instructions;
                }
                if defaults.from_image {
                    image::adopt(&self.users).map_err(failed)?;
                }
                image::ensure_account(&self.users, DEFAULT_USER).map_err(failed)?;
                let user = self.user(None, defaults)?;
                if start.is_some() || (ready.is_some() && defaults.start.is_none()) {
                    let name = defaults.user.clone().unwrap_or(user.name.clone());
                    let folder = self.resolve_path(".", defaults)?.to_string_lossy().into_owned();
                    let start = start.filter(|it| !it.is_empty());
                    defaults.start = start;
                    defaults.ready = None;
                    defaults.start_as = (Some(name), Some(folder));
                }
                defaults.ready = ready.or(defaults.ready.take());
                defaults.arguments = BTreeMap::new();
                defaults.armed = false;
            }
            Step::Arm => defaults.armed = true,
            Step::Launch => self.startup.run(READY_WITHIN, &self.echo).await?,
        }
        Ok(())
    }

    async fn run(
        &self,
        mut args: Vec<String>,
        user: Option<String>,
        defaults: &Defaults,
    ) -> Result<(), RpcError> {
        let user = self.user(user.as_deref(), defaults)?;
        let cmd = args.drain(..args.len().min(1)).next().unwrap_or_default();
        let mut envs = defaults.arguments.clone();
        envs.extend(self.proxies.clone());
        let cwd = defaults.workdir.clone().or(self.as_root.then(|| "/".into()));
        let request = StartRequest {
            process: ProcessConfig { cmd, args, envs, cwd },
            stdin: Some(false),
            ..StartRequest::default()
        };
        let (pid, events) =
            self.commands.start(request, &user, &self.users.read().groups_of(&user), None)?;
        let command = self.commands.find(&forkyard_agent_protocol::envd::Selector::Pid(pid))?;
        let exit = follow(events, &self.echo).await;
        // A process left in the background would be there after this step, but not after the same
        // step from the cache.
        command.kill_remaining().await;
        exit?.error.map_or(Ok(()), |why| Err(failed(why)))
    }

    fn user(&self, named: Option<&str>, defaults: &Defaults) -> Result<User, RpcError> {
        let name = named.or(defaults.user.as_deref()).unwrap_or(if self.as_root {
            "root"
        } else {
            DEFAULT_USER
        });
        // The default user is not made before it is needed, since a step may make an account of
        // that name or id.
        if name.split(':').next() == Some(DEFAULT_USER) {
            image::ensure_account(&self.users, DEFAULT_USER).map_err(failed)?;
        }
        self.users.read().user(name)
    }

    /// Finds the owner that a step names. A number alone stands for the group too.
    fn owner(&self, owner: &str, defaults: &Defaults) -> Result<User, RpcError> {
        let owner = self.expand(owner, defaults)?;
        let user = self.user(Some(&owner), defaults)?;
        Ok(User { gid: owner.parse().unwrap_or(user.gid), ..user })
    }

    /// Resolves a step's path, from the folder that the steps work in.
    fn resolve_path(&self, path: &str, defaults: &Defaults) -> Result<PathBuf, RpcError> {
        let path = self.expand(path, defaults)?;
        let whole = match &defaults.workdir {
            _ if path.starts_with('/') => path.into(),
            Some(workdir) if !path.starts_with('~') => Path::new(workdir).join(path),
            None if self.as_root => Path::new("/").join(path),
            _ => self.user(None, defaults)?.resolve(&path),
        };
        Ok(root::lexical(&whole))
    }

    fn expand(&self, text: &str, defaults: &Defaults) -> Result<String, RpcError> {
        let value = |name: &str| {
            let builtin = || match name {
                "PATH" => Some(PATH.to_owned()),
                "HOME" if !self.as_root => {
                    Some(self.user(None, defaults).ok()?.home.to_string_lossy().into_owned())
                }
                _ => None,
            };
            defaults.arguments.get(name).or(defaults.env.get(name)).cloned().or_else(builtin)
        };
        variables::expand(text, &value)
            .map_err(|error| failed(format_args!("in {text:?}: {error}")))
    }

    fn with_variables(
        &self,
        old: &BTreeMap<String, String>,
        pairs: Vec<(String, String)>,
        defaults: &Defaults,
    ) -> Result<BTreeMap<String, String>, RpcError> {
        let mut new = old.clone();
        for (name, value) in pairs {
            new.insert(name, self.expand(&value, defaults)?);
        }
        if new.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_ENV_BYTES {
            return Err(failed(format_args!("the variables come to over {MAX_ENV_BYTES} bytes")));
        }
        check_template_variables(&new).map_err(failed)?;
        Ok(new)
    }
}

async fn unpack(
    mut archive: impl Read + Send + 'static,
    placement: Placement,
) -> Result<(), RpcError> {
    run_blocking(move || {
        let unpacked =
            Root::of_the_disk().and_then(|root| archive::unpack(&root, &mut archive, &placement));
        // A failure's cause would otherwise be lost behind a broken connection. An archive that is
        // cut short just after an entry is found out here too.
        let drained = io::copy(&mut archive, &mut io::sink());
        unpacked.and(drained.map(drop)).map_err(failed)
    })
    .await
}
