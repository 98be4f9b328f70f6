//! The size of a machine, and the kinds of worker that can run it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Needs;

/// The size of a snapshot's machine, and of every run that starts from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Shape {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) << 20
    }
}

/// What a worker offers, or what its sandboxes have reserved.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub vcpus: u64,
    pub memory_mib: u64,
}

impl Resources {
    pub fn plus(self, shape: Shape) -> Self {
        Self {
            vcpus: self.vcpus + u64::from(shape.vcpus),
            memory_mib: self.memory_mib + u64::from(shape.memory_mib),
        }
    }

    pub fn minus(self, shape: Shape) -> Self {
        Self {
            vcpus: self.vcpus.saturating_sub(shape.vcpus.into()),
            memory_mib: self.memory_mib.saturating_sub(shape.memory_mib.into()),
        }
    }

    pub fn fits_in(self, capacity: Self) -> bool {
        self.vcpus <= capacity.vcpus && self.memory_mib <= capacity.memory_mib
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    #[default]
    Kvm,
    Tcg,
}

impl FromStr for Accelerator {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "kvm" => Ok(Self::Kvm),
            "tcg" => Ok(Self::Tcg),
            _ => Err(format!("{text:?} is not an accelerator; use kvm, or tcg for emulation")),
        }
    }
}

impl fmt::Display for Accelerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        })
    }
}

/// A kind of worker, or what a snapshot's memory asks of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compat {
    pub vmm: String,
    pub vmm_version: String,
    pub accelerator: Accelerator,
    pub cpu_class: String,
    /// What a worker of another kind must have in order to restore the snapshot too. A worker's own
    /// `Compat` has no needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub needs: Option<Needs>,
}

impl Compat {
    pub fn is_same_kind(&self, other: &Self) -> bool {
        (&self.cpu_class, &self.vmm_version, &self.vmm, self.accelerator)
            == (&other.cpu_class, &other.vmm_version, &other.vmm, other.accelerator)
    }
}

impl fmt::Display for Compat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on {} ({})", self.vmm, self.vmm_version, self.accelerator, self.cpu_class)
    }
}
