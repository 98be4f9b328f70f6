//! What each kind of certificate says, before it is signed.

use std::time::{Duration, SystemTime};

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, KeyUsagePurpose, SanType};

use crate::certificate::{BACKDATED, DAY, NODE_HOST, NODE_SCHEME};
use crate::{Error, Identity};

const CA_VALIDITY: Duration = DAY.saturating_mul(30 * 365);

/// A CA is named after its key, so that no two have one name.
pub fn authority(kind: &str, key: &KeyPair) -> CertificateParams {
    let tail: Vec<_> = key.public_key_raw().iter().rev().take(8).copied().collect();
    let mut params = named(&format!("{kind} {}", hex::encode(tail)), CA_VALIDITY);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

pub fn node(node: &Identity, validity: Duration) -> Result<CertificateParams, Error> {
    let mut params = leaf(node.name.as_str(), validity);
    let uri = SanType::URI(format!("{NODE_SCHEME}{node}").try_into()?);
    params.subject_alt_names = vec![SanType::DnsName(NODE_HOST.try_into()?), uri];
    params.extended_key_usages = vec![ServerAuth, ClientAuth];
    Ok(params)
}

pub fn site(hosts: Vec<String>, validity: Duration) -> Result<CertificateParams, Error> {
    let mut params = leaf("Forkyard gateway", validity);
    params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
    params.extended_key_usages = vec![ServerAuth];
    Ok(params)
}

fn leaf(name: &str, validity: Duration) -> CertificateParams {
    let mut params = named(name, validity);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.use_authority_key_identifier_extension = true;
    params
}

fn named(name: &str, validity: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    let now = SystemTime::now();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (now - BACKDATED).into();
    params.not_after = (now + validity).into();
    params
}
