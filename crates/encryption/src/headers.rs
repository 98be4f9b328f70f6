//! Header rules: checked and sealed at a gateway, and opened on a worker with their secrets put in.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::limits::{MAX_HEADER_BYTES, MAX_HEADER_SECRETS, MAX_RULE_HEADERS};
use forkyard_model::{DomainPattern, HeaderRule, Rules, Sealed, SecretRef, TeamName};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::placeholder::Piece;
use crate::{Error, Keys, Placeholder, Purpose};

/// No rule may set these headers, because they say where a request goes or where it ends.
const RESERVED: [&str; 10] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Each domain's header names and values, as their owner gave them.
pub type PlainRules = BTreeMap<DomainPattern, Vec<(String, String)>>;

/// A sandbox's header rules, opened. Their values are marked sensitive, so `Debug` prints none of
/// them.
#[derive(Debug, Default)]
pub struct Headers(Vec<(DomainPattern, Vec<Header>)>);

#[derive(Debug)]
struct Header {
    name: HeaderName,
    /// The value is absent if a secret that it names does not exist.
    value: Option<HeaderValue>,
    /// What a request must send in order to get the value, if the rule has a randomized
    /// placeholder.
    required_value: Option<HeaderValue>,
}

#[derive(Debug, thiserror::Error)]
#[error("the rule for the header {0} names a secret that does not exist; create it")]
pub struct MissingSecret(HeaderName);

impl Headers {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|(_, headers)| headers.is_empty())
    }

    /// Whether requests to `host` are changed.
    pub fn covers(&self, host: &str) -> bool {
        !self.rule_for(host).is_empty()
    }

    /// Sets a request's headers. `host` must be the name that the server has proved. After an
    /// error, the request must not be sent.
    pub fn apply(&self, host: &str, request: &mut HeaderMap) -> Result<(), MissingSecret> {
        for Header { name, value, required_value } in self.rule_for(host) {
            if required_value
                .as_ref()
                .is_some_and(|asked| !request.get_all(name).iter().eq([asked]))
            {
                request.remove(name);
            } else {
                request.insert(name, value.clone().ok_or_else(|| MissingSecret(name.clone()))?);
            }
        }
        Ok(())
    }

    /// Returns the rule for exactly this host, or else that of the longest wildcard. Rules are not
    /// merged.
    fn rule_for(&self, host: &str) -> &[Header] {
        let matching = self.0.iter().filter(|(domain, _)| domain.matches(host));
        let best =
            matching.max_by_key(|(domain, _)| (!domain.is_wildcard(), domain.as_str().len()));
        best.map_or(&[], |(_, headers)| headers)
    }
}

impl Keys {
    /// Checks and seals a team's rules. If a domain has several values for a header, the last
    /// counts, unless one has a randomized placeholder, which is an error.
    pub fn seal_rules(&self, team: &TeamName, plain: &PlainRules) -> Result<Rules, Error> {
        let mut rules = Rules::new();
        for (domain, headers) in plain {
            if headers.len() > MAX_RULE_HEADERS {
                let cause = format!("the rules for {domain} have over {MAX_RULE_HEADERS} headers");
                return Err(Error::Rule(cause));
            }
            let mut sealed = BTreeMap::new();
            for (name, value) in headers {
                let name = name.trim().to_ascii_lowercase();
                let value = value.trim();
                let wrong =
                    |why| Error::Rule(format!("the header `{name:.64}` for {domain} {why}"));
                let secrets = check(&name, value).map_err(wrong)?;
                let is_randomized = secrets.iter().any(Placeholder::is_randomized);
                if sealed.get(&name).is_some_and(|(_, other)| is_randomized || *other) {
                    return Err(wrong("has a randomized placeholder, so give it once".into()));
                }
                let value = self.seal(team, Purpose::Header(domain, &name), value)?;
                let secrets: BTreeSet<_> = secrets.iter().map(Placeholder::reference).collect();
                sealed.insert(name.clone(), (HeaderRule { name, value, secrets }, is_randomized));
            }
            rules.insert(domain.clone(), sealed.into_values().map(|(rule, _)| rule).collect());
        }
        Ok(rules)
    }

    pub fn open_headers(
        &self,
        team: &TeamName,
        rules: &Rules,
        secrets: &BTreeMap<SecretRef, Sealed>,
    ) -> Result<Headers, Error> {
        let mut values = BTreeMap::new();
        for (secret, sealed) in secrets {
            values.insert(*secret, self.open(team, Purpose::Secret(*secret), sealed)?);
        }
        let mut opened = Vec::new();
        for (domain, headers) in rules {
            let open = |HeaderRule { name, value, .. }: &HeaderRule| {
                let place = Purpose::Header(domain, name);
                let header = fill(name, &self.open(team, place, value)?, &values);
                header.ok_or_else(|| Error::Damaged(place.to_string()))
            };
            opened.push((domain.clone(), headers.iter().map(open).collect::<Result<_, _>>()?));
        }
        Ok(Headers(opened))
    }
}

/// Checks one header, and returns its value's placeholders. The error completes "the header ...".
fn check(name: &str, value: &str) -> Result<Vec<Placeholder>, String> {
    if HeaderName::try_from(name).is_err() {
        return Err("has a name that HTTP does not allow".into());
    } else if RESERVED.contains(&name) {
        return Err("belongs to the connection, so no rule can set it".into());
    } else if name.len() + value.len() > MAX_HEADER_BYTES {
        return Err(format!("is over {MAX_HEADER_BYTES} bytes"));
    } else if sensitive(value).is_none() {
        return Err("has a line break or another control character".into());
    }
    let secrets = Placeholder::split(value)?.into_iter().filter_map(|piece| match piece {
        Piece::Secret(placeholder) => Some(placeholder),
        Piece::Text(_) => None,
    });
    let secrets: Vec<_> = secrets.collect();
    if secrets.len() > MAX_HEADER_SECRETS {
        return Err(format!("has over {MAX_HEADER_SECRETS} placeholders"));
    }
    Ok(secrets)
}

/// Puts the secrets into a header's value. A secret's own value is never searched for placeholders.
fn fill(name: &str, template: &str, secrets: &BTreeMap<SecretRef, String>) -> Option<Header> {
    let pieces = Placeholder::split(template).ok()?;
    let texts = pieces.iter().map(|piece| match piece {
        Piece::Text(text) => Some(*text),
        Piece::Secret(secret) => secrets.get(&secret.reference()).map(String::as_str),
    });
    let value = match texts.collect::<Option<String>>() {
        Some(text) => Some(sensitive(&text)?),
        None => None,
    };
    let is_randomized = pieces.iter().any(|it| matches!(it, Piece::Secret(s) if s.is_randomized()));
    let required_value = if is_randomized { Some(sensitive(template)?) } else { None };
    Some(Header { name: name.parse().ok()?, value, required_value })
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(text.as_bytes()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(
        rules: &[(&str, &str, &str)],
        secrets: &[(&Placeholder, &str)],
    ) -> Result<Headers, Error> {
        let keys = Keys::parse(&Keys::generate())?;
        let team = TeamName::default();
        let mut plain = PlainRules::new();
        for (domain, name, value) in rules {
            let headers = plain.entry(domain.parse().unwrap()).or_default();
            headers.push((name.to_string(), value.to_string()));
        }
        let secrets = secrets.iter().map(|(placeholder, value)| {
            let secret = placeholder.reference();
            (secret, keys.seal(&team, Purpose::Secret(secret), value).unwrap())
        });
        keys.open_headers(&team, &keys.seal_rules(&team, &plain)?, &secrets.collect())
    }

    /// What becomes of the header `key` in a request to `host` that has these values for it.
    fn sent(headers: &Headers, host: &str, given: &[&str]) -> Result<Vec<String>, MissingSecret> {
        let given = given.iter().map(|it| (HeaderName::from_static("key"), it.parse().unwrap()));
        let mut request: HeaderMap = given.collect();
        headers.apply(host, &mut request)?;
        Ok(request.values().map(|value| value.to_str().unwrap().to_owned()).collect())
    }

    #[test]
    fn the_exact_rule_comes_first_and_then_the_longest_wildcard() {
        let rules =
            [("*.test", "Other", "any"), ("*.a.test", "Key", "sub"), ("x.a.test", "KEY", " own\n")];
        let headers = open(&rules, &[]).unwrap();
        assert_eq!(sent(&headers, "X.a.test", &["1", "2"]).unwrap(), ["own"]);
        assert_eq!(sent(&headers, "y.x.a.test", &[]).unwrap(), ["sub"]);
        assert_eq!(sent(&headers, "a.test", &[]).unwrap(), ["any"]);
        assert!(headers.covers("a.test") && !headers.covers("test"));
    }

    #[test]
    fn secrets_are_put_in_once_and_never_printed() {
        let token = Placeholder::named(&"token".parse().unwrap());
        let rules = [
            ("a.test", "key", "Bearer ${e2b.secrets.Token}!"),
            ("b.test", "key", "${e2b.secrets.absent}"),
        ];
        let headers = open(&rules, &[(&token, "hush ${e2b.secrets.token}")]).unwrap();
        assert_eq!(sent(&headers, "a.test", &[]).unwrap(), ["Bearer hush ${e2b.secrets.token}!"]);
        assert!(sent(&headers, "b.test", &[]).is_err());
        assert!(!format!("{headers:?}").contains("hush"));
    }

    #[test]
    fn a_randomized_placeholder_must_be_sent_exactly() {
        let random = Placeholder::random();
        let value = format!("Bearer {random}");
        let headers = open(&[("a.test", "key", &value)], &[(&random, "hush")]).unwrap();
        assert_eq!(sent(&headers, "a.test", &[&value]).unwrap(), ["Bearer hush"]);
        for given in [&[][..], &["Bearer x"], &[&value, &value]] {
            assert_eq!(sent(&headers, "a.test", given).unwrap(), [""; 0]);
        }
        assert!(open(&[("a.test", "key", &value), ("a.test", "Key", "x")], &[]).is_err());
    }

    #[test]
    fn a_rule_that_could_bend_a_request_is_refused_without_its_value() {
        for (name, value, words) in [
            ("Host", "hush", "connection"),
            ("a b", "hush", "name"),
            ("key", "hush\r\nb: c", "line break"),
            ("key", "hush ${e2b.identity.tokens.a}", "workload identity"),
            ("key", "hush ${e2b.secrets.a", "no `}`"),
            ("key", &"hush".repeat(MAX_HEADER_BYTES), "bytes"),
        ] {
            let refusal = open(&[("a.test", name, value)], &[]).unwrap_err().to_string();
            assert!(refusal.contains(words) && !refusal.contains("hush"), "{refusal}");
        }
    }
}
