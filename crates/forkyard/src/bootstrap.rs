//! What every new region is given, whether `dev` or `init` makes it: ports, keys, and the variables
//! that lead clients to it.

use std::path::Path;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use forkyard_model::Accelerator;

pub const API_PORT: u16 = 7700;
pub const CONTROL_PORT: u16 = 7701;
pub const WORKER_PORT: u16 = 7702;
pub const PROXY_PORT: u16 = 7703;

/// The file, beside `env`, of the CAs that clients trust.
pub const ROOTS_FILE: &str = "roots.pem";

/// Some of E2B's SDKs insist on this form.
pub fn new_api_key() -> String {
    format!("e2b_{}", hex::encode(rand::random::<[u8; 20]>()))
}

pub fn new_token_secret() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}

/// The parser of an `--accelerator` option.
pub fn accelerator() -> impl TypedValueParser<Value = Accelerator> {
    PossibleValuesParser::new(["kvm", "tcg"]).try_map(|name| name.parse())
}

/// `export` lines for the SDKs and the command line. Previews are under `domain`, at `port`.
pub fn client_variables(url: &str, key: &str, domain: &str, port: u16) -> String {
    let variables = [
        ("FORKYARD_URL", url),
        ("FORKYARD_API_KEY", key),
        ("E2B_API_URL", url),
        ("E2B_SANDBOX_URL", url),
        ("E2B_VOLUME_API_URL", url),
        ("E2B_DOMAIN", domain),
        ("E2B_API_KEY", key),
        ("PANDASTACK_API", url),
        ("PANDASTACK_API_KEY", key),
        ("PANDASTACK_PREVIEW_HOST", &format!("{domain}:{port}")),
    ];
    variables.map(|(name, value)| format!("export {name}={value}\n")).concat()
}

/// `export` lines with which the SDKs, the command line and curl trust the CAs in `roots`.
pub fn trust_variables(roots: &Path) -> String {
    let names = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"];
    names.map(|name| export_path(name, roots)).concat()
}

/// The `export` line with which `forkyard store` finds the sealing keys in `file`.
pub fn keys_variable(file: &Path) -> String {
    export_path("FORKYARD_SEALING_KEYS", file)
}

fn export_path(name: &str, path: &Path) -> String {
    // Quoting fails only on a NUL, which a path cannot contain.
    format!("export {name}={}\n", shlex::try_quote(&path.to_string_lossy()).unwrap_or_default())
}
