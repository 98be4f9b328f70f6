//! Who a node is, and who a node expects to meet.

use std::fmt;
use std::str::FromStr;

use forkyard_model::WorkerName;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Control,
    Gateway,
    Worker,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Control, Self::Gateway, Self::Worker];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Control => "control",
            Self::Gateway => "gateway",
            Self::Worker => "worker",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    pub role: Role,
    /// Nodes of every role are named by the workers' rule.
    pub name: WorkerName,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a node: give a name that starts with control, gateway or worker, or ROLE:NAME as \
     in worker:gpu-7. A name is 1 to 63 letters, digits, '-', '_' and '.'"
)]
pub struct InvalidIdentity(String);

impl FromStr for Identity {
    type Err = InvalidIdentity;

    fn from_str(text: &str) -> Result<Self, InvalidIdentity> {
        let lower = text.trim().to_ascii_lowercase();
        let parse = |role: Role| {
            let rest = lower.strip_prefix(role.as_str())?;
            Some(Self { role, name: rest.strip_prefix(':').unwrap_or(&lower).parse().ok()? })
        };
        Role::ALL.into_iter().find_map(parse).ok_or_else(|| InvalidIdentity(text.to_owned()))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.role.as_str(), self.name)
    }
}

#[derive(Debug, Clone)]
pub enum Expected {
    AnyOf(&'static [Role]),
    Worker(WorkerName),
}

impl Expected {
    pub const CONTROL: Self = Self::AnyOf(&[Role::Control]);
    pub const GATEWAY: Self = Self::AnyOf(&[Role::Gateway]);

    pub fn admits(&self, node: &Identity) -> bool {
        match self {
            Self::AnyOf(roles) => roles.contains(&node.role),
            Self::Worker(name) => node.role == Role::Worker && node.name == *name,
        }
    }
}

impl fmt::Display for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AnyOf(roles) => {
                let roles: Vec<_> = roles.iter().map(|role| role.as_str()).collect();
                write!(f, "a {} node", roles.join(" or "))
            }
            Self::Worker(name) => write!(f, "worker:{name}"),
        }
    }
}

#[test]
fn a_role_is_given_or_read_from_the_name() {
    let parse = |text: &str| text.parse::<Identity>().map(|node| node.to_string()).ok();
    assert_eq!(parse(" Control-1\r\n").unwrap(), "control:control-1");
    assert_eq!(parse("worker:gateway").unwrap(), "worker:gateway");
    for text in ["", "gpu-7", "worker:", "worker:../x", "workers:x", "admin:x"] {
        assert_eq!(parse(text), None, "{text}");
    }
}
