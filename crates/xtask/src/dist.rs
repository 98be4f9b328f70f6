//! Makes the Debian package and the tarball. What goes in them is in `package/`.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result};

use crate::checkout::{Checkout, run};
use crate::tools;

#[derive(clap::Args)]
pub struct Options {
    /// Pack a debug build, which is quicker to make and slower to run
    #[arg(long)]
    debug: bool,
    /// Pack this binary, and build none
    #[arg(long, value_name = "FILE", conflicts_with = "debug")]
    binary: Option<PathBuf>,
    /// Where the package and the tarball go [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn build_and_pack(checkout: &Checkout, Options { debug, binary, out }: Options) -> Result<()> {
    tools::install_for_packing(checkout)?;
    let binary = match binary {
        Some(path) => path.canonicalize().with_context(|| path.display().to_string())?,
        None => checkout.build_binary(debug)?,
    };
    pack(checkout, &binary, &absolute(out.unwrap_or_else(|| checkout.output("dist")))?)
}

pub fn pack(checkout: &Checkout, binary: &Path, folder: &Path) -> Result<()> {
    let mut make = checkout.command("sh");
    run("Packing", make.arg("crates/xtask/package/make.sh").arg(binary).arg(folder))
}
