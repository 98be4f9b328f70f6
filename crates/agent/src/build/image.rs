//! Gives an image the little that a sandbox needs of its disk. The kernel and this agent are not on it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use forkyard_agent_protocol::egress::RESOLVER_IP;
use forkyard_agent_protocol::envd::DEFAULT_USER;

use crate::command::PATH_TO_KEEP;
use crate::users::Users;

const FIRST_UID: u32 = 1000;

pub fn wipe() -> io::Result<()> {
    for entry in fs::read_dir("/")? {
        let entry = entry?;
        match entry.file_name().to_str() {
            Some("dev" | "proc" | "sys" | "lost+found") => {}
            _ if entry.file_type()?.is_dir() => fs::remove_dir_all(entry.path())?,
            _ => fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}

/// Makes an image's files able to boot. It can be called again, after steps that may have undone
/// its work.
pub fn adopt(users: &Users) -> io::Result<()> {
    for (folder, mode) in [
        ("/etc", 0o755),
        ("/etc/profile.d", 0o755),
        ("/root", 0o700),
        ("/run", 0o755),
        ("/tmp", 0o1777),
    ] {
        if fs::create_dir(folder).is_ok() {
            fs::set_permissions(folder, Permissions::from_mode(mode))?;
        }
    }
    if users.read().user("root").is_err() {
        append("/etc/passwd", "root:x:0:0:root:/root:/bin/sh")?;
        append("/etc/group", "root:x:0:")?;
    }
    // A container runtime mounts its own over these, so an image's are whatever its maker had.
    replace("/etc/resolv.conf", &format!("nameserver {RESOLVER_IP}\n"))?;
    if !fs::read_to_string("/etc/hosts").is_ok_and(|hosts| hosts.contains("localhost")) {
        replace("/etc/hosts", "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n")?;
    }
    let keep_path = format!("PATH=${{{PATH_TO_KEEP}:-$PATH}}\nunset {PATH_TO_KEEP}\n");
    replace("/etc/profile.d/00-forkyard.sh", &keep_path)
}

/// Makes an account if it is missing. As on E2B, a new one has no privileges unless it is the
/// default user's.
pub fn ensure_account(users: &Users, name: &str) -> io::Result<()> {
    let accounts = users.read();
    if accounts.user(name).is_ok() {
        return Ok(());
    }
    let is_free = |id: &u32| {
        [accounts.user_name(*id), accounts.group_name(*id)] == [(); 2].map(|()| id.to_string())
    };
    let uid = (FIRST_UID..u32::MAX).find(is_free).unwrap_or(FIRST_UID);
    let gid = accounts.group_id(name);
    let home = format!("/home/{name}");
    if gid.is_none() {
        append("/etc/group", &format!("{name}:x:{uid}:"))?;
    }
    let gid = gid.unwrap_or(uid);
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    append("/etc/passwd", &format!("{name}:x:{uid}:{gid}::{home}:{shell}"))?;
    if Path::new("/etc/shadow").exists() {
        append("/etc/shadow", &format!("{name}:!:::::::"))?;
    }
    fs::create_dir_all(&home)?;
    chown(&home, Some(uid), Some(gid))?;
    if name == DEFAULT_USER { allow_sudo(name) } else { Ok(()) }
}

/// Lets a user run `sudo`, if the image ever has that program.
fn allow_sudo(name: &str) -> io::Result<()> {
    fs::create_dir_all("/etc/sudoers.d")?;
    let rule = format!("/etc/sudoers.d/{name}");
    replace(&rule, &format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL\n"))?;
    fs::set_permissions(rule, Permissions::from_mode(0o440))
}

fn append(table: &str, row: &str) -> io::Result<()> {
    let is_open = fs::read(table).is_ok_and(|old| old.last().is_some_and(|last| *last != b'\n'));
    let mut file = File::options().append(true).create(true).open(table)?;
    writeln!(file, "{}{row}", if is_open { "\n" } else { "" })
}

/// Replaces a file. A link at that path is not followed.
fn replace(path: &str, text: &str) -> io::Result<()> {
    _ = fs::remove_file(path);
    fs::write(path, text)
}
