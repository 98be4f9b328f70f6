//! The certificate authority that guests trust, and nothing else does.
//!
//! A process loads its roots once, and may then be forked, paused and moved for months. So the
//! authority's key is derived from a secret of the region's, and is the same on every worker for
//! good.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, SerialNumber,
    date_time_ymd,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};

/// A P-256 key in PKCS #8, up to the 32 bytes of its scalar.
const KEY_PREFIX: [u8; 35] = [
    0x30, 0x41, 0x02, 0x01, 0x00, 0x30, 0x13, 0x06, 0x07, 0x2a, 0x86, 0x48, 0xce, 0x3d, 0x02, 0x01,
    0x06, 0x08, 0x2a, 0x86, 0x48, 0xce, 0x3d, 0x03, 0x01, 0x07, 0x04, 0x27, 0x30, 0x25, 0x02, 0x01,
    0x01, 0x04, 0x20,
];
/// A site's certificate is good for this long either side of now.
const LEEWAY: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Authority {
    pub public: forkyard_agent_protocol::egress::Authority,
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The one key in the certificates of all the sites that this worker intercepts.
    site_key: KeyPair,
}

impl Authority {
    pub fn derive(seed: &[u8; 32]) -> Result<Self, rcgen::Error> {
        let mut scalar = blake3::derive_key("forkyard egress authority 1", seed);
        // Clearing the top bit keeps the scalar under the order of the curve.
        scalar[0] &= 0x7f;
        let key = PrivatePkcs8KeyDer::from([&KEY_PREFIX[..], &scalar].concat());
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ECDSA_P256_SHA256)?;
        let fingerprint = blake3::hash(key.public_key_raw()).to_hex()[..16].to_owned();

        let mut params = CertificateParams::default();
        params.distinguished_name = named(&format!("Forkyard egress {fingerprint}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_before = date_time_ymd(2020, 1, 1);
        params.not_after = date_time_ymd(2120, 1, 1);
        let issuer = CertifiedIssuer::self_signed(params, key)?;
        let public = forkyard_agent_protocol::egress::Authority { fingerprint, pem: issuer.pem() };
        Ok(Self { public, issuer, site_key: KeyPair::generate()? })
    }

    pub fn issue_for(
        &self,
        name: &str,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let now = date_time_ymd(1970, 1, 1) + since_1970;
        let mut params = CertificateParams::new([name.to_owned()])?;
        params.distinguished_name = named("Forkyard egress");
        params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
        params.not_before = now - LEEWAY;
        params.not_after = now + LEEWAY;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python's strict checks require this extension.
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&self.site_key, &self.issuer)?;
        Ok((certificate.into(), PrivatePkcs8KeyDer::from(self.site_key.serialize_der()).into()))
    }
}

fn named(name: &str) -> DistinguishedName {
    let mut named = DistinguishedName::new();
    named.push(DnType::CommonName, name);
    named
}

/// Guests in snapshots trust the key that an earlier release derived.
#[test]
fn a_seed_gives_the_same_key_in_every_release() {
    let fingerprint = |seed| Authority::derive(&[seed; 32]).unwrap().public.fingerprint;
    assert_eq!(fingerprint(1), "f4ad540cd44e4195");
    assert_ne!(fingerprint(2), fingerprint(1));
}
