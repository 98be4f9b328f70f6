//! Turning a start request into a process.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};

use forkyard_agent_protocol::envd::{
    Base64, Code, Output, ProcessConfig, PtySize, RpcError, StartRequest,
};
use forkyard_agent_protocol::logs::Stream;
use forkyard_sys::guest::Session;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Gid, Uid};
use rustix::pty::{self, OpenptFlags};

use super::cgroup::Cgroup;
use super::channel::Channel;
use super::environment::{check_argument, check_variable};
use super::reaper::{self, PendingExit};
use crate::defaults::Defaults;
use crate::users::User;

/// A login shell from an image overwrites its PATH, and takes it back from here.
pub const PATH_TO_KEEP: &str = "FORKYARD_PATH";
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A channel that a command writes to, and how its bytes are labelled for clients and in the log.
pub type Source = (Channel, fn(Base64) -> Output, Stream);

pub struct Launched {
    pub pid: u32,
    pub input: Option<Channel>,
    pub outputs: Vec<Source>,
    pub exit: PendingExit,
}

pub fn launch(
    request: &StartRequest,
    user: &User,
    groups: &[u32],
    defaults: &Defaults,
    variables: &BTreeMap<String, String>,
    cgroup: &Cgroup,
) -> Result<Launched, RpcError> {
    let config = &request.process;
    let cwd = match config.cwd.as_deref().filter(|cwd| !cwd.is_empty()) {
        Some(cwd) => user.resolve(cwd),
        None => [&defaults.workdir.clone().unwrap_or_default(), "~"]
            .map(|it| user.resolve(it))
            .into_iter()
            .find(|it| it.is_dir())
            .unwrap_or("/".into()),
    };
    if !cwd.is_dir() {
        let message = format!("cwd '{}' does not exist or is not a directory", cwd.display());
        return Err(RpcError::new(Code::InvalidArgument, message));
    }

    let mut command = program(config);
    command.current_dir(cwd).env_clear();
    command.env("PATH", PATH).env("HOME", &user.home).env("SHELL", &user.shell);
    command.env("USER", &user.name).env("LOGNAME", &user.name);
    let given: BTreeMap<_, _> = defaults.env.iter().chain(variables).chain(&config.envs).collect();
    given
        .iter()
        .try_for_each(|(name, value)| check_variable(name, value))
        .and_then(|()| config.args.iter().try_for_each(|argument| check_argument(argument)))
        .map_err(|why| RpcError::new(Code::InvalidArgument, why))?;
    command.envs(&given);
    if defaults.from_image {
        let path =
            [&config.envs, variables, &defaults.env].into_iter().find_map(|it| it.get("PATH"));
        let path = path.map_or(PATH, String::as_str);
        // This variable's longer name must not be what keeps a command from starting.
        if check_variable(PATH_TO_KEEP, path).is_ok() {
            command.env(PATH_TO_KEEP, path);
        }
    }

    let spawn = || {
        let (input, outputs) = match request.pty {
            Some(pty) => attach_terminal(&mut command, pty.size, user)?,
            None => attach_pipes(&mut command, request.stdin.unwrap_or(true), user)?,
        };
        let session = Session {
            cgroup_procs: cgroup.open_procs()?,
            terminal: request.pty.is_some(),
            uid: Uid::from_raw(user.uid),
            gid: Gid::from_raw(user.gid),
            groups: groups.iter().copied().map(Gid::from_raw).collect(),
        };
        session.apply_to(&mut command);
        let (pid, exit) = reaper::spawn(command)?;
        Ok(Launched { pid, input, outputs, exit })
    };
    spawn().map_err(|error: io::Error| {
        let code = match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::OutOfMemory => Code::ResourceExhausted,
            _ => Code::InvalidArgument,
        };
        let why = match error.kind() {
            ErrorKind::ArgumentListTooLong => {
                "its variables and arguments come to over 2 MiB".into()
            }
            _ => error.to_string(),
        };
        RpcError::new(code, format!("cannot start {:?}: {why}", config.cmd))
    })
}

/// The SDKs ask for bash, which an image may lack. With no shell at all, a line of plain words runs.
fn program(ProcessConfig { cmd, args, .. }: &ProcessConfig) -> Command {
    let shells = ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", "/busybox/sh"];
    let mut words = [std::slice::from_ref(cmd), args].concat();
    if cmd == shells[0] {
        match (shells.into_iter().find(|shell| Path::new(shell).exists()), &args[..]) {
            (Some(shell), _) => words[0] = shell.into(),
            (None, [.., flag, line]) if flag == "-c" => {
                words = shlex::split(line).filter(|it| !it.is_empty()).unwrap_or(words);
            }
            (None, _) => {}
        }
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

type Channels = (Option<Channel>, Vec<Source>);

fn attach_terminal(command: &mut Command, size: PtySize, user: &User) -> io::Result<Channels> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    set_owner(&theirs, user)?;
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    let terminal = Channel::new(ours)?;
    terminal.resize(size)?;
    Ok((Some(terminal.clone()), vec![(terminal, Output::Pty, Stream::Stdout)]))
}

fn attach_pipes(command: &mut Command, stdin: bool, user: &User) -> io::Result<Channels> {
    let pipe = || -> io::Result<_> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        set_owner(&reader, user)?;
        Ok((reader, writer))
    };
    let (stdout, their_stdout) = pipe()?;
    let (stderr, their_stderr) = pipe()?;
    command.stdin(Stdio::null()).stdout(their_stdout).stderr(their_stderr);
    let mut input = None;
    if stdin {
        let (their_stdin, writer) = pipe()?;
        command.stdin(their_stdin);
        input = Some(Channel::new(writer)?);
    }
    Ok((
        input,
        vec![
            (Channel::new(stdout)?, Output::Stdout, Stream::Stdout),
            (Channel::new(stderr)?, Output::Stderr, Stream::Stderr),
        ],
    ))
}

/// Opening `/dev/stderr` or `/dev/stdin` checks the owner of what is behind it.
fn set_owner(fd: &OwnedFd, user: &User) -> io::Result<()> {
    std::os::unix::fs::fchown(fd, Some(user.uid), None)
}
