//! `forkyard init`: all the files of a new region. It reaches no host and no store.
//!
//! ```text
//! certs/                  the CA and all that it has made, as `forkyard certs` keeps them
//! env                     the clients' variables, with the first key
//! roots.pem               the CAs that those variables make clients trust
//! hosts/ADDRESS/          what goes in that host's /etc/forkyard
//!     store.env           the store's credentials
//!     ROLE/config.toml    with the node's certificate, ca.pem and its role's keys beside it
//! ```
//!
//! The files are written in a temporary folder beside the target, which is then renamed. A crash
//! therefore leaves the target either complete or absent.

mod configs;
mod plan;
mod store_env;

use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use forkyard_encryption::Keys;
use forkyard_model::Accelerator;
use forkyard_store::Location;
use forkyard_tls::{Authority, DEFAULT_VALIDITY, Role, SITE_VALIDITY};

use crate::bootstrap::{self, ROOTS_FILE};
use crate::node::config::{CONFIG_FILE, STORE_ENV_FILE};
use plan::Plan;

#[derive(clap::Args)]
pub struct Options {
    /// The folder to make
    #[arg(long, default_value = "region")]
    dir: PathBuf,
    /// The IP addresses of 1, 3, 5 or 7 hosts for control nodes
    #[arg(long, required = true, value_name = "IP", num_args = 1.., value_parser = plan::addresses)]
    controls: Vec<Vec<IpAddr>>,
    /// The IP addresses of the hosts that run sandboxes. A host may have one node of each role
    #[arg(long, required = true, value_name = "IP", num_args = 1.., value_parser = plan::addresses)]
    workers: Vec<Vec<IpAddr>>,
    /// The IP addresses of the hosts that serve the API [default: the first of --controls]
    #[arg(long, value_name = "IP", num_args = 1.., value_parser = plan::addresses)]
    gateways: Vec<Vec<IpAddr>>,
    /// The bucket, as in s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL")]
    store: Location,
    /// The store's credentials for every host, as NAME=VALUE lines [default: each host's cloud role]
    #[arg(long, value_name = "FILE")]
    store_env: Option<PathBuf>,
    /// An earlier region's sealing.keys, in order to restore its backups [default: a new key]
    #[arg(long, value_name = "FILE")]
    sealing_keys: Option<PathBuf>,
    /// How guests run. With tcg they are emulated, which is slow and no security boundary
    #[arg(long, default_value = "kvm", ignore_case = true, value_parser = bootstrap::accelerator())]
    accelerator: Accelerator,
}

pub fn run(options: Options) -> Result<()> {
    let plan = Plan::of(&options)?;
    let credentials = store_env::for_hosts(options.store_env.as_deref(), &plan.store)?;
    let keys =
        options.sealing_keys.as_deref().map_or_else(|| Ok(Keys::generate()), existing_keys)?;
    let dir = &options.dir;
    ensure!(
        !dir.exists() || dir.read_dir().is_ok_and(|mut entries| entries.next().is_none()),
        "{} is there already, and init replaces nothing; choose another --dir",
        dir.display()
    );
    let make = || {
        let dir = std::path::absolute(dir)?;
        let parent = dir.parent().unwrap_or(&dir);
        fs::create_dir_all(parent)?;
        let private = Permissions::from_mode(0o700);
        let draft = tempfile::Builder::new().permissions(private).tempdir_in(parent)?;
        write_region(draft.path(), &plan, &credentials, keys)?;
        write_clients(draft.path(), &dir, &plan)?;
        // The rename also fails if the target has gained any file since the check above.
        anyhow::Ok(fs::rename(draft.path(), &dir)?)
    };
    make().with_context(|| format!("cannot make {}", dir.display()))?;
    _ = io::stdout().write_all(summary(dir, &plan).as_bytes());
    Ok(())
}

fn existing_keys(file: &Path) -> Result<String> {
    Keys::load(file)
        .with_context(|| format!("cannot use {} for --sealing-keys", file.display()))?;
    Ok(fs::read_to_string(file)?)
}

fn write_region(dir: &Path, plan: &Plan, credentials: &str, keys: String) -> Result<()> {
    let authority = Authority::create_or_open(&dir.join("certs"))?;
    let sealing = authority.keep_secret(Keys::FILE, || keys)?;
    let for_controls = crate::certs::derive_control_keys(&authority, &dir.join("certs"))?;
    let gateways = Vec::from_iter(plan.all(Role::Gateway).map(|node| node.host.to_string()));
    let site = authority.certify_site(&gateways, SITE_VALIDITY)?;
    for node in &plan.nodes {
        let host = dir.join("hosts").join(node.host.to_string());
        let folder = host.join(node.identity.role.as_str());
        write(&host.join(STORE_ENV_FILE), credentials)?;
        write(&folder.join(CONFIG_FILE), configs::of(node, plan))?;

        authority.add(&node.identity, DEFAULT_VALIDITY)?;
        let own = authority.file_of(&node.identity.name);
        let keys = if node.identity.role == Role::Control { &for_controls } else { &sealing };
        let shows = (node.identity.role == Role::Gateway).then(|| site.clone());
        for file in [own.with_file_name("ca.pem"), own, keys.clone()].into_iter().chain(shows) {
            write(&folder.join(file.file_name().unwrap_or_default()), fs::read(&file)?)?;
        }
    }
    Ok(())
}

/// Writes the clients' files into `draft`. The paths in them start at `dir`, to which `draft` will
/// be renamed.
fn write_clients(draft: &Path, dir: &Path, plan: &Plan) -> Result<()> {
    write(&draft.join(ROOTS_FILE), Authority::open(&draft.join("certs"))?.roots_for_clients()?)?;
    let api = plan.api();
    let url = format!("https://{api}");
    let domain = api.ip().to_string();
    let variables = bootstrap::client_variables(&url, &plan.api_key, &domain, api.port());
    let variables = variables + &bootstrap::keys_variable(&dir.join("certs").join(Keys::FILE));
    Ok(write(&draft.join("env"), variables + &bootstrap::trust_variables(&dir.join(ROOTS_FILE)))?)
}

/// Writes a file that only its owner can read, and makes any missing folders just as private.
fn write(file: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file))?;
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).mode(0o600);
    options.open(file)?.write_all(contents.as_ref())
}

fn summary(dir: &Path, plan: &Plan) -> String {
    let dir = dir.display();
    let hosts = plan.names_by_host().into_iter();
    let hosts: String =
        hosts.map(|(host, names)| format!("  {dir}/hosts/{host}  {}\n", names.join(" "))).collect();
    format!(
        "Copy what is in each of these to its host's /etc/forkyard:\n{hosts}\
         There, run `forkyard doctor`, and `systemctl enable --now forkyard.target`.\n\
         {dir}/env has the API's address and the first key.\n\
         Keep {dir}/certs safe, and off the hosts: it has the CA's key and the sealing key.\n"
    )
}
