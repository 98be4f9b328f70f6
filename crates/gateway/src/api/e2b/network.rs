//! A sandbox's network settings.

use std::fmt::Display;
use std::str::FromStr;

use forkyard_api_types::{Hidden, Network, NetworkDetail, RuleDetail};
use forkyard_encryption::PlainRules;
use forkyard_model::Spec;
use http::StatusCode;

use crate::api::extract::{Id, Object};
use crate::api::fields::{is_set, refuse_any};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::NewNetwork;

/// Whether preview URLs are to need a token.
pub fn is_private(network: &Network) -> bool {
    network.allow_public_traffic == Some(false)
}

/// `internet` is the `allow_internet_access` that the request has beside `network`. A false in
/// either place denies.
pub fn policy(network: Network, internet: Option<bool>) -> Answer<NewNetwork> {
    let hides_loopback = network.expose_localhost_ports == Some(false);
    refuse_any([
        ("network.egressProxy", is_set(&network.egress_proxy), "traffic leaves from the worker"),
        ("network.maskRequestHost", is_set(&network.mask_request_host), "Host is not rewritten"),
        ("network.httpsPorts", is_set(&network.https_ports), "previews speak plain HTTP to guests"),
        ("network.exposeLocalhostPorts", hides_loopback, "previews reach a guest's loopback"),
    ])?;
    let reach = forkyard_model::Network {
        internet: ![internet, network.allow_internet_access].contains(&Some(false)),
        allow: list("allowOut", network.allow_out)?,
        deny: list("denyOut", network.deny_out)?,
        dns_servers: list("dnsServers", network.dns_servers)?,
        rules: [].into(),
    };
    let mut rules = PlainRules::new();
    for (domain, own) in network.rules.unwrap_or_default() {
        let headers = own.into_iter().filter_map(|rule| rule.transform?.headers);
        let headers = headers.flat_map(|Hidden(headers)| headers);
        rules.entry(entry("rules", &domain)?).or_default().extend(headers);
    }
    Ok(NewNetwork { reach, rules })
}

/// Converts new rules for a sandbox that exists or is forked, whose previews' privacy can no longer
/// change.
pub fn replacement(network: Network, internet: Option<bool>) -> Answer<NewNetwork> {
    let changes_previews = network.allow_public_traffic.is_some();
    refuse_any([("network.allowPublicTraffic", changes_previews, "only create sets it")])?;
    policy(network, internet)
}

fn list<T: FromStr<Err: Display>>(field: &str, texts: Option<Vec<String>>) -> Answer<Vec<T>> {
    texts.iter().flatten().map(|text| entry(field, text)).collect()
}

fn entry<T: FromStr<Err: Display>>(field: &str, text: &str) -> Answer<T> {
    let wrong = |cause| ApiError::bad_request(format_args!("network.{field} is wrong: {cause}"));
    text.trim().parse().map_err(wrong)
}

pub fn describe(Spec { policy, network, .. }: &Spec) -> NetworkDetail {
    fn texts(list: &[impl ToString]) -> Vec<String> {
        list.iter().map(ToString::to_string).collect()
    }
    let rules = network.rules.iter().map(|(domain, headers)| {
        let sealed_headers = headers.iter().map(|header| header.name.clone()).collect();
        (domain.to_string(), vec![RuleDetail { sealed_headers }])
    });
    NetworkDetail {
        allow_public_traffic: !policy.private_preview,
        allow_out: texts(&network.allow),
        deny_out: texts(&network.deny),
        dns_servers: texts(&network.dns_servers),
        rules: rules.collect(),
    }
}

/// Replace a sandbox's egress rules; what is left out is cleared
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/network", request_body = Network,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "The sandbox's worker enforces the rules")),
)]
pub async fn set_network(
    api: Api,
    Id(id): Id,
    Object(network): Object<Network>,
) -> Answer<StatusCode> {
    api.operations.set_network(id, replacement(network, None)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
