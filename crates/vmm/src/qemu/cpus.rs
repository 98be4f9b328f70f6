//! Asks QEMU which processors it can give a guest on this host.
//!
//! The answers are QEMU's *static expansions*: each lists every feature by name, so that it means
//! the same to any QEMU on any host. Under KVM they come from the CPUID that KVM supports.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;

use forkyard_model::{Accelerator, Cpu, Version};
use qapi::futures::{QapiService, QmpStreamTokio};
use qapi::{ExecuteError, qmp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::process::ChildStdin;
use tokio::time::timeout;

use super::arguments;
use super::probe::ProbeProcess;
use crate::supervised::STEP_TIMEOUT;
use crate::{Error, refused};

/// No guest that boots is given these features.
const WITHHELD: &[&str] = &[
    // A guest that could run guests of its own would have much more of KVM to attack.
    "vmx",
    "svm",
    // KVM ignores a restored TSC that is within a second of the age of the spare VMM, and a
    // deadline on the TSC would then be that much late. The ordinary timer also survives a change
    // of rate.
    "tsc-deadline",
    // These belong to the performance counters, whose state fits only one model of processor.
    "pdcm",
    "perfctr-core",
    "perfmon-v2",
    "arch-lbr",
    "intel-pt",
    "ds",
    "dtes64",
    // Updates of microcode and kernels take these away, which would strand a guest that had them.
    "hle",
    "rtm",
    "tsx-ldtrk",
    "mpx",
    "sgx",
    // This feature has a version number, which a list of features cannot express.
    "avx10",
];

/// This is enough for the largest guest, and no x86-64 server or desktop has fewer address bits.
const BASELINE_ADDRESS_BITS: u32 = 39;
const EMULATED_ADDRESS_BITS: u32 = 40;

type Switches = BTreeMap<String, bool>;

pub struct Cpus {
    /// A processor with every feature that this host can provide.
    pub all: Cpu,
    /// The processor that a booting guest gets.
    pub boots: Cpu,
    /// What [`arguments::unrecorded_cpu`] amounts to here.
    pub unrecorded: Cpu,
}

impl Cpus {
    /// `baseline` is a model of QEMU's, and then any `,+feature` and `,-feature`.
    pub async fn probe(
        binary: &Path,
        version: Version,
        accelerator: Accelerator,
        baseline: Option<&str>,
    ) -> Result<Self, Error> {
        let mut words = arguments::board(accelerator, "");
        words.extend(["-cpu", "max", "-S", "-qmp", "stdio"].map(String::from));
        let (probe, input, output) = ProbeProcess::start(binary, words, Stdio::piped())?;
        let connect = async {
            let greeted = QmpStreamTokio::open_split(output, input?).await.ok()?;
            Some(greeted.negotiate().await.ok()?.spawn_tokio().0)
        };
        let Ok(Some(monitor)) = timeout(STEP_TIMEOUT, connect).await else {
            let said = probe.end().await;
            return Err(match accelerator {
                Accelerator::Kvm => Error::NoKvm(format!("QEMU does not start ({said})")),
                Accelerator::Tcg => refused("start")(said),
            });
        };
        let qemu = Qemu { monitor, version, accelerator };
        let cpus = timeout(STEP_TIMEOUT, qemu.cpus(baseline)).await;
        probe.end().await;
        cpus.map_err(refused("describe its processors"))?
    }
}

struct Qemu {
    monitor: QapiService<QmpStreamTokio<ChildStdin>>,
    version: Version,
    accelerator: Accelerator,
}

impl Qemu {
    async fn cpus(&self, baseline: Option<&str>) -> Result<Cpus, Error> {
        let failed = || refused::<ExecuteError>("describe its processors");
        let (usual, as_usual) = parse(arguments::unrecorded_cpu(self.accelerator, self.version))?;
        let (mut unrecorded, known) = self.expand(usual, &as_usual).await.map_err(failed())?;
        let turned_off: Switches = as_usual.clone().into_iter().filter(|(_, on)| !on).collect();
        let (mut all, _) = self.expand("max", &turned_off).await.map_err(failed())?;
        if self.accelerator == Accelerator::Kvm {
            // The model `host` turns this on, and a static expansion does not list it.
            for cpu in [&mut all, &mut unrecorded] {
                cpu.features = cpu.features.iter().chain(["pmu"]).collect();
            }
        }

        // QEMU refuses a name that it does not know, even to turn it off.
        let withheld = WITHHELD.iter().filter(|name| known.contains_key(**name));
        let withheld: Switches =
            withheld.map(|name| (name.to_string(), false)).chain(turned_off).collect();
        let boots = match baseline {
            Some(baseline) => self.baseline(baseline, withheld, &all).await?,
            None => {
                let switches = as_usual.into_iter().chain(withheld).collect();
                self.expand(usual, &switches).await.map_err(failed())?.0
            }
        };
        Ok(Cpus { all, boots, unrecorded })
    }

    async fn baseline(&self, text: &str, withheld: Switches, all: &Cpu) -> Result<Cpu, Error> {
        let (typed, mut switches) = parse(text)?;
        if let Some(name) = withheld.keys().find(|name| switches.get(*name) == Some(&true)) {
            return Err(Error::Baseline(format!("no guest here is given {name}; leave it out")));
        }
        switches.extend(withheld);
        let models = self.monitor.execute(qmp::query_cpu_definitions {}).await;
        let models = models.map_err(refused("list its processors"))?;
        let Some(model) = models.iter().find(|model| model.name.eq_ignore_ascii_case(typed)) else {
            return Err(Error::Baseline(format!(
                "QEMU has no model {typed:?}; `qemu-system-x86_64 -cpu help` lists them"
            )));
        };
        let expanded = self.expand(&model.name, &switches).await;
        let (cpu, _) = expanded.map_err(|error| Error::Baseline(error.to_string()))?;
        if !cpu.features.iter().any(|name| name == "lm") {
            return Err(Error::Baseline(format!("{} is not a 64-bit processor", model.name)));
        }
        let missing = Vec::from_iter(cpu.features.beyond(&all.features));
        if !missing.is_empty() {
            return Err(Error::Baseline(format!(
                "this host lacks some of its features; name an older model, or add \",-{}\"",
                missing.join(",-")
            )));
        }
        Ok(Cpu { address_bits: cpu.address_bits.min(BASELINE_ADDRESS_BITS), ..cpu })
    }

    /// Expands a model into a processor. Also returns every feature that this QEMU has a name for.
    async fn expand(
        &self,
        model: &str,
        switches: &Switches,
    ) -> Result<(Cpu, Switches), ExecuteError> {
        let request = Expand { r#type: "static", model: json!({"name": model, "props": switches}) };
        let Properties { vendor, model_id, family, model, stepping, min_level, min_xlevel, rest } =
            self.monitor.execute(request).await?.model.props;
        let known: Switches =
            rest.into_iter().filter_map(|(name, on)| Some((name, on.as_bool()?))).collect();
        let cpu = Cpu {
            vendor,
            name: model_id,
            family,
            model,
            stepping,
            highest_leaf: min_level,
            highest_extended_leaf: min_xlevel,
            address_bits: match self.accelerator {
                Accelerator::Kvm => std::arch::x86_64::__cpuid(0x8000_0008).eax & 0xff,
                Accelerator::Tcg => EMULATED_ADDRESS_BITS,
            },
            features: known.iter().filter(|(_, on)| **on).map(|(name, _)| name).collect(),
            tsc_mhz: None,
        };
        Ok((cpu, known))
    }
}

fn parse(text: &str) -> Result<(&str, Switches), Error> {
    let mut parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
    let model = parts.next().unwrap_or_default();
    let switch = |part: &str| match part.split_at_checked(1) {
        Some((sign @ ("+" | "-"), name)) => {
            Ok((name.to_ascii_lowercase().replace('_', "-"), sign == "+"))
        }
        _ => Err(Error::Baseline(format!("write {part:?} as +FEATURE or -FEATURE"))),
    };
    Ok((model, parts.map(switch).collect::<Result<_, _>>()?))
}

/// `qapi` has this command, with an answer that only newer QEMUs give.
#[derive(Serialize)]
struct Expand {
    r#type: &'static str,
    model: Value,
}

impl qapi::Command for Expand {
    const NAME: &'static str = "query-cpu-model-expansion";
    const ALLOW_OOB: bool = false;
    type Ok = Expansion;
}

impl qmp::QmpCommand for Expand {}

#[derive(Deserialize)]
struct Expansion {
    model: Model,
}

#[derive(Deserialize)]
struct Model {
    props: Properties,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Properties {
    vendor: String,
    model_id: String,
    family: u32,
    model: u32,
    stepping: u32,
    min_level: u32,
    min_xlevel: u32,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::qemu::Program;

    async fn emulated(baseline: Option<&str>) -> Result<Cpus, Error> {
        let Program { binary, version } = Program::find(None).await.unwrap();
        Cpus::probe(&binary, version, Accelerator::Tcg, baseline).await
    }

    fn has(cpu: &Cpu, feature: &str) -> bool {
        cpu.features.iter().any(|name| name == feature)
    }

    #[tokio::test]
    async fn a_host_can_provide_what_it_boots_and_what_it_used_to() {
        let Cpus { all, boots, unrecorded } = emulated(None).await.unwrap();
        assert!(has(&boots, "arat") && has(&unrecorded, "svm") && !has(&boots, "svm"));
        for cpu in [boots, unrecorded] {
            assert_eq!(cpu.features.beyond(&all.features).next(), None);
        }
    }

    #[tokio::test]
    async fn a_baseline_is_read_as_people_type_it() {
        let Cpus { boots, .. } = emulated(Some(" nehalem-V1, +AES ,-popcnt,")).await.unwrap();
        assert_eq!((boots.vendor.as_str(), boots.family, boots.model), ("GenuineIntel", 6, 26));
        assert!(has(&boots, "sse4.2") && has(&boots, "aes") && !has(&boots, "popcnt"));
    }

    #[tokio::test]
    async fn a_baseline_that_will_not_do_is_refused_with_the_cause() {
        for (baseline, cause) in [
            ("Nehalm", "no model \"Nehalm\""),
            ("Nehalem-v1,aes", "+FEATURE"),
            ("Nehalem-v1,+sse9", "sse9"),
            ("Nehalem-v1,+svm", "given svm"),
            ("pentium3", "64-bit"),
            ("Nehalem-v1,+avx512f", "\",-avx512f\""),
        ] {
            let said = emulated(Some(baseline)).await.err().unwrap().to_string();
            assert!(said.contains("cpu_baseline") && said.contains(cause), "{said}");
        }
    }
}
