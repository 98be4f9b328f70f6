//! A region's CA, and the folder of all that it has made.
//!
//! ```text
//! ca.key      the CA's key and certificate, which no node needs
//! ca.pem      what every node trusts
//! NAME.pem    a node's key and certificate
//! site.pem    a gateway's for its clients, if it has none from a public CA
//! ```
//!
//! One process at a time holds a lock on the folder. Each file is replaced whole, and `ca.pem` before
//! any that depends on it, so a command that is cut short can be given again.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use forkyard_model::WorkerName;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose, SanType,
};
use rustls::pki_types::{CertificateDer, ServerName};

use crate::certificate::{Claims, NODE_HOST, NODE_SCHEME};
use crate::files::File;
use crate::trust::{TRUST_FILE, Trust};
use crate::{Credentials, Error, Expected, Flaw, Identity, Role};

pub const DEFAULT_VALIDITY: Duration = DAY.saturating_mul(365);

const DAY: Duration = Duration::from_secs(86_400);
const CA_VALIDITY: Duration = DAY.saturating_mul(30 * 365);
const KEY_FILE: &str = "ca.key";
const SITE_FILE: &str = "site.pem";
const PRIVATE: u32 = 0o600;

pub struct Authority {
    dir: PathBuf,
    _lock: fs::File,
}

/// A node's certificate, as it is in the folder.
pub struct Issued {
    pub identity: Identity,
    pub expires: SystemTime,
    /// Why nodes with the folder's `ca.pem` refuse it.
    pub flaw: Option<Flaw>,
}

impl Authority {
    /// Makes the folder and the CA, unless they are there.
    pub fn found(dir: &Path) -> Result<Self, Error> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        made.map_err(|source| Error::Write { file: dir.to_owned(), source })?;
        let authority = Self::lock(dir)?;
        if !dir.join(KEY_FILE).exists() {
            // It is a node's copy, which a new CA would cut off from its region.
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

    /// Gives a node a key and a certificate. False if it has them already.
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

    /// Certifies a node's key anew. It keeps the key, so that revoking that covers its past too.
    pub fn renew(&self, name: &WorkerName, validity: Duration) -> Result<(), Error> {
        let (file, claims) = self.node(name)?;
        self.certify(&claims.identity, &key_in(&file)?, validity)
    }

    /// Lists a node's key as revoked, and removes its file.
    pub fn revoke(&self, name: &WorkerName) -> Result<(), Error> {
        let ((file, claims), mut trust) = (self.node(name)?, self.trust()?);
        trust.revoked.push(claims.key);
        self.publish(&trust)?;
        fs::remove_file(&file.path).map_err(|source| Error::Write { file: file.path, source })
    }

    pub fn list(&self) -> Result<Vec<Issued>, Error> {
        self.judged_by(self.trust()?)
    }

    /// Makes a new CA, which signs from now on. Those before it are still trusted.
    pub fn rotate(&self) -> Result<(), Error> {
        let key = KeyPair::generate()?;
        let certificate = authority_of(&key).self_signed(&key)?;
        let is_first = !self.dir.join(TRUST_FILE).exists();
        let mut trust = if is_first { Trust::default() } else { self.trust()? };
        trust.authorities.insert(0, certificate.der().clone());
        self.publish(&trust)?;
        self.write(self.dir.join(KEY_FILE), key.serialize_pem() + &certificate.pem(), PRIVATE)
    }

    /// Stops trusting every CA but the one that signs.
    pub fn retire(&self) -> Result<(), Error> {
        let authorities = File::read(&self.dir.join(KEY_FILE))?.certificates()?;
        let trust = Trust { authorities, revoked: self.trust()?.revoked };
        let mut issued = self.judged_by(trust.clone())?.into_iter();
        match issued.find(|it| matches!(it.flaw, Some(Flaw::OtherAuthority))) {
            Some(stranded) => Err(Error::NotRenewed(stranded.identity)),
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
        let mut params = named("Forkyard gateway", validity);
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.extended_key_usages = vec![ServerAuth];
        let file = self.dir.join(SITE_FILE);
        self.sign(params, &KeyPair::generate()?, file.clone()).map(|()| file)
    }

    fn certify(&self, node: &Identity, key: &KeyPair, validity: Duration) -> Result<(), Error> {
        let mut params = named(node.name.as_str(), validity);
        let uri = SanType::URI(format!("{NODE_SCHEME}{node}").try_into()?);
        params.subject_alt_names = vec![SanType::DnsName(NODE_HOST.try_into()?), uri];
        params.extended_key_usages = vec![ServerAuth, ClientAuth];
        self.sign(params, key, self.file_of(&node.name))
    }

    fn sign(&self, mut params: CertificateParams, key: &KeyPair, to: PathBuf) -> Result<(), Error> {
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.use_authority_key_identifier_extension = true;
        let signer = key_in(&File::read(&self.dir.join(KEY_FILE))?)?;
        let certificate = params.signed_by(key, &Issuer::new(authority_of(&signer), signer))?;
        self.write(to, key.serialize_pem() + &certificate.pem(), PRIVATE)
    }

    fn node(&self, name: &WorkerName) -> Result<(File, Claims), Error> {
        let unknown = || Error::UnknownNode(name.to_string());
        let path = Some(self.file_of(name)).filter(|path| path.exists()).ok_or_else(unknown)?;
        let file = File::read(&path)?;
        let claims = Claims::of(&file.certificates()?[0]).ok_or_else(unknown)?;
        Ok((file, claims))
    }

    fn nodes(&self) -> Result<Vec<(CertificateDer<'static>, Claims)>, Error> {
        let unreadable = |source| Error::Read { file: self.dir.clone(), source };
        let mut nodes = Vec::new();
        for entry in fs::read_dir(&self.dir).map_err(unreadable)? {
            let path = entry.map_err(unreadable)?.path();
            if path.extension().is_some_and(|extension| extension == "pem") {
                let first = File::read(&path)?.certificates().into_iter().flatten().next();
                let node = first.and_then(|der| Claims::of(&der).map(|claims| (der, claims)));
                nodes
                    .extend(node.filter(|(_, claims)| self.file_of(&claims.identity.name) == path));
            }
        }
        nodes.sort_by(|a, b| a.1.identity.cmp(&b.1.identity));
        Ok(nodes)
    }

    fn judged_by(&self, trust: Trust) -> Result<Vec<Issued>, Error> {
        let judge = trust.judge().ok_or_else(|| Error::lacks(&self.dir.join(TRUST_FILE), "CA"))?;
        let issued = |(der, Claims { identity, expires, .. })| Issued {
            identity,
            expires,
            flaw: judge.accept(&der).err(),
        };
        Ok(self.nodes()?.into_iter().map(issued).collect())
    }

    fn trust(&self) -> Result<Trust, Error> {
        Trust::read(&File::read(&self.dir.join(TRUST_FILE))?)
    }

    fn publish(&self, trust: &Trust) -> Result<(), Error> {
        self.write(self.dir.join(TRUST_FILE), trust.encode(), 0o644)
    }

    /// Keeps a secret of the region's beside its certificates. One that is there is never replaced.
    pub fn keep_secret(&self, name: &str, make: impl FnOnce() -> String) -> Result<PathBuf, Error> {
        let file = self.dir.join(name);
        if !file.exists() {
            self.write(file.clone(), make(), PRIVATE)?;
        }
        Ok(file)
    }

    fn write(&self, file: PathBuf, text: String, mode: u32) -> Result<(), Error> {
        let write = || {
            let mut new = tempfile::NamedTempFile::new_in(&self.dir)?;
            new.write_all(text.as_bytes())?;
            new.as_file().set_permissions(Permissions::from_mode(mode))?;
            new.as_file().sync_all()?;
            new.persist(&file).map(drop).map_err(io::Error::from)
        };
        write().map_err(|source| Error::Write { file, source })
    }
}

fn key_in(file: &File) -> Result<KeyPair, Error> {
    KeyPair::try_from(&file.key()?).map_err(|_| file.lacks("private key"))
}

fn named(name: &str, validity: Duration) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), SystemTime::now());
    params.distinguished_name.push(DnType::CommonName, name);
    // For a host whose clock is behind.
    params.not_before = (now - DAY).into();
    params.not_after = (now + validity).into();
    params
}

/// A CA is named after its key, so that no two have one name.
fn authority_of(key: &KeyPair) -> CertificateParams {
    let tail: Vec<_> = key.public_key_raw().iter().rev().take(8).copied().collect();
    let mut params = named(&format!("Forkyard CA {}", hex::encode(tail)), CA_VALIDITY);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}
