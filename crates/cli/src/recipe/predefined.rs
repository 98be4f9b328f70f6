//! The arguments that Docker gives every Dockerfile.

use std::collections::BTreeMap;

pub const PLATFORM: &str = "linux/amd64";
const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

type Variables = BTreeMap<String, String>;

/// These arguments are in scope before FROM, and an ARG without a value brings one into the stage.
pub fn global_arguments(stage: Option<&str>, given: &Variables) -> Variables {
    let platform = [
        ("PLATFORM", PLATFORM),
        ("OS", "linux"),
        ("OSVERSION", ""),
        ("ARCH", "amd64"),
        ("VARIANT", ""),
    ];
    let sides = ["BUILD", "TARGET"]
        .map(|side| platform.map(|(name, value)| (format!("{side}{name}"), value)));
    let stage = ("TARGETSTAGE".to_owned(), stage.unwrap_or("default"));
    let value = |(name, value): (String, &str)| {
        let value = given.get(&name).map_or(value, String::as_str).to_owned();
        (name, value)
    };
    sides.into_iter().flatten().chain([stage]).map(value).collect()
}

/// Proxy arguments need no ARG, and a RUN gets each in upper and in lower case, however it was
/// given.
pub fn proxies(given: &Variables) -> Variables {
    let is_proxy = |name: &str| PROXIES.iter().any(|it| it.eq_ignore_ascii_case(name));
    given
        .iter()
        .filter(|(name, value)| is_proxy(name) && !value.is_empty())
        .flat_map(|(name, value)| {
            [name.to_uppercase(), name.to_lowercase()].map(|name| (name, value.clone()))
        })
        .collect()
}
