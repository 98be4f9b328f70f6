//! Names that users type. Each is checked once, here, and is then safe in a path, URL or label.
//!
//! A short name is stored inline, since the catalog's indexes copy and compare names all the time.

use std::fmt;
use std::str::FromStr;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

/// A name fits one DNS label.
const MAX_NAME_BYTES: usize = 63;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a {what}: expected {expected}")]
pub struct InvalidName {
    what: &'static str,
    text: String,
    expected: &'static str,
}

impl InvalidName {
    pub(crate) fn new(what: &'static str, text: &str, expected: &'static str) -> Self {
        Self { what, text: text.chars().take(MAX_NAME_BYTES + 1).collect(), expected }
    }
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $punctuation:literal, $expected:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(CompactString);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = InvalidName;

            /// Letter case and surrounding white space do not matter.
            fn from_str(text: &str) -> Result<Self, InvalidName> {
                let name = text.trim();
                let valid = name.len() <= MAX_NAME_BYTES
                    && name.starts_with(|c: char| c.is_ascii_alphanumeric())
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || $punctuation.contains(c));
                if !valid {
                    return Err(InvalidName::new($what, text, $expected));
                }
                Ok(Self(name.to_ascii_lowercase().into()))
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(text: String) -> Result<Self, InvalidName> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(
    /// The lasting identity of a sandbox.
    SandboxId,
    "sandbox id",
    "",
    "1 to 63 letters and digits"
);
name!(
    /// The name of a worker node, chosen by the operator.
    WorkerName,
    "worker name",
    "-_.",
    "1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit"
);
name!(
    /// The name of a snapshot that sandboxes are created from.
    TemplateName,
    "template name",
    "-_.",
    "1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit"
);
name!(
    /// What a user calls a snapshot that is kept. It may carry a tag, as in `name:tag`.
    SnapshotName,
    "snapshot name",
    "-_.:",
    "1 to 63 letters, digits, '-', '_', '.' and ':', starting with a letter or digit"
);

name!(
    /// The owner of sandboxes, snapshots, secrets and API keys.
    TeamName,
    "team name",
    "-_.",
    "1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit"
);
name!(
    /// What a team calls one of its secrets.
    SecretName,
    "secret name",
    "-_.",
    "1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit"
);

name!(
    /// Names one build of a template, as in `name:tag`.
    Tag,
    "tag",
    "-_.",
    "1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit"
);
name!(
    /// What a team calls one of its volumes.
    VolumeName,
    "volume name",
    "-_.",
    "1 to 63 letters, digits, '-', '_' and '.', starting with a letter or digit"
);

impl Default for Tag {
    /// What a name with no tag stands for.
    fn default() -> Self {
        Self("default".into())
    }
}

impl SnapshotName {
    /// Splits the name into a template's name, and the tag if it has one.
    pub fn split(&self) -> Result<(TemplateName, Option<Tag>), InvalidName> {
        match self.0.split_once(':') {
            Some((name, tag)) => Ok((name.parse()?, Some(tag.parse()?))),
            None => Ok((self.0.parse()?, None)),
        }
    }
}

impl From<TemplateName> for SnapshotName {
    fn from(TemplateName(name): TemplateName) -> Self {
        Self(name)
    }
}

impl From<crate::SnapshotId> for SnapshotName {
    fn from(id: crate::SnapshotId) -> Self {
        Self(id.to_string().into())
    }
}

impl Default for TeamName {
    /// The team that every region has.
    fn default() -> Self {
        Self("default".into())
    }
}

impl SandboxId {
    /// The id that sorts before every other.
    pub const MIN: Self = Self(CompactString::const_new("0"));

    /// The id that 80 random bits stand for.
    pub fn from_entropy(bytes: [u8; 10]) -> Self {
        Self(hex::encode(bytes).into())
    }
}

impl TemplateName {
    /// The template that every region has.
    pub fn base() -> Self {
        Self("base".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_line_endings_do_not_matter() {
        assert_eq!(" Base\r\n".parse(), Ok(TemplateName::base()));
    }

    #[test]
    fn nothing_that_could_leave_a_path_or_label_is_a_name() {
        for text in ["", "..", "a/b", "a b", "a\"", "é", &"a".repeat(64)] {
            assert!(text.parse::<TemplateName>().is_err(), "{text:?}");
        }
        assert!("a-b".parse::<SandboxId>().is_err());
    }
}
