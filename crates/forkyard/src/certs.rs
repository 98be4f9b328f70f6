//! `forkyard certs`: a region's CA and its nodes' certificates. It works on a folder alone.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{Args, Subcommand, value_parser};
use forkyard_encryption::{ControlKeys, Keys};
use forkyard_model::WorkerName;
use forkyard_tls::{Authority, DEFAULT_VALIDITY, Identity, Issued};

const DAY_SECONDS: u64 = 86_400;

#[derive(Args)]
pub struct Options {
    /// The folder of the CA and of all that it has made
    #[arg(long, global = true, default_value = "certs")]
    dir: PathBuf,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Make a certificate for each node that has none, and first the CA if there is none
    Add {
        /// A name that starts with its role, as in control-1 or gateway; or ROLE:NAME
        #[arg(required = true, value_name = "NODE")]
        nodes: Vec<Identity>,
        #[command(flatten)]
        validity: Validity,
    },
    /// Give nodes new certificates for the keys that they have. Nodes that run renew their own
    Renew {
        /// [default: every node]
        #[arg(value_name = "NAME")]
        names: Vec<WorkerName>,
        #[command(flatten)]
        validity: Validity,
    },
    /// Refuse a node's key from now on, under any certificate
    Revoke { name: WorkerName },
    /// List the nodes, and when the certificates in their files expire
    Ls,
    /// Sign with a new CA from now on, and go on trusting the old
    Rotate {
        /// Stop trusting the old, once every node has been renewed
        #[arg(long)]
        finish: bool,
    },
    /// Make control.keys anew from sealing.keys
    Keys,
    /// Make a certificate for gateways to show to clients who trust this CA
    Site {
        /// A host name, which covers the previews under it too, or an IP address
        #[arg(required = true, value_name = "HOST")]
        hosts: Vec<String>,
        #[command(flatten)]
        validity: Validity,
    },
}

#[derive(Args)]
struct Validity {
    /// How long a certificate is valid
    #[arg(long, default_value_t = DEFAULT_VALIDITY.as_secs() / DAY_SECONDS,
        value_parser = value_parser!(u64).range(1..=3650))]
    days: u64,
}

impl Validity {
    fn span(&self) -> Duration {
        Duration::from_secs(self.days * DAY_SECONDS)
    }
}

pub fn run(Options { dir, verb }: Options) -> Result<()> {
    let authority = match verb {
        Verb::Add { .. } => Authority::create_or_open(&dir)?,
        _ => Authority::open(&dir)?,
    };
    let say = |line: String| _ = writeln!(io::stdout(), "{line}");
    let trust = dir.join("ca.pem");
    let share = format!("Copy {} to every node", trust.display());
    match verb {
        Verb::Add { nodes, validity } => {
            for node in nodes {
                let done = if authority.add(&node, validity.span())? { "made" } else { "kept" };
                say(format!("{done} {}", authority.file_of(&node.name).display()));
            }
            say(format!("{share}, with its own file beside it. No node needs ca.key."));
            let sealing = authority.keep_secret(Keys::FILE, Keys::generate)?;
            say(format!(
                "Gateways and workers also need {}. Keep a copy with your backups.",
                sealing.display()
            ));
            say(format!(
                "Control nodes need {}.",
                derive_control_keys(&authority, &dir)?.display()
            ));
        }
        Verb::Keys => {
            let file = derive_control_keys(&authority, &dir)?;
            say(format!("Copy {} beside the certificate of each control node.", file.display()));
        }
        Verb::Renew { mut names, validity } => {
            if names.is_empty() {
                if authority.add_renewer()? {
                    say(format!("{share} too: it now lets nodes renew their own certificates."));
                }
                names.extend(authority.list()?.into_iter().map(|it| it.identity.name));
            }
            for name in names {
                authority.renew(&name, validity.span())?;
                say(format!("renewed {}", authority.file_of(&name).display()));
            }
        }
        Verb::Revoke { name } => {
            authority.revoke(&name)?;
            say(format!("{share}: each refuses the key of {name} once it has that."));
        }
        Verb::Ls => {
            for Issued { identity, expires, flaw } in authority.list()? {
                let date = humantime::format_rfc3339_seconds(expires);
                let until = match expires > SystemTime::now() {
                    true => format!("is valid until {date}"),
                    false => format!("expired at {date}, unless the node has renewed it"),
                };
                say(format!("{identity} {}", flaw.map_or(until, |flaw| flaw.to_string())));
            }
        }
        Verb::Rotate { finish: false } => {
            authority.rotate()?;
            say(format!("{share}. Then renew them all, and run this again with --finish."));
        }
        Verb::Rotate { finish: true } => {
            authority.retire()?;
            say(format!("{share}, once each has its renewed certificate."));
        }
        Verb::Site { hosts, validity } => {
            say(format!("made {}", authority.certify_site(&hosts, validity.span())?.display()));
        }
    }
    Ok(())
}

/// Makes the control nodes' file from the sealing keys in `dir`, the authority's folder.
pub fn derive_control_keys(authority: &Authority, dir: &Path) -> Result<PathBuf> {
    let text = ControlKeys::of(&Keys::load(&dir.join(Keys::FILE))?).text();
    let file = dir.join(ControlKeys::FILE);
    if file.exists() {
        std::fs::remove_file(file)?;
    }
    Ok(authority.keep_secret(ControlKeys::FILE, || text)?)
}
