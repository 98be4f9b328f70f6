//! Has the guest's programs trust the proxy that adds headers.
//!
//! Its authority goes in when a sandbox is created, before any program has loaded its roots, since a
//! rule can come at any time. A fork finds it there, and touches no file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use forkyard_agent_protocol::egress::Authority;

const BUNDLE: &str = "etc/ssl/certs/ca-certificates.crt";
/// The file from which `update-ca-certificates` keeps the authority in the bundle.
const OWN: &str = "usr/local/share/ca-certificates/forkyard.crt";

/// The variables for programs that bring roots of their own: httpx and uv, requests and pip, Node,
/// Deno.
const VARIABLES: [(&str, &str); 4] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", BUNDLE),
    ("DENO_CERT", BUNDLE),
];

pub struct TrustStore {
    root: PathBuf,
    /// The contents of [`OWN`]: each certificate, after a line with its fingerprint.
    added: String,
}

impl TrustStore {
    pub fn under(root: &Path) -> Self {
        // This puts both files in the template's memory, so that no sandbox waits for its disk.
        _ = fs::read(root.join(BUNDLE));
        let own = File::options().read(true).append(true).create(true).open(root.join(OWN));
        Self { root: root.to_owned(), added: own.and_then(io::read_to_string).unwrap_or_default() }
    }

    /// A guest whose owner has filled its disk, or taken its roots away, starts all the same.
    pub fn add(
        &mut self,
        Authority { fingerprint, pem }: &Authority,
        env: &mut BTreeMap<String, String>,
    ) {
        if !self.added.contains(fingerprint) {
            let entry = format!("\n# {fingerprint}\n{pem}");
            let append = |file| {
                File::options().append(true).open(self.root.join(file))?.write_all(entry.as_bytes())
            };
            if append(BUNDLE).is_err() {
                return;
            }
            _ = append(OWN);
            self.added += &entry;
        }
        for (name, file) in VARIABLES {
            env.entry(name.into()).or_insert_with(|| format!("/{file}"));
        }
    }
}

#[test]
fn an_authority_is_added_once_and_the_owners_variables_stay() {
    let root = tempfile::tempdir().unwrap();
    let authority = |pem: &str| Authority { fingerprint: "f00d".into(), pem: pem.into() };
    let mut env = BTreeMap::from([("SSL_CERT_FILE".to_owned(), "/mine".to_owned())]);
    TrustStore::under(root.path()).add(&authority("lost\n"), &mut env);
    assert_eq!(env.len(), 1);

    for file in [BUNDLE, OWN] {
        fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
    }
    fs::write(root.path().join(BUNDLE), "roots").unwrap();
    let mut trust = TrustStore::under(root.path());
    trust.add(&authority("first\n"), &mut env);
    trust.add(&authority("after a move\n"), &mut env);
    TrustStore::under(root.path()).add(&authority("after a boot\n"), &mut env);
    assert_eq!(fs::read_to_string(root.path().join(BUNDLE)).unwrap(), "roots\n# f00d\nfirst\n");
    assert_eq!(env["SSL_CERT_FILE"], "/mine");
    assert_eq!(env["NODE_EXTRA_CA_CERTS"], "/etc/ssl/certs/ca-certificates.crt");
}
