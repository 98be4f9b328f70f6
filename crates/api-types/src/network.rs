//! A sandbox's network settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::Hidden;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    /// With false, preview URLs need the sandbox's `trafficAccessToken`. Only a create takes this
    /// field.
    pub allow_public_traffic: Option<bool>,
    /// With false, all traffic that `allowOut` leaves out is denied.
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    /// These addresses, CIDR blocks and domains are allowed, even if `denyOut` has them. If there
    /// is no `denyOut`, all others are denied.
    pub allow_out: Option<Vec<String>>,
    /// These addresses, CIDR blocks and domains are denied. `0.0.0.0/0` stands for all traffic.
    pub deny_out: Option<Vec<String>>,
    /// These IPv4 addresses are allowed too, if `allowOut` has a domain.
    pub dns_servers: Option<Vec<String>>,
    /// A domain's rules set headers in the guest's HTTPS requests to it. They grant no access.
    pub rules: Option<BTreeMap<String, Vec<Rule>>>,
    /// Previews always reach the guest's loopback, so this must not be false.
    pub expose_localhost_ports: Option<bool>,
    /// Egress proxies are not supported, so this must be empty.
    #[serde(default)]
    pub egress_proxy: Value,
    /// The `Host` header is never rewritten, so this must be empty.
    #[serde(default)]
    pub mask_request_host: Value,
    /// Previews speak plain HTTP to guests, so this must be empty.
    #[serde(default)]
    pub https_ports: Value,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub transform: Option<Transform>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transform {
    /// A header's value may contain secrets' placeholders.
    #[schema(value_type = Option<BTreeMap<String, String>>)]
    pub headers: Option<Hidden<BTreeMap<String, String>>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkDetail {
    pub allow_public_traffic: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_out: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deny_out: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns_servers: Vec<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<String, Vec<RuleDetail>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RuleDetail {
    /// The rule sets the headers with these names. Their values are never shown.
    pub sealed_headers: Vec<String>,
}
