//! Accounts, read from `passwd` and `group` at each use: a command may have just added one, and a
//! static binary has no NSS.

use std::fs;
use std::path::{Component, Path, PathBuf};

use forkyard_agent_protocol::envd::{Code, RpcError};

#[derive(Clone)]
pub struct Users {
    folder: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
    pub shell: String,
}

/// Both tables as they were at one moment.
pub(crate) struct Accounts {
    passwd: String,
    group: String,
}

impl Users {
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// A table that cannot be read is empty, which makes its users unknown.
    pub(crate) fn read(&self) -> Accounts {
        let table = |name| {
            let bytes = fs::read(self.folder.join(name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Accounts { passwd: table("passwd"), group: table("group") }
    }
}

impl Accounts {
    /// Finds a user by name or number, which `:` and a group's name or number may follow. A number
    /// needs no account.
    pub fn user(&self, wanted: &str) -> Result<User, RpcError> {
        let (name, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let found = rows(&self.passwd).find_map(|row| match row[..] {
            [listed, _, uid, gid, _, home, shell] if listed == name || uid == name => Some(User {
                name: listed.into(),
                uid: id(uid)?,
                gid: id(gid)?,
                home: home.into(),
                shell: shell.into(),
            }),
            _ => None,
        });
        let bare = |uid| User {
            name: name.into(),
            uid,
            gid: 0,
            home: "/".into(),
            shell: "/bin/sh".into(),
        };
        let unknown = |name, table| {
            let message =
                format!("invalid username: {name:?} is not in the sandbox's /etc/{table}");
            RpcError::new(Code::Unauthenticated, message)
        };
        let user = found.or(id(name).map(bare)).ok_or_else(|| unknown(name, "passwd"))?;
        if group.is_empty() {
            return Ok(user);
        }
        let gid = self.group_id(group).or(id(group)).ok_or_else(|| unknown(group, "group"))?;
        Ok(User { gid, ..user })
    }

    pub fn group_id(&self, name: &str) -> Option<u32> {
        rows(&self.group).find(|row| row[0] == name).and_then(|row| id(row.get(2)?))
    }

    pub fn groups_of(&self, user: &User) -> Vec<u32> {
        let listed = rows(&self.group).filter_map(|row| match row[..] {
            [_, _, gid, members] if members.split(',').any(|name| name == user.name) => id(gid),
            _ => None,
        });
        listed.filter(|&gid| gid != user.gid).chain([user.gid]).collect()
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

impl User {
    /// Relative paths and `~` start at the user's home. `..` is left for the kernel, which knows
    /// where links lead.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let path = Path::new(path);
        let joined = self.home.join(path.strip_prefix("~").unwrap_or(path));
        joined.components().filter(|part| *part != Component::CurDir).collect()
    }
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

/// To the kernel, the largest id means "no change".
fn id(field: &str) -> Option<u32> {
    field.parse().ok().filter(|&id| id != u32::MAX)
}

fn name_of(table: &str, wanted: u32) -> String {
    let named = table.lines().find_map(|line| {
        let mut fields = line.split(':');
        let name = fields.next()?;
        (id(fields.nth(1)?)? == wanted).then_some(name)
    });
    named.map_or_else(|| wanted.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        Accounts {
            passwd: "broken\n\nann:x:1000:100:Ann:/home/ann:/bin/sh\r\n".into(),
            group: "users:x:100:ann\nsudo:x:27:bob,ann\nother:x:28:anna\n".into(),
        }
    }

    #[test]
    fn a_user_has_the_groups_that_list_them() {
        let accounts = accounts();
        let ann = accounts.user("ann").unwrap();
        assert_eq!((ann.uid, ann.shell.as_str()), (1000, "/bin/sh"));
        assert_eq!(accounts.groups_of(&ann), [27, 100]);
        assert_eq!((accounts.group_name(27), accounts.user_name(5)), ("sudo".into(), "5".into()));
        assert_eq!(accounts.user("broken").unwrap_err().code, Code::Unauthenticated);
    }

    #[test]
    fn paths_start_at_home() {
        let ann = accounts().user("ann").unwrap();
        for (given, resolved) in [
            ("", "/home/ann"),
            ("~", "/home/ann"),
            ("~/a/", "/home/ann/a"),
            ("./a//b", "/home/ann/a/b"),
            ("~lock", "/home/ann/~lock"),
            ("/etc", "/etc"),
        ] {
            assert_eq!(ann.resolve(given).to_str(), Some(resolved));
        }
    }
}
