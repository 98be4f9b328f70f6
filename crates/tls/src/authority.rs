//! A region's CA, and the folder of all that it has made.
//!
//! ```text
//! ca.key      the CA's key and certificate, which no node needs, and then its renewer's
//! ca.pem      what every node trusts
//! NAME.pem    a node's key and certificate; a control node's has the renewer's key too
//! site.pem    a gateway's for its clients, if it has none from a public CA
//! ```
//!
//! One process at a time has the folder locked. Each file is replaced whole, and `ca.pem` before
//! any that depends on it, so a command that is cut short can be given again.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use forkyard_model::WorkerName;
use rcgen::{CertificateParams, Issuer, KeyPair};
use rustls::pki_types::{CertificateDer, ServerName};

use crate::certificate::CertificateInfo;
use crate::certificate::DAY;
use crate::files::{self, File, PRIVATE};
use crate::profile;
use crate::renewer::Renewer;
use crate::trust::{TRUST_FILE, Trust};
use crate::{BadCertificate, Credentials, Error, Expected, Identity, Role};

pub const DEFAULT_VALIDITY: Duration = DAY.saturating_mul(365);
/// Apple's systems refuse a server's certificate that is valid for more than 825 days.
pub const SITE_VALIDITY: Duration = DAY.saturating_mul(820);

const CA_NAME: &str = "Forkyard CA";
const KEY_FILE: &str = "ca.key";
const SITE_FILE: &str = "site.pem";

pub struct Authority {
    dir: PathBuf,
    _lock: fs::File,
}

/// A node's certificate, as it is in the folder.
pub struct Issued {
    pub identity: Identity,
    pub expires: SystemTime,
    /// Why nodes with the folder's `ca.pem` refuse the certificate and any renewal of it, if they
    /// do.
    pub flaw: Option<BadCertificate>,
}

impl Authority {
    /// Makes the folder and the CA, unless they are there.
    pub fn create_or_open(dir: &Path) -> Result<Self, Error> {
        files::make_folder(dir)?;
        let authority = Self::lock(dir)?;
        if !dir.join(KEY_FILE).exists() {
            // A folder with certificates but no CA key is a node's copy, which a new CA would cut
            // off from its region.
            if !authority.nodes()?.is_empty() {
                return Err(Error::NoAuthority(dir.to_owned()));
            }
            authority.rotate()?;
        }
        Ok(authority)
    }

    pub fn open(dir: &Path) -> Result<Self, Error> {
        match dir.join(KEY_FILE).try_exists() {
            Ok(false) => Err(Error::NoAuthority(dir.to_owned())),
            _ => Self::lock(dir),
        }
    }

    fn lock(dir: &Path) -> Result<Self, Error> {
        let locked = fs::File::open(dir).and_then(|folder| folder.lock().map(|()| folder));
        let _lock = locked.map_err(|source| Error::Read { file: dir.to_owned(), source })?;
        Ok(Self { dir: dir.to_owned(), _lock })
    }

    pub fn file_of(&self, name: &WorkerName) -> PathBuf {
        self.dir.join(format!("{name}.pem"))
    }

    /// Gives a node a key and a certificate. Returns false if the node has them already.
    pub fn add(&self, node: &Identity, validity: Duration) -> Result<bool, Error> {
        let file = self.file_of(&node.name);
        if file.ends_with(TRUST_FILE) || file.ends_with(SITE_FILE) {
            return Err(Error::NameTaken(node.clone()));
        }
        if !file.exists() {
            return self.certify(node, &KeyPair::generate()?, validity).map(|()| true);
        }
        match self.node(&node.name)?.1.identity == *node {
            true => Ok(false),
            false => Err(Error::NameTaken(node.clone())),
        }
    }

    /// A node's credentials, which are made if need be.
    pub fn credentials(&self, node: &Identity) -> Result<Credentials, Error> {
        self.add(node, DEFAULT_VALIDITY)?;
        Credentials::load(&self.file_of(&node.name), Expected::AnyOf(&Role::ALL))
    }

    /// Certifies a node's key anew. The node keeps its key, so that revoking the key covers its
    /// earlier certificates too.
    pub fn renew(&self, name: &WorkerName, validity: Duration) -> Result<(), Error> {
        let (file, info) = self.node(name)?;
        self.certify(&info.identity, &key_in(&file)?, validity)
    }

    /// Lists a node's key as revoked, and removes its file.
    pub fn revoke(&self, name: &WorkerName) -> Result<(), Error> {
        let (file, info) = self.node(name)?;
        let mut trust = self.trust()?;
        trust.revoked.push(info.key);
        self.publish(&trust)?;
        fs::remove_file(&file.path).map_err(|source| Error::Write { file: file.path, source })
    }

    pub fn list(&self) -> Result<Vec<Issued>, Error> {
        self.checked_against(self.trust()?)
    }

    /// Makes a new CA, which signs from now on. Those before it are still trusted.
    pub fn rotate(&self) -> Result<(), Error> {
        let key = KeyPair::generate()?;
        let certificate = profile::authority(CA_NAME, &key).self_signed(&key)?;
        let is_first = !self.dir.join(TRUST_FILE).exists();
        let mut trust = if is_first { Trust::default() } else { self.trust()? };
        trust.authorities.insert(0, certificate.der().clone());
        self.publish(&trust)?;
        let text = key.serialize_pem() + &certificate.pem();
        files::write(&self.dir.join(KEY_FILE), &text, PRIVATE)?;
        self.add_renewer().map(drop)
    }

    /// Gives the CA a renewer, whose key then goes into each control node's file that is written.
    /// Returns false if the CA has one already.
    pub fn add_renewer(&self) -> Result<bool, Error> {
        let file = File::read(&self.dir.join(KEY_FILE))?;
        if Renewer::in_file(&file)?.is_some() {
            return Ok(false);
        }
        let renewer = Renewer::generate()?;
        let mut trust = self.trust()?;
        let certificate = renewer.certificate()?;
        let added = files::encode([renewer.key(), files::block(&certificate)]);
        trust.authorities.push(certificate);
        self.publish(&trust)?;
        let text = format!("{}\n{added}", String::from_utf8_lossy(&file.bytes).trim_end());
        files::write(&file.path, &text, PRIVATE).map(|()| true)
    }

    /// Stops trusting every CA but the one that signs, and its renewer.
    pub fn retire(&self) -> Result<(), Error> {
        let authorities = File::read(&self.dir.join(KEY_FILE))?.certificates()?;
        let trust = Trust { authorities, revoked: self.trust()?.revoked };
        let mut issued = self.checked_against(trust.clone())?.into_iter();
        match issued.find(|it| matches!(it.flaw, Some(BadCertificate::OtherAuthority))) {
            Some(not_renewed) => Err(Error::NotRenewed(not_renewed.identity)),
            None => self.publish(&trust),
        }
    }

    /// Makes `site.pem`, for `hosts` and the previews under each.
    pub fn certify_site(&self, hosts: &[String], validity: Duration) -> Result<PathBuf, Error> {
        let mut names = Vec::new();
        for typed in hosts {
            let host = typed.trim().to_ascii_lowercase();
            let host = host.trim_start_matches("*.").trim_end_matches('.');
            match ServerName::try_from(host).map_err(|_| Error::Host(typed.clone()))? {
                ServerName::DnsName(_) => names.extend([host.to_owned(), format!("*.{host}")]),
                _ => names.push(host.to_owned()),
            }
        }
        let text = self.sign(profile::site(names, validity)?, &KeyPair::generate()?)?;
        let file = self.dir.join(SITE_FILE);
        files::write(&file, &text, PRIVATE).map(|()| file)
    }

    /// What a client of `site.pem` should trust, in PEM. It has this machine's roots too, since the
    /// variables that name such a file replace those for every program in the shell.
    pub fn roots_for_clients(&self) -> Result<String, Error> {
        let mut roots = self.trust()?.authorities;
        roots.retain(|der| !Renewer::is_certificate_of_one(der));
        for root in rustls_native_certs::load_native_certs().certs {
            if !roots.contains(&root) {
                roots.push(root);
            }
        }
        Ok(files::encode(roots.iter().map(files::block)))
    }

    fn certify(&self, node: &Identity, key: &KeyPair, validity: Duration) -> Result<(), Error> {
        let mut text = self.sign(profile::node(node, validity)?, key)?;
        if node.role == Role::Control {
            let renewer = Renewer::in_file(&File::read(&self.dir.join(KEY_FILE))?)?;
            text += &files::encode(renewer.map(|renewer| renewer.key()));
        }
        files::write(&self.file_of(&node.name), &text, PRIVATE)
    }

    /// Signs a certificate for `key`, and returns both in PEM.
    fn sign(&self, params: CertificateParams, key: &KeyPair) -> Result<String, Error> {
        let signer = key_in(&File::read(&self.dir.join(KEY_FILE))?)?;
        let issuer = Issuer::new(profile::authority(CA_NAME, &signer), signer);
        Ok(key.serialize_pem() + &params.signed_by(key, &issuer)?.pem())
    }

    fn node(&self, name: &WorkerName) -> Result<(File, CertificateInfo), Error> {
        let unknown = || Error::UnknownNode(name.to_string());
        let path = Some(self.file_of(name)).filter(|path| path.exists()).ok_or_else(unknown)?;
        let file = File::read(&path)?;
        let info = CertificateInfo::of(&file.certificates()?[0]).ok_or_else(unknown)?;
        Ok((file, info))
    }

    fn nodes(&self) -> Result<Vec<(CertificateDer<'static>, CertificateInfo)>, Error> {
        let unreadable = |source| Error::Read { file: self.dir.clone(), source };
        let mut nodes = Vec::new();
        for entry in fs::read_dir(&self.dir).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            if path.extension().is_some_and(|extension| extension == "pem") {
                let first = File::read(&path)?.certificates().into_iter().flatten().next();
                let node = first.and_then(|der| CertificateInfo::of(&der).map(|info| (der, info)));
                nodes.extend(node.filter(|(_, info)| self.file_of(&info.identity.name) == path));
            }
        }
        nodes.sort_by(|a, b| a.1.identity.cmp(&b.1.identity));
        Ok(nodes)
    }

    fn checked_against(&self, trust: Trust) -> Result<Vec<Issued>, Error> {
        let checker =
            trust.checker().ok_or_else(|| Error::lacks(&self.dir.join(TRUST_FILE), "CA"))?;
        let issued = |(der, CertificateInfo { identity, expires, .. })| Issued {
            identity,
            expires,
            flaw: checker.accept_original(&der).err(),
        };
        Ok(self.nodes()?.into_iter().map(issued).collect())
    }

    fn trust(&self) -> Result<Trust, Error> {
        Trust::read(&File::read(&self.dir.join(TRUST_FILE))?)
    }

    fn publish(&self, trust: &Trust) -> Result<(), Error> {
        files::write(&self.dir.join(TRUST_FILE), &trust.encode(), 0o644)
    }

    /// Keeps a secret of the region's beside its certificates. One that is there is never replaced.
    pub fn keep_secret(&self, name: &str, make: impl FnOnce() -> String) -> Result<PathBuf, Error> {
        let file = self.dir.join(name);
        if !file.exists() {
            files::write(&file, &make(), PRIVATE)?;
        }
        Ok(file)
    }
}

fn key_in(file: &File) -> Result<KeyPair, Error> {
    KeyPair::try_from(&file.key()?).map_err(|_| file.lacks("private key"))
}
