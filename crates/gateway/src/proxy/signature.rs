//! The signature in an upload or download URL, which stands in for the access token.

use std::borrow::Cow;

use axum::extract::Request;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use http::uri::InvalidUri;
use http::{Method, Uri};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

const SIGNED: [&str; 2] = ["path", "username"];

#[derive(Clone)]
pub struct Signature {
    /// `None` if the signature is malformed.
    pub digest: Option<[u8; 32]>,
    /// A hash that has been fed all that comes before the token, so that trying a token is cheap
    /// however long the path is.
    prefix: Sha256,
    expiry: Option<i64>,
}

impl Signature {
    pub fn of(request: &Request) -> Option<Self> {
        let operation = match (request.method(), request.uri().path()) {
            (&Method::GET, "/files") => "read",
            (&Method::POST, "/files") => "write",
            _ => return None,
        };
        let parameter = |name| parameter(request.uri(), name);
        let digest = decode(&parameter("signature")?);
        let (digest, expiry) = match parameter("signature_expiration").map(|text| text.parse()) {
            Some(Err(_)) => (None, None),
            expiry => (digest, expiry.and_then(Result::ok)),
        };
        let [path, user] = SIGNED.map(|name| parameter(name).unwrap_or_default());
        let prefix = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
        Some(Self { digest, prefix, expiry })
    }

    pub fn has_expired(&self) -> bool {
        self.expiry.is_some_and(|expiry| expiry < jiff::Timestamp::now().as_second())
    }

    pub fn was_made_with(&self, token: &str) -> bool {
        let mut hash = self.prefix.clone().chain_update(token);
        if let Some(expiry) = self.expiry {
            hash.update(format!(":{expiry}"));
        }
        self.digest.is_some_and(|digest| digest.ct_eq(&hash.finalize()[..]).into())
    }
}

/// Returns the URI that the guest is sent. It has only the signed parameters, and not the
/// signature, which a fork would inherit.
pub fn unsigned(uri: &Uri) -> Result<Uri, InvalidUri> {
    let pairs = SIGNED.into_iter().filter_map(|name| Some((name, parameter(uri, name)?)));
    form_urlencoded::Serializer::for_suffix(format!("{}?", uri.path()), uri.path().len() + 1)
        .extend_pairs(pairs)
        .finish()
        .parse()
}

fn parameter<'a>(uri: &'a Uri, wanted: &str) -> Option<Cow<'a, str>> {
    form_urlencoded::parse(uri.query()?.as_bytes())
        .find(|(name, value)| name == wanted && !value.is_empty())
        .map(|(_, value)| value)
}

fn decode(text: &str) -> Option<[u8; 32]> {
    // A '+' that lost its escape on the way arrives as a space.
    STANDARD_NO_PAD.decode(text.strip_prefix("v1_")?.replace(' ', "+")).ok()?.try_into().ok()
}
