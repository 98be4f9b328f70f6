//! A sandbox's network settings.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use forkyard_encryption::PlainRules;
use forkyard_model::Spec;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::extract::{Id, Object};
use crate::api::fields::{Hidden, asks, refuse_any};
use crate::api::{Answer, Api};
use crate::api_error::ApiError;
use crate::operations::NewNetwork;

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    /// With false, preview URLs need the sandbox's `trafficAccessToken`. Only create takes it.
    allow_public_traffic: Option<bool>,
    /// With false, all that `allowOut` leaves out is denied.
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// Addresses, CIDR blocks and domains. It beats `denyOut`; without that, the rest is denied.
    allow_out: Option<Vec<String>>,
    /// Addresses, CIDR blocks and domains. `0.0.0.0/0` is all traffic.
    deny_out: Option<Vec<String>>,
    /// IPv4 addresses that are allowed too, if `allowOut` has a domain.
    dns_servers: Option<Vec<String>>,
    /// By domain, the headers that are set in the guest's HTTPS requests. They grant no access.
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    /// Must not be false.
    expose_localhost_ports: Option<bool>,
    /// Must be empty.
    #[serde(default)]
    egress_proxy: Value,
    /// Must be empty.
    #[serde(default)]
    mask_request_host: Value,
    /// Must be empty.
    #[serde(default)]
    https_ports: Value,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Transform {
    /// A value may have secrets' placeholders in it.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    headers: Option<Hidden<BTreeMap<String, String>>>,
}

impl Network {
    /// Whether preview URLs are to need a token.
    pub fn is_private(&self) -> bool {
        self.allow_public_traffic == Some(false)
    }

    /// `internet` is what the request says beside this object. Either can deny.
    pub fn policy(self, internet: Option<bool>) -> Answer<NewNetwork> {
        let hides_loopback = self.expose_localhost_ports == Some(false);
        refuse_any([
            ("network.egressProxy", asks(&self.egress_proxy), "traffic leaves from the worker"),
            ("network.maskRequestHost", asks(&self.mask_request_host), "Host is not rewritten"),
            ("network.httpsPorts", asks(&self.https_ports), "previews speak plain HTTP to guests"),
            ("network.exposeLocalhostPorts", hides_loopback, "previews reach a guest's loopback"),
        ])?;
        let reach = forkyard_model::Network {
            internet: ![internet, self.allow_internet_access].contains(&Some(false)),
            allow: list("allowOut", self.allow_out)?,
            deny: list("denyOut", self.deny_out)?,
            dns_servers: list("dnsServers", self.dns_servers)?,
            rules: [].into(),
        };
        let mut rules = PlainRules::new();
        for (domain, own) in self.rules.unwrap_or_default() {
            let headers = own.into_iter().filter_map(|rule| rule.transform?.headers);
            let headers = headers.flat_map(|Hidden(headers)| headers);
            rules.entry(entry("rules", &domain)?).or_default().extend(headers);
        }
        Ok(NewNetwork { reach, rules })
    }

    /// For a sandbox whose previews are settled.
    pub fn replacement(self, internet: Option<bool>) -> Answer<NewNetwork> {
        let changes_previews = self.allow_public_traffic.is_some();
        refuse_any([("network.allowPublicTraffic", changes_previews, "only create sets it")])?;
        self.policy(internet)
    }
}

fn list<T: FromStr<Err: Display>>(field: &str, texts: Option<Vec<String>>) -> Answer<Vec<T>> {
    texts.iter().flatten().map(|text| entry(field, text)).collect()
}

fn entry<T: FromStr<Err: Display>>(field: &str, text: &str) -> Answer<T> {
    let wrong = |cause| ApiError::bad_request(format_args!("network.{field} is wrong: {cause}"));
    text.trim().parse().map_err(wrong)
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkDetail {
    allow_public_traffic: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    allow_out: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deny_out: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    dns_servers: Vec<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    rules: BTreeMap<String, Vec<RuleDetail>>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct RuleDetail {
    /// The names of its headers. Their values are never shown.
    sealed_headers: Vec<String>,
}

impl NetworkDetail {
    pub fn of(Spec { policy, network, .. }: &Spec) -> Self {
        fn texts(list: &[impl ToString]) -> Vec<String> {
            list.iter().map(ToString::to_string).collect()
        }
        let rules = network.rules.iter().map(|(domain, headers)| {
            let sealed_headers = headers.iter().map(|header| header.name.clone()).collect();
            (domain.to_string(), vec![RuleDetail { sealed_headers }])
        });
        Self {
            allow_public_traffic: !policy.private_preview,
            allow_out: texts(&network.allow),
            deny_out: texts(&network.deny),
            dns_servers: texts(&network.dns_servers),
            rules: rules.collect(),
        }
    }
}

/// Replace a sandbox's egress rules; what is left out is cleared
#[utoipa::path(put, path = "/sandboxes/{sandboxID}/network", request_body = Network,
    params(("sandboxID" = String, Path)),
    responses((status = 204, description = "Its worker enforces them")),
)]
pub async fn set_network(
    api: Api,
    Id(id): Id,
    Object(network): Object<Network>,
) -> Answer<StatusCode> {
    api.operations.set_network(id, network.replacement(None)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
