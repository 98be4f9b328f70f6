//! The CA whose key the control nodes have, so that a region can renew its certificates.
//!
//! The renewer is listed in `ca.pem` like the region's own CA. But a node trusts it only for a key
//! and an identity that the region's CA has certified too, so it can bring no new node into the
//! region, and cannot get round a revocation.

use pem::Pem;
use rcgen::{
    CertificateParams, CidrSubnet, GeneralSubtree, Issuer, KeyPair, NameConstraints,
    PKCS_ECDSA_P256_SHA256, PKCS_ECDSA_P384_SHA384, PublicKeyData, SignatureAlgorithm,
};
use rustls::pki_types::CertificateDer;

use crate::certificate::{CertificateInfo, NODE_HOST};
use crate::files::File;
use crate::{Error, profile};

const NAME: &str = "Forkyard renewer";
/// This is not a private key's usual label, so that no reader takes the renewer's key for that of
/// the file's certificate.
const KEY_LABEL: &str = "RENEWER KEY";

pub struct Renewer(KeyPair);

impl Renewer {
    pub fn generate() -> Result<Self, Error> {
        Ok(Self(KeyPair::generate()?))
    }

    pub fn in_file(file: &File) -> Result<Option<Self>, Error> {
        let unusable = || file.lacks("renewer's key");
        let blocks = pem::parse_many(&file.bytes).map_err(|_| unusable())?;
        let block = blocks.iter().find(|block| block.tag() == KEY_LABEL);
        let key = block.map(|block| KeyPair::try_from(block.contents()).map_err(|_| unusable()));
        Ok(key.transpose()?.map(Self))
    }

    pub fn is_certificate_of_one(der: &CertificateDer) -> bool {
        let is_named = |subject: &[u8]| subject.windows(NAME.len()).any(|it| it == NAME.as_bytes());
        webpki::anchor_from_trusted_cert(der).is_ok_and(|anchor| is_named(&anchor.subject))
    }

    pub fn key(&self) -> Pem {
        Pem::new(KEY_LABEL, self.0.serialize_der())
    }

    pub fn certificate(&self) -> Result<CertificateDer<'static>, Error> {
        Ok(self.profile().self_signed(&self.0)?.into())
    }

    /// A certificate for the same key and identity, which lasts as long as `original` did.
    pub fn renew(&self, original: &CertificateInfo) -> Result<CertificateDer<'static>, Error> {
        let point =
            Point::in_key(&original.key).ok_or(rcgen::Error::UnsupportedSignatureAlgorithm)?;
        let params = profile::node(&original.identity, original.validity)?;
        Ok(params.signed_by(&point, &Issuer::new(self.profile(), &self.0))?.into())
    }

    /// Clients trust `ca.pem` too, so the renewer's name constraints let it certify no address, and
    /// no host that they would call.
    fn profile(&self) -> CertificateParams {
        let addresses = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
        let mut params = profile::authority(NAME, &self.0);
        params.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName(NODE_HOST.to_owned())],
            excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).into(),
        });
        params
    }
}

/// An ECDSA public key, as rcgen takes it.
struct Point<'a>(&'a [u8], &'static SignatureAlgorithm);

impl<'a> Point<'a> {
    /// A SubjectPublicKeyInfo ends in its point, whose length depends on the curve.
    fn in_key(key: &'a [u8]) -> Option<Self> {
        let curves = [(97, &PKCS_ECDSA_P384_SHA384), (65, &PKCS_ECDSA_P256_SHA256)];
        curves.into_iter().find_map(|(bytes, curve)| {
            let point = Self(&key[key.len().checked_sub(bytes)?..], curve);
            (point.subject_public_key_info() == key).then_some(point)
        })
    }
}

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.1
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;
    use crate::trust::{TRUST_FILE, Trust};
    use crate::{Authority, BadCertificate, DEFAULT_VALIDITY};

    #[test]
    fn its_key_makes_no_new_node_and_no_site_and_undoes_no_revocation() {
        let dir = tempfile::tempdir().unwrap();
        let authority = Authority::create_or_open(dir.path()).unwrap();
        let file = |name: &str| File::read(&dir.path().join(name)).unwrap();
        let checker = || Trust::read(&file(TRUST_FILE)).unwrap().checker().unwrap();
        let [control, worker] = ["control-1", "worker-1"].map(|name| {
            authority.add(&name.parse().unwrap(), DEFAULT_VALIDITY).unwrap();
            file(&format!("{name}.pem")).certificates().unwrap().remove(0)
        });
        assert!(Renewer::in_file(&file("worker-1.pem")).unwrap().is_none());
        let renewer = Renewer::in_file(&file("control-1.pem")).unwrap().unwrap();
        let info = || CertificateInfo::of(&worker).unwrap();

        let renewed = [renewer.renew(&info()).unwrap(), worker.clone()];
        assert_eq!(checker().accept(&renewed).unwrap().shown.validity, DEFAULT_VALIDITY);
        let promoted = CertificateInfo { identity: "gateway-1".parse().unwrap(), ..info() };
        let rekeyed = CertificateInfo {
            key: KeyPair::generate().unwrap().subject_public_key_info(),
            ..info()
        };
        for other in [promoted, rekeyed] {
            let made = renewer.renew(&other).unwrap();
            for original in [None, Some(&made), Some(&worker), Some(&control)] {
                let chain = Vec::from_iter([&made].into_iter().chain(original).cloned());
                assert!(checker().accept(&chain).is_err());
            }
        }
        authority.revoke(&info().identity.name).unwrap();
        assert!(matches!(checker().accept(&renewed), Err(BadCertificate::Revoked)));

        let client =
            WebPkiServerVerifier::builder_with_provider(checker().roots, crate::provider());
        let client = client.build().unwrap();
        for (host, is_trusted) in [(NODE_HOST, true), ("a.test", false), ("192.0.2.1", false)] {
            let site = profile::site(vec![host.into()], DEFAULT_VALIDITY).unwrap();
            let issuer = Issuer::new(renewer.profile(), &renewer.0);
            let site = site.signed_by(&KeyPair::generate().unwrap(), &issuer).unwrap();
            let name = host.try_into().unwrap();
            let verdict = client.verify_server_cert(site.der(), &[], &name, &[], UnixTime::now());
            assert_eq!(verdict.is_ok(), is_trusted, "{host}: {verdict:?}");
        }
    }
}
