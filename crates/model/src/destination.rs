//! Where a guest's traffic may be going: a range of addresses, or a domain.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::InvalidName;

const MAX_DOMAIN_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A domain in lower case: `a.b`, or `*.a.b`, which matches the subdomains of `a.b` at any depth
/// but not `a.b` itself.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct DomainPattern(String);

impl DomainPattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_wildcard(&self) -> bool {
        self.0.starts_with('*')
    }

    /// Letter case and a final dot do not matter.
    pub fn matches(&self, host: &str) -> bool {
        let host = host.strip_suffix('.').unwrap_or(host).as_bytes();
        match self.0.strip_prefix('*').map(str::as_bytes) {
            None => host.eq_ignore_ascii_case(self.0.as_bytes()),
            Some(tail) => {
                host.len() > tail.len()
                    && host[host.len() - tail.len()..].eq_ignore_ascii_case(tail)
            }
        }
    }
}

impl FromStr for DomainPattern {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let pattern = text.trim();
        let pattern = pattern.strip_suffix('.').unwrap_or(pattern);
        let domain = pattern.strip_prefix("*.").unwrap_or(pattern);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        // Without this check, a mistyped address would pass for a domain, and its rule would never
        // apply.
        let ends_in_a_word =
            domain.rsplit('.').next().is_some_and(|last| !last.bytes().all(|b| b.is_ascii_digit()));
        if domain.len() > MAX_DOMAIN_BYTES || !domain.split('.').all(is_label) || !ends_in_a_word {
            let expected = "a name in ASCII, such as example.com or *.example.com, with no scheme, \
                            port or path";
            return Err(InvalidName::new("domain", text, expected));
        }
        Ok(Self(pattern.to_ascii_lowercase()))
    }
}

impl TryFrom<String> for DomainPattern {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        text.parse()
    }
}

impl fmt::Display for DomainPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Destination {
    /// A range of addresses. Its host bits are zero.
    Range(IpNet),
    Domain(DomainPattern),
}

impl Destination {
    /// Whether the destination covers traffic to `address` under `name`, where either may be
    /// unknown.
    pub fn covers(&self, address: Option<IpAddr>, name: Option<&str>) -> bool {
        match self {
            Self::Range(range) => address.is_some_and(|it| range.contains(&it.to_canonical())),
            Self::Domain(pattern) => name.is_some_and(|name| pattern.matches(name)),
        }
    }

    /// `0.0.0.0/0` is the SDKs' word for all traffic, so it covers IPv6 too.
    pub fn is_everything(&self) -> bool {
        matches!(self, Self::Range(IpNet::V4(range)) if range.prefix_len() == 0)
    }
}

impl FromStr for Destination {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let word = text.trim();
        let address = word.parse::<IpAddr>().map(|address| address.to_canonical().into());
        if let Some(range) = address.ok().or_else(|| word.parse::<IpNet>().ok()) {
            return Ok(Self::Range(range.trunc()));
        }
        word.parse().map(Self::Domain).map_err(|_| {
            let expected = "an IP address, a CIDR block, or a domain in ASCII such as example.com \
                            or *.example.com, with no scheme, port or path";
            InvalidName::new("destination", text, expected)
        })
    }
}

impl TryFrom<String> for Destination {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        destination.to_string()
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(one) if one.prefix_len() == one.max_prefix_len() => one.addr().fmt(f),
            Self::Range(range) => range.fmt(f),
            Self::Domain(pattern) => pattern.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_read_as_typed_and_written_one_way() {
        for (typed, written) in [
            (" 192.0.2.1\r\n", "192.0.2.1"),
            ("192.0.2.77/24", "192.0.2.0/24"),
            ("::ffff:192.0.2.1", "192.0.2.1"),
            ("2001:DB8::1/32", "2001:db8::/32"),
            ("*.Example.TEST.", "*.example.test"),
        ] {
            assert_eq!(typed.parse::<Destination>().unwrap().to_string(), written);
        }
        let long = "a.".repeat(127) + "a";
        let wrong = ["", "*", "a.*.b", "*a.b", "a..b", "a.b:443", "https://a.b", "é.test", &long];
        for text in wrong.into_iter().chain(["192.0.2.256", "192.0.2", "192.0.2.0/33"]) {
            assert!(text.parse::<Destination>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_wildcard_has_subdomains_at_any_depth_and_nothing_else() {
        let matches = |pattern: &str, host| pattern.parse::<DomainPattern>().unwrap().matches(host);
        assert!(matches("*.a.test", "x.a.test") && matches("*.a.test", "y.X.A.test."));
        assert!(matches("a.test", "A.test.") && !matches("a.test", "x.a.test"));
        for host in ["a.test", "xa.test", ".a.test", "x.a.test.b", "é", ""] {
            assert!(!matches("*.a.test", host), "{host}");
        }
    }
}
