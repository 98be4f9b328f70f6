//! A sandbox's spec, and the checks on what a user puts in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::limits::{
    AUTOSAVE_SECONDS, MAX_CHECKPOINTS, MAX_ENV_BYTES, MAX_LIFETIME, MAX_METADATA_BYTES, MAX_PAIRS,
    MAX_VARIABLE_BYTES,
};
use crate::mount::check_mounts;
use crate::{Mount, Network, Policy, Sealed, Shape};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InvalidSpec {
    #[error("{field} has {count} entries; the limit is {limit}")]
    TooMany { field: &'static str, count: usize, limit: usize },
    #[error("{field} holds {bytes} bytes; the limit is {limit}")]
    TooLarge { field: &'static str, bytes: usize, limit: usize },
    #[error("environment variable {0:?} has an empty name, '=' in its name, or a NUL character")]
    Variable(String),
    #[error(
        "environment variable {name:?} holds {bytes} bytes with its name; Linux starts no program \
         with one of over {MAX_VARIABLE_BYTES}"
    )]
    LongVariable { name: String, bytes: usize },
    #[error("a timeout of {0} seconds is out of range: use 1 to {max}", max = MAX_LIFETIME.as_secs())]
    Lifetime(i64),
    #[error("{0:?} is not a placement: use same-host, other-host or spread")]
    Placement(String),
    #[error("a sandbox keeps at most {MAX_CHECKPOINTS} checkpoints, not {0}")]
    Checkpoints(u32),
    #[error("a sandbox is saved every {least} to {most} seconds, not every {0}", least = AUTOSAVE_SECONDS.start(), most = AUTOSAVE_SECONDS.end())]
    Autosave(u64),
    #[error("failover restores the last automatic snapshot, so say how often to take one")]
    FailoverAlone,
    #[error("a volume cannot be mounted at {path:?}: {why}")]
    Mount { path: String, why: &'static str },
    #[error("{field} is {asked}, but what the sandbox starts from was saved with {fixed}")]
    OtherSize { field: &'static str, asked: u32, fixed: u32 },
}

/// What a user attaches to a sandbox. A fork's children inherit it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, Sealed>,
    pub policy: Policy,
    pub network: Arc<Network>,
    pub mounts: Vec<Mount>,
}

/// The size that a client asks for. What is absent is taken from what the sandbox starts from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// This field and the next need format level 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk_mib: Option<u32>,
    /// Whether a snapshot of another size may give up its memory, and boot from its disk.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_boot: bool,
}

impl Size {
    pub fn laid_over(self, shape: Shape) -> Shape {
        Shape {
            vcpus: self.vcpus.unwrap_or(shape.vcpus),
            memory_mib: self.memory_mib.unwrap_or(shape.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(shape.disk_mib),
        }
    }

    /// Checks that `shape` has this size already.
    pub fn check(self, shape: Shape) -> Result<(), InvalidSpec> {
        let check = |field, asked: Option<u32>, fixed| match asked {
            Some(asked) if asked != fixed => Err(InvalidSpec::OtherSize { field, asked, fixed }),
            _ => Ok(()),
        };
        check("cpuCount", self.vcpus, shape.vcpus)?;
        check("memoryMB", self.memory_mib, shape.memory_mib)?;
        check("diskSizeMB", self.disk_mib, shape.disk_mib)
    }
}

impl Spec {
    /// The total length of the spec's metadata, environment, network policy and mount paths.
    pub fn bytes(&self) -> usize {
        bytes_of(&self.metadata, String::len)
            + bytes_of(&self.env, Sealed::plain_bytes)
            + self.network.bytes()
            + self.mounts.iter().map(|mount| mount.path.len()).sum::<usize>()
    }

    pub fn check(&self) -> Result<(), InvalidSpec> {
        if self.policy.checkpoints > MAX_CHECKPOINTS {
            return Err(InvalidSpec::Checkpoints(self.policy.checkpoints));
        }
        match self.policy.autosave.map(|every| every.as_secs()) {
            Some(every) if !AUTOSAVE_SECONDS.contains(&every) => {
                return Err(InvalidSpec::Autosave(every));
            }
            None if self.policy.failover => return Err(InvalidSpec::FailoverAlone),
            _ => {}
        }
        check_size("metadata", &self.metadata, String::len, MAX_METADATA_BYTES)?;
        check_size("the environment", &self.env, Sealed::plain_bytes, MAX_ENV_BYTES)?;
        self.env.keys().try_for_each(|name| check_variable(name, ""))?;
        check_mounts(&self.mounts)?;
        self.network.check()
    }
}

/// Checks an environment that is yet to be sealed.
pub fn check_env(env: &BTreeMap<String, String>) -> Result<(), InvalidSpec> {
    check_size("the environment", env, String::len, MAX_ENV_BYTES)?;
    for (name, value) in env {
        check_variable(name, value)?;
        // This check is not in `Spec::check`, which must go on accepting what is in old logs.
        let bytes = name.len() + value.len();
        if bytes > MAX_VARIABLE_BYTES {
            return Err(InvalidSpec::LongVariable { name: name.chars().take(64).collect(), bytes });
        }
    }
    Ok(())
}

fn check_variable(name: &str, value: &str) -> Result<(), InvalidSpec> {
    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        // What follows an `=` is likely a value.
        let shown = name.split_inclusive('=').next().unwrap_or_default();
        return Err(InvalidSpec::Variable(shown.chars().take(64).collect()));
    }
    Ok(())
}

fn bytes_of<V>(pairs: &BTreeMap<String, V>, length: fn(&V) -> usize) -> usize {
    pairs.iter().map(|(key, value)| key.len() + length(value)).sum()
}

fn check_size<V>(
    field: &'static str,
    pairs: &BTreeMap<String, V>,
    length: fn(&V) -> usize,
    limit: usize,
) -> Result<(), InvalidSpec> {
    if pairs.len() > MAX_PAIRS {
        return Err(InvalidSpec::TooMany { field, count: pairs.len(), limit: MAX_PAIRS });
    }
    let bytes = bytes_of(pairs, length);
    if bytes > limit {
        return Err(InvalidSpec::TooLarge { field, bytes, limit });
    }
    Ok(())
}

/// How long a sandbox may live, from a user's count of seconds.
pub fn lifetime(seconds: i64) -> Result<Duration, InvalidSpec> {
    u64::try_from(seconds)
        .ok()
        .map(Duration::from_secs)
        .filter(|lifetime| !lifetime.is_zero() && *lifetime <= MAX_LIFETIME)
        .ok_or(InvalidSpec::Lifetime(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(name: &str, value: &str) -> Result<(), InvalidSpec> {
        check_env(&[(name.to_owned(), value.to_owned())].into())
    }

    #[test]
    fn variables_that_no_process_could_have_are_refused() {
        assert_eq!(check("A", "b=c\n"), Ok(()));
        for (name, value, shown) in [("", "x", ""), ("A=B", "x", "A="), ("A", "\0", "A")] {
            assert_eq!(check(name, value), Err(InvalidSpec::Variable(shown.into())));
        }
        assert_eq!(check("A", &"x".repeat(131_069)), Ok(()));
        let long = InvalidSpec::LongVariable { name: "A".into(), bytes: 131_071 };
        assert_eq!(check("A", &"x".repeat(131_070)), Err(long));
        let large = check("A", &"x".repeat(MAX_ENV_BYTES));
        assert!(matches!(large, Err(InvalidSpec::TooLarge { .. })));
    }

    #[test]
    fn a_lifetime_is_positive_and_bounded() {
        assert_eq!(lifetime(1), Ok(Duration::from_secs(1)));
        for seconds in [0, -1, i64::MAX] {
            assert_eq!(lifetime(seconds), Err(InvalidSpec::Lifetime(seconds)));
        }
    }
}
