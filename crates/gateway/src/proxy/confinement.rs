//! Keeps the headers of a guest's answer from reaching beyond that guest.

use forkyard_agent_protocol::envd::{STREAM_CONTENT_TYPE, UNARY_CONTENT_TYPE};
use forkyard_agent_protocol::logs;
use http::header::*;

const BYTES: &str = "application/octet-stream";
const AGENTS_TYPES: [&str; 3] = [STREAM_CONTENT_TYPE, UNARY_CONTENT_TYPE, logs::CONTENT_TYPE];

/// Keeps only the headers that an honest agent sends, since an agent answers under the API's own
/// origin. A hostile one could otherwise redirect a client, set its cookies, or have a browser run
/// a signed URL's file.
pub fn agent(headers: &mut HeaderMap) {
    let mut original = std::mem::take(headers);
    for name in [CONNECTION, CONTENT_LENGTH, UPGRADE] {
        headers.extend(original.remove(&name).map(|value| (name, value)));
    }
    if let Some(kind) = original.get(CONTENT_TYPE) {
        let kind = AGENTS_TYPES.into_iter().find(|known| kind == known).unwrap_or(BYTES);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    }
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
}

/// Confines a preview's cookies to its host. A preview has an origin of its own, but cookies go by
/// domain, and other previews share that domain.
pub fn preview(headers: &mut HeaderMap) {
    headers.remove("clear-site-data");
    if let Entry::Occupied(mut cookies) = headers.entry(SET_COOKIE) {
        cookies.iter_mut().for_each(|cookie| *cookie = for_its_host(cookie));
    }
}

/// Keeps a preview that was addressed by headers out of caches. Such a preview answers under the
/// API's origin, at any path, where a cached copy could pass for the console's own script.
pub fn under_our_origin(headers: &mut HeaderMap) {
    let is_for_caches = |name: &&HeaderName| {
        let name = name.as_str();
        name.ends_with("-control") || name.starts_with("x-accel-") || name == ALT_SVC
    };
    let unwanted: Vec<_> = headers.keys().filter(is_for_caches).cloned().collect();
    unwanted.into_iter().for_each(|name| _ = headers.remove(name));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(VARY, HeaderValue::from_static("*"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
}

fn for_its_host(cookie: &HeaderValue) -> HeaderValue {
    let is_domain = |attribute: &[u8]| {
        let name = attribute.split(|byte| *byte == b'=').next().unwrap_or_default();
        name.trim_ascii().eq_ignore_ascii_case(b"domain")
    };
    let parts = cookie.as_bytes().split(|byte| *byte == b';').enumerate();
    let kept: Vec<_> =
        parts.filter(|(at, part)| *at == 0 || !is_domain(part)).map(|it| it.1).collect();
    HeaderValue::from_bytes(&kept.join(&b';')).unwrap_or(HeaderValue::from_static(""))
}

#[test]
fn a_previews_cookie_stays_with_its_host() {
    for (set, kept) in [
        ("a=1; Path=/; DOMAIN = example.com;Secure;domain=b", "a=1; Path=/;Secure"),
        ("domain=x; Max-Age=1", "domain=x; Max-Age=1"),
    ] {
        assert_eq!(for_its_host(&HeaderValue::from_static(set)), kept);
    }
}
