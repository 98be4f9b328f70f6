//! The virtual hardware that a guest was given, and whether a host can give it the same again.
//!
//! These types are stored from format level 2, so a field keeps its name and meaning for good.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Accelerator;

/// A major and a minor number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A set of processor features, by the names that their VMM has for them. It is one string, sorted
/// and with spaces between the names, because every snapshot has a hundred or more.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Features(String);

impl Features {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split_ascii_whitespace()
    }

    /// The features of this set that `other` lacks.
    pub fn beyond<'a>(&'a self, other: &Self) -> impl Iterator<Item = &'a str> {
        let mut theirs = other.iter().peekable();
        self.iter().filter(move |name| {
            while theirs.next_if(|it| it < name).is_some() {}
            theirs.peek() != Some(name)
        })
    }
}

impl<Name: AsRef<str>> FromIterator<Name> for Features {
    fn from_iter<Names: IntoIterator<Item = Name>>(names: Names) -> Self {
        let names = Vec::from_iter(names);
        let mut names = Vec::from_iter(names.iter().map(AsRef::as_ref));
        names.sort_unstable();
        names.dedup();
        Self(names.join(" "))
    }
}

/// A processor as its CPUID describes it to a guest.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpu {
    pub vendor: String,
    pub name: String,
    pub family: u32,
    pub model: u32,
    pub stepping: u32,
    pub highest_leaf: u32,
    pub highest_extended_leaf: u32,
    /// The width of a physical address.
    pub address_bits: u32,
    pub features: Features,
    /// Under emulation, the rounded rate of the host's counter, by which the guest keeps time.
    pub tsc_mhz: Option<u32>,
}

/// All of a guest's machine but its shape. It is fixed when the guest boots, and every snapshot
/// that descends from that boot has it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualHardware {
    /// The version of the VMM that defined the machine. A later VMM imitates that version.
    pub machine: Version,
    /// Which devices Forkyard gave that machine.
    pub revision: u32,
    pub cpu: Cpu,
    /// Whether the guest sees parts of the host's processor that no feature describes, such as its
    /// performance counters.
    pub same_model_only: bool,
}

/// The versions of the software that writes and reads a guest's saved state. A state is read only
/// by the same or a later version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Software {
    /// QEMU's version, or that of Firecracker's snapshot format.
    pub vmm: Version,
    /// The host's kernel, for a VMM whose saved state depends on it.
    pub kernel: Option<Version>,
}

/// What a host must have to restore a snapshot's memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    pub hardware: Arc<VirtualHardware>,
    pub saved_by: Software,
}

/// What a host can give its guests.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    pub software: Software,
    /// The oldest `Software::vmm` whose saved state the host reads.
    pub oldest_vmm: Version,
    /// The host's processor, with every feature that it can provide.
    pub cpu: Cpu,
    /// The hardware of a guest that boots on this host. The host can build no later revision.
    pub boots: Arc<VirtualHardware>,
    /// The hardware of a guest whose snapshot records only this host's kind, as at format level 1.
    pub unrecorded: Arc<VirtualHardware>,
}

/// Why a host cannot restore a snapshot. Each message completes the sentence "the worker ...".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Incompatibility<'a> {
    #[error("has an older VMM than the {0} that saved it")]
    OlderVmm(Version),
    #[error("has a VMM that no longer reads version {0}")]
    NewerVmm(Version),
    #[error("has an older kernel than the {0} that saved it")]
    OlderKernel(Version),
    #[error("is of a release that lacks revision {0} of the devices")]
    Revision(u32),
    #[error("has another make or model of processor")]
    Processor,
    #[error("has physical addresses of under {0} bits")]
    AddressBits(u32),
    #[error("has a time-stamp counter that does not run at {0} MHz")]
    Clock(u32),
    #[error("lacks the processor feature {0}")]
    Feature(&'a str),
}

impl Capabilities {
    /// The first reason why this host cannot restore what was saved under the same VMM and
    /// `accelerator` as its own.
    pub fn shortfall<'a>(
        &self,
        Needs { hardware, saved_by }: &'a Needs,
        accelerator: Accelerator,
    ) -> Option<Incompatibility<'a>> {
        let wanted = &hardware.cpu;
        let own = &self.cpu;
        let is_other_make = accelerator == Accelerator::Kvm && wanted.vendor != own.vendor;
        let is_other_model = (wanted.family, wanted.model) != (own.family, own.model);
        Some(if saved_by.vmm > self.software.vmm {
            Incompatibility::OlderVmm(saved_by.vmm)
        } else if saved_by.vmm < self.oldest_vmm {
            Incompatibility::NewerVmm(saved_by.vmm)
        } else if let Some(kernel) = saved_by.kernel.filter(|it| Some(*it) > self.software.kernel) {
            Incompatibility::OlderKernel(kernel)
        } else if hardware.revision > self.boots.revision {
            Incompatibility::Revision(hardware.revision)
        } else if is_other_make || (hardware.same_model_only && is_other_model) {
            Incompatibility::Processor
        } else if wanted.address_bits > own.address_bits {
            Incompatibility::AddressBits(wanted.address_bits)
        } else if let Some(mhz) = wanted.tsc_mhz.filter(|mhz| Some(*mhz) != own.tsc_mhz) {
            Incompatibility::Clock(mhz)
        } else {
            Incompatibility::Feature(wanted.features.beyond(&own.features).next()?)
        })
    }

    /// What a capture on this host of a guest with that hardware needs.
    pub fn capture_of(&self, hardware: &Arc<VirtualHardware>) -> Needs {
        Needs { hardware: hardware.clone(), saved_by: self.software }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(features: &str) -> Capabilities {
        let cpu = Cpu {
            vendor: "GenuineIntel".into(),
            family: 6,
            model: 85,
            address_bits: 46,
            features: features.split(' ').collect(),
            ..Cpu::default()
        };
        let machine = Version(9, 2);
        let boots =
            VirtualHardware { machine, revision: 2, cpu: cpu.clone(), same_model_only: false };
        Capabilities {
            software: Software { vmm: machine, kernel: Some(Version(6, 6)) },
            oldest_vmm: Version(7, 2),
            cpu,
            unrecorded: VirtualHardware { same_model_only: true, ..boots.clone() }.into(),
            boots: boots.into(),
        }
    }

    #[test]
    fn features_are_a_set() {
        let set = |names: &str| Features::from_iter(names.split(' '));
        assert_eq!(set("sse avx sse"), set("avx sse"));
        let more = set("avx avx2 sse sse2 xsave");
        let fewer = set("aes avx2 sse");
        assert_eq!(Vec::from_iter(more.beyond(&fewer)), ["avx", "sse2", "xsave"]);
        assert_eq!(more.beyond(&more).count(), 0);
    }

    #[test]
    fn a_host_restores_what_it_can_provide_and_says_what_it_cannot() {
        use Incompatibility::*;
        let origin = host("sse avx");
        let needs = origin.capture_of(&origin.boots);
        let after = |change: fn(&mut Capabilities)| {
            let mut other = origin.clone();
            change(&mut other);
            other.shortfall(&needs, Accelerator::Kvm)
        };
        assert_eq!(after(|_| {}), None);
        assert_eq!(after(|it| *it = host("sse avx ibpb")), None);
        assert_eq!(after(|it| it.cpu.model = 143), None);
        assert_eq!(after(|it| it.cpu.address_bits = 52), None);
        assert_eq!(after(|it| it.software.vmm = Version(10, 0)), None);
        assert_eq!(after(|it| it.software.kernel = Some(Version(6, 12))), None);

        assert_eq!(after(|it| *it = host("sse ibpb")), Some(Feature("avx")));
        assert_eq!(after(|it| it.cpu.vendor = "AuthenticAMD".into()), Some(Processor));
        assert_eq!(after(|it| it.cpu.address_bits = 39), Some(AddressBits(46)));
        assert_eq!(after(|it| it.software.vmm = Version(9, 1)), Some(OlderVmm(Version(9, 2))));
        assert_eq!(after(|it| it.oldest_vmm = Version(10, 0)), Some(NewerVmm(Version(9, 2))));
        assert_eq!(after(|it| Arc::make_mut(&mut it.boots).revision = 1), Some(Revision(2)));
        let older_kernel = after(|it| it.software.kernel = Some(Version(6, 1)));
        assert_eq!(older_kernel, Some(OlderKernel(Version(6, 6))));
    }

    #[test]
    fn some_guests_need_their_own_model_or_clock() {
        let mut origin = host("sse");
        let mut other = host("sse");
        other.cpu.model = 143;
        let needs = origin.capture_of(&origin.unrecorded);
        assert_eq!(other.shortfall(&needs, Accelerator::Kvm), Some(Incompatibility::Processor));

        Arc::make_mut(&mut origin.boots).cpu.tsc_mhz = Some(2600);
        other.cpu.tsc_mhz = Some(3000);
        other.cpu.vendor = "AuthenticAMD".into();
        let needs = origin.capture_of(&origin.boots);
        assert_eq!(other.shortfall(&needs, Accelerator::Tcg), Some(Incompatibility::Clock(2600)));
        other.cpu.tsc_mhz = Some(2600);
        assert_eq!(other.shortfall(&needs, Accelerator::Tcg), None);
    }
}
