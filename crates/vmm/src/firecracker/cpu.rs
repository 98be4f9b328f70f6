//! The processor that Firecracker gives a guest: all of the CPUID that KVM supports on this host.
//!
//! A snapshot contains its guest's CPUID, and Firecracker restores that unchecked. So this
//! description is used only to choose a host.

use forkyard_model::Cpu;
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};

/// The registers whose bits are features, as a leaf, a subleaf and the registers' letters.
const FEATURE_WORDS: &[(u32, u32, &str)] = &[
    (1, 0, "cd"),
    (7, 0, "bcd"),
    (7, 1, "ad"),
    (7, 2, "d"),
    (0xd, 0, "ad"),
    (0xd, 1, "acd"),
    (0x4000_0001, 0, "a"),
    (0x8000_0001, 0, "cd"),
    (0x8000_0008, 0, "b"),
    (0x8000_0021, 0, "a"),
];

/// VMX and SVM are left out. They come and go with a parameter of KVM's module, and no snapshot
/// contains their state.
const NESTING: [&str; 2] = ["1.0c5", "80000001.0c2"];

pub fn supported() -> std::io::Result<Cpu> {
    let cpuid = kvm_ioctls::Kvm::new()?.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    Ok(describe(cpuid.as_slice()))
}

/// A feature's name is its place: `7.0b5` is leaf 7, subleaf 0, EBX, bit 5.
fn describe(entries: &[kvm_cpuid_entry2]) -> Cpu {
    let register = |leaf, subleaf, letter| {
        let entry = entries.iter().find(|it| (it.function, it.index) == (leaf, subleaf));
        entry.map_or(0, |it| match letter {
            'a' => it.eax,
            'b' => it.ebx,
            'c' => it.ecx,
            _ => it.edx,
        })
    };
    let mut features = Vec::new();
    for &(leaf, subleaf, letters) in FEATURE_WORDS {
        for letter in letters.chars() {
            let word = register(leaf, subleaf, letter);
            let bits = (0..32).filter(|bit| word >> bit & 1 == 1);
            features.extend(bits.map(|bit| format!("{leaf:x}.{subleaf}{letter}{bit}")));
        }
    }
    let vendor = ['b', 'd', 'c'].map(|letter| register(0, 0, letter).to_le_bytes()).concat();
    let signature = register(1, 0, 'a');
    let nibble = |shift: u32| signature >> shift & 0xf;
    Cpu {
        vendor: String::from_utf8_lossy(&vendor).into_owned(),
        name: String::new(),
        family: nibble(8) + (signature >> 20 & 0xff),
        model: nibble(16) << 4 | nibble(4),
        stepping: nibble(0),
        highest_leaf: register(0, 0, 'a'),
        highest_extended_leaf: register(0x8000_0000, 0, 'a'),
        address_bits: register(0x8000_0008, 0, 'a') & 0xff,
        features: features.iter().filter(|name| !NESTING.contains(&name.as_str())).collect(),
        tsc_mhz: None,
    }
}

#[test]
fn a_processor_is_read_from_its_cpuid() {
    let entry = |function, [eax, ebx, ecx, edx]: [u32; 4]| kvm_cpuid_entry2 {
        function,
        eax,
        ebx,
        ecx,
        edx,
        ..Default::default()
    };
    let [genu, inei, ntel] = [*b"Genu", *b"ineI", *b"ntel"].map(u32::from_le_bytes);
    let cpu = describe(&[
        entry(0, [0x16, genu, ntel, inei]),
        // Cascade Lake, with SSE3 and VMX. EBX differs from core to core.
        entry(1, [0x0005_0657, 0x0a10_0800, 1 | 1 << 5, 0]),
        entry(7, [0, 1 << 5, 0, 0]),
        entry(0x8000_0008, [0x302e, 0, 0, 0]),
    ]);
    assert_eq!((cpu.vendor.as_str(), cpu.family, cpu.model), ("GenuineIntel", 6, 85));
    assert_eq!((cpu.stepping, cpu.address_bits), (7, 46));
    assert_eq!(Vec::from_iter(cpu.features.iter()), ["1.0c0", "7.0b5"]);
}
