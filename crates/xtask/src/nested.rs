//! Runs the VMMs' conformance tests under KVM, in an emulated machine that has it.

use std::path::Path;

use anyhow::{Context, Result};

use crate::checkout::{Checkout, run};
use crate::tools;

pub fn run_all(checkout: &Checkout, firecracker: Option<&Path>) -> Result<()> {
    let find = |path: &Path| path.canonicalize().with_context(|| path.display().to_string());
    let firecracker = firecracker.map(find).transpose()?;
    let kernel = tools::install_for_nesting(checkout)?;
    let qemus = tools::qemus(checkout)?;
    // The build is a release one, because under emulation a debug build misses its own deadlines.
    let binary = checkout.build_binary(false)?;

    let mut nested = checkout.python_program("crates/xtask/python/nested.py")?;
    nested.arg(binary);
    nested.args(qemus.last()).arg(kernel).arg(checkout.output("outer"));
    let vmms = qemus.iter().chain(&firecracker).map(|vmm| format!("--vmm=kvm:{}", vmm.display()));
    run("Conformance tests in an outer guest", nested.args(vmms))
}
