//! What a request asks of the choice of workers.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::InvalidSpec;

/// Where new sandboxes go, relative to the worker that made their snapshot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Placement {
    /// Forks stay with their parent while they fit; everything else goes to the best worker.
    #[default]
    Auto,
    SameHost,
    OtherHost,
    /// New sandboxes are spread as evenly as possible over all workers.
    Spread,
}

impl Placement {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::SameHost => "same-host",
            Self::OtherHost => "other-host",
            Self::Spread => "spread",
        }
    }
}

impl FromStr for Placement {
    type Err = InvalidSpec;

    fn from_str(text: &str) -> Result<Self, InvalidSpec> {
        [Self::Auto, Self::SameHost, Self::OtherHost, Self::Spread]
            .into_iter()
            .find(|placement| placement.as_str().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| InvalidSpec::Placement(text.chars().take(64).collect()))
    }
}
